package sdk

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/nexusd/nexusd/internal/termtext"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Terminal is the user's end of a command, which may be on another machine. It reads standard input and writes text
// to standard output, where nexusd replaces control characters. Several goroutines may use it.
type Terminal struct {
	// JSON is set if the user gave --json.
	JSON bool

	zone []*pb.UtcOffset

	reading sync.Mutex
	input   *localReader

	asking  sync.Mutex // held from a request to its reply
	sending sync.Mutex
	stream  commandStream
	closed  bool
}

var errCommandEnded = errors.New("the command has ended")

func (t *Terminal) send(output *pb.CommandOutput) error {
	t.sending.Lock()
	defer t.sending.Unlock()
	if t.closed {
		return errCommandEnded
	}
	return t.stream.Send(output)
}

func (t *Terminal) close() {
	t.sending.Lock()
	defer t.sending.Unlock()
	t.closed = true
}

// partWriter is a writer that sends parts which fit a message.
type partWriter func(part []byte) error

func (send partWriter) Write(data []byte) (written int, err error) {
	for part := range slices.Chunk(data, protocol.CommandPart) {
		if err := send(bytes.Clone(part)); err != nil { // gRPC may keep it
			return written, err
		}
		written += len(part)
	}
	return written, nil
}

// Write writes to standard output.
func (t *Terminal) Write(text []byte) (int, error) {
	return partWriter(func(part []byte) error {
		return t.send(&pb.CommandOutput{Output: &pb.CommandOutput_Stdout{Stdout: part}})
	}).Write(text)
}

// Stderr returns standard error.
func (t *Terminal) Stderr() io.Writer {
	return partWriter(func(part []byte) error {
		return t.send(&pb.CommandOutput{Output: &pb.CommandOutput_Stderr{Stderr: part}})
	})
}

// Printf writes to standard output. If that fails, the handler's context ends.
func (t *Terminal) Printf(format string, args ...any) { fmt.Fprintf(t, format, args...) }

// Println writes to standard output.
func (t *Terminal) Println(args ...any) { fmt.Fprintln(t, args...) }

// Print writes value as JSON if the user gave --json, and calls text otherwise.
func (t *Terminal) Print(value any, text func()) error { return t.print(value, "  ", text) }

// PrintItem is Print for one of a series of values, each of which takes one line of JSON.
func (t *Terminal) PrintItem(value any, text func()) error { return t.print(value, "", text) }

func (t *Terminal) print(value any, indent string, text func()) error {
	if !t.JSON {
		text()
		return nil
	}
	var encoded, escaped strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	// JSON allows DEL and the C1 controls in strings, but nexusd would replace them.
	for _, r := range encoded.String() {
		if r > ' ' && unicode.IsControl(r) {
			fmt.Fprintf(&escaped, `\u%04x`, r)
		} else {
			escaped.WriteRune(r)
		}
	}
	_, err := io.WriteString(t, escaped.String())
	return err
}

// Table prints aligned columns. Each cell is made OneLine, and an empty one shows as a dash.
func (t *Terminal) Table(rows [][]string) {
	var table bytes.Buffer
	new(termtext.Columns).Print(&table, rows)
	t.Printf("%s", table.Bytes())
}

// OneLine keeps text from someone else to one line, so that it cannot pass for the command's own output.
func OneLine(text string) string { return termtext.OneLine(text) }

// Time formats a time for the user's zone. The zero time gives "".
func (t *Terminal) Time(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	var offset int32
	for i, period := range t.zone {
		if i == 0 || period.GetSinceUnix() <= at.Unix() {
			offset = period.GetSeconds()
		}
	}
	return at.In(time.FixedZone("", int(offset))).Format(time.DateTime)
}

// UntilInterrupted says that the command goes on until the user interrupts it, which then is no failure.
func (t *Terminal) UntilInterrupted() {
	// If it fails, the handler's context ends.
	_ = t.send(&pb.CommandOutput{Output: &pb.CommandOutput_UntilInterrupted{UntilInterrupted: &pb.Empty{}}})
}

// Read reads standard input.
func (t *Terminal) Read(p []byte) (int, error) {
	t.reading.Lock()
	defer t.reading.Unlock()
	if t.input == nil {
		t.input = &localReader{terminal: t, more: true}
	}
	return t.input.Read(p)
}

// ErrNoValue is the error of ReadSecret when standard input is empty.
var ErrNoValue = protocol.ErrNoValue

// ReadSecret reads a value from standard input, without its line end. On a terminal it shows the prompt,
// such as "Password", and hides what is typed.
func (t *Terminal) ReadSecret(prompt string) (string, error) {
	reply, err := t.ask(&pb.LocalRequest{Kind: pb.LocalRequest_KIND_READ_SECRET, Name: []byte(prompt)})
	if reply.GetError().GetCode() == InvalidArgument {
		return "", ErrNoValue
	}
	return string(reply.GetData()), err
}
