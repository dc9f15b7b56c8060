package protocol

import "errors"

// The types of a command's Parameter.
const (
	String   = "string"
	Boolean  = "boolean"
	Integer  = "integer"
	Unsigned = "unsigned"
	Number   = "number"
	Duration = "duration"
	// SecretName is a last argument that names a secret, whose value must not be on the command line.
	SecretName = "secret-name"
	InputFile  = "input-file"
	OutputFile = "output-file"
	InputDir   = "input-dir"
	OutputDir  = "output-dir"
)

const (
	// MaxCommandMessage bounds each message of a command, in both directions.
	MaxCommandMessage = 1 << 20
	// CommandPart is the most that one message carries of a file or of text.
	CommandPart = 256 << 10
	// CommandBatch is the size at which a batch takes no further request or reply. The last then fits a message.
	CommandBatch = 2 * CommandPart
	// MaxExitStatus is below the statuses that shells give a meaning.
	MaxExitStatus = 125
)

// ErrNoValue is an empty standard input, where a secret was expected.
var ErrNoValue = errors.New("standard input holds no value; for an empty one, pipe in an empty line")
