package wire

import (
	"bytes"
	"encoding/binary"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
)

// A call that needs the client's input ends with MCP's input_required result, whichever
// era its server speaks. The next call brings the inputResponses and the requestState.
const (
	// QuestionTimeout is how long a client has to answer.
	QuestionTimeout = 10 * time.Minute
	// Refusal is the one member of an input response that is a JSON-RPC error.
	Refusal = "nexusd/refusal"
	// Abandon is the Method of a call that says that no answer to its requestState will come,
	// or without a requestState, to any question for its Credential.
	Abandon = "nexusd/abandon"
	// ParkedPrefix begins the requestState of a call that stays open on the node. A call of
	// mcp.Listen with that state does end: when its questions are no longer what the server asks.
	ParkedPrefix = "agentlink-parked-"
)

// Call asks a node to run a tool, or to send one of its servers another request.
type Call struct {
	Server string
	// Method is empty for a tool. A call of mcp.Listen has no result: it sends notices,
	// the first of them mcp.Acknowledged, until it is cancelled or its link is lost.
	Method       string
	Tool         string
	WantProgress bool
	Arguments    mcp.Raw
	// Extra holds the request's other params, such as _meta, or is empty.
	Extra mcp.Raw
	Client
}

// Client is what a server may know of the client that makes a call.
type Client struct {
	// Capabilities are MCP's, or empty.
	Capabilities mcp.Raw
	// LogLevel is empty for no log messages.
	LogLevel string
	// Session is the same for the calls of one client, or empty if that cannot be known.
	Session string
	// Credential is the id of the caller's. It stays on the node.
	Credential string
}

// Encode returns the payload of a Call frame.
func (c Call) Encode() []byte {
	out := make([]byte, 1, 128+len(c.Server)+len(c.Tool)+len(c.Capabilities)+len(c.Extra)+len(c.Arguments))
	if c.WantProgress {
		out[0] = 1
	}
	for _, text := range [...]string{c.Server, c.Method, c.Tool, c.LogLevel, c.Session, c.Credential} {
		out = appendField(out, text)
	}
	return append(appendField(appendField(out, c.Capabilities), c.Extra), c.Arguments...)
}

// DecodeCall undoes Encode. The JSON fields alias payload.
func DecodeCall(payload []byte) (Call, error) {
	if len(payload) == 0 {
		return Call{}, violation("an empty call")
	}
	var fields [8][]byte
	rest := payload[1:]
	for i := range fields {
		length, n := binary.Uvarint(rest)
		if n <= 0 || length > uint64(len(rest)-n) {
			return Call{}, violation("a truncated call")
		}
		fields[i], rest = rest[n:n+int(length)], rest[n+int(length):]
	}
	return Call{
		Server: string(fields[0]), Method: string(fields[1]), Tool: string(fields[2]), WantProgress: payload[0]&1 != 0,
		Arguments: rest, Extra: fields[7],
		Client: Client{
			LogLevel: string(fields[3]), Session: string(fields[4]), Credential: string(fields[5]),
			Capabilities: fields[6],
		},
	}, nil
}

func appendField[T ~string | ~[]byte](out []byte, field T) []byte {
	return append(binary.AppendUvarint(out, uint64(len(field))), field...)
}

// Notify takes an MCP notification that belongs to a call. Progress comes without its token.
type Notify func(method string, params mcp.Raw)

// NoticeFrame carries what a Notify takes.
func NoticeFrame(id uint64, method string, params mcp.Raw) Frame {
	return Frame{KindNotice, id, append(append([]byte(method), ' '), params...)}
}

// DecodeNotice undoes NoticeFrame.
func DecodeNotice(payload []byte) (method string, params mcp.Raw) {
	name, params, _ := bytes.Cut(payload, []byte{' '})
	return string(name), params
}
