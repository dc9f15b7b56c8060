package wire

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// The broker's routes for nodes.
const (
	PairPath   = "/v1/nodes/pair"
	LinkPath   = "/v1/nodes/link"
	StatusPath = LinkPath + "/status"
)

// BrokerIDField is the member of a broker's serverInfo that holds its PairResponse.BrokerID.
const BrokerIDField = "nexusd/id"

// NodeKind is what agentlink calls itself when it pairs.
const NodeKind = "agentlink"

const (
	// MaxManifest bounds the encoded Manifest of a node.
	MaxManifest = 16 << 20
	// MaxTools bounds the tools and views that a node announces, listed or not.
	MaxTools = 200_000
	// MaxCalls bounds what a node holds for all brokers together, and with that its Hello and the Welcome.
	MaxCalls = 2_000
	// MaxLanes is how many further TCP connections a link uses for large files.
	// One connection holds only about 3 MB in flight under Linux's defaults.
	MaxLanes = 8
	// MinProbe lets a node move from QUIC to TCP within a second.
	MinProbe = 300 * time.Millisecond
	// HandshakeTimeout bounds the time from a link's first byte to its Welcome.
	HandshakeTimeout = 2 * time.Minute
)

// PairRequest is the body of a POST to PairPath.
type PairRequest struct {
	Code     string `json:"code"`
	DeviceID string `json:"device_id"`
	Name     string `json:"name"`
	Kind     string `json:"kind,omitempty"`
}

// PairResponse answers a PairRequest.
type PairResponse struct {
	Node        NodeStatus `json:"node"`
	DeviceToken string     `json:"device_token"`
	BrokerID    string     `json:"broker_id"`
}

// NodeStatus is what a broker tells a node about itself.
type NodeStatus struct {
	ID        string `json:"id"`
	Name      string `json:"name"`
	Enabled   bool   `json:"enabled"`
	Online    bool   `json:"online"`
	Transport string `json:"transport,omitempty"`
	// Time is the broker's clock, and QUIC whether it serves that. Both come only from StatusPath.
	Time time.Time `json:"time,omitzero"`
	QUIC bool      `json:"quic,omitempty"`
	// Warning is what the owner is told is wrong with its link.
	Warning string `json:"warning,omitempty"`
}

// Hello is the node's first frame.
type Hello struct {
	Version  int       `json:"version"`
	Features []Feature `json:"features,omitempty"`
	// Boot names the node's process. With another, the calls of the last are gone.
	Boot string `json:"boot"`
	// Generation counts that process's links. The node has stopped reading all earlier ones, so Held is exact.
	Generation uint64 `json:"generation"`
	// Held lists the calls of Epoch that the node received and has not been told to forget.
	Held     []uint64 `json:"held,omitempty"`
	Epoch    string   `json:"epoch,omitempty"`
	Manifest mcp.Raw  `json:"manifest,omitempty"`
	// Lane joins the link of this Boot and Generation, and gets no Welcome.
	Lane bool `json:"lane,omitempty"`
}

// Welcome accepts a Hello.
type Welcome struct {
	Features []Feature `json:"features,omitempty"`
	// Epoch names the broker's process. Call ids are unique within it.
	Epoch string `json:"epoch"`
	// Wanted lists the held calls whose caller still waits. The node cancels the rest.
	Wanted     []uint64   `json:"wanted,omitempty"`
	Name       string     `json:"name"`
	Timing     Timing     `json:"timing"`
	FleetHints FleetHints `json:"advice"`
	MaxRequest int64      `json:"max_request"`
	MaxResult  int64      `json:"max_result"`
	// PublicURL is where a browser reaches the broker. It says that the broker passes OAuth sign-ins to the node.
	PublicURL string `json:"public_url,omitempty"`
}

// FleetHints keep a large fleet from overwhelming its broker.
type FleetHints struct {
	// Spread is the time over which the fleet should return after a broker restart.
	Spread time.Duration `json:"spread_ns"`
	// Probe is how often a node checks that UDP still passes.
	Probe time.Duration `json:"probe_ns"`
}

// Timing holds the periods that both ends follow.
type Timing struct {
	Heartbeat time.Duration `json:"heartbeat_ns"`
	// Silence is how long an end waits for a byte before it gives the link up.
	Silence time.Duration `json:"silence_ns"`
	// Grace is how long calls outlive a lost link.
	Grace time.Duration `json:"grace_ns"`
	// Keep is the Grace of the calls that the broker has recorded.
	Keep time.Duration `json:"keep_ns,omitempty"`
}

// DefaultTiming holds until a Welcome says otherwise.
func DefaultTiming() Timing {
	return Timing{Heartbeat: 10 * time.Second, Silence: 25 * time.Second, Grace: time.Minute, Keep: 24 * time.Hour}
}

// Origin names a call for all broker processes, by the one that sent it and the id that it had there.
type Origin struct {
	Epoch string `json:"epoch"`
	ID    uint64 `json:"id"`
}

// NeverArrived is the code with which a node answers a Claim if it is certain that it never got the call.
const NeverArrived fault.Code = "NEVER_ARRIVED"

// Manifest says what a node is and offers.
type Manifest struct {
	Version string   `json:"version"`
	OS      string   `json:"os"`
	Arch    string   `json:"arch"`
	Servers []Server `json:"servers"`
	// Warning is a fault of the node as a whole, such as a config file that it cannot apply.
	Warning string `json:"warning,omitempty"`
}

// The states of a Server.
const (
	ServerStarting = "starting"
	ServerReady    = "ready"
	ServerFailed   = "error"
	// ServerAuthRequired waits for the owner's OAuth sign-in.
	ServerAuthRequired = "auth_required"
	// ServerUnresponsive answers no ping, and ServerUnstable keeps crashing. Both still take calls.
	ServerUnresponsive = "unresponsive"
	ServerUnstable     = "unstable"
)

// BuiltinServer names the Server that holds the node's own tools.
const BuiltinServer = "agentlink"

// RuntimeServer takes the node's runtime requests, as calls whose Tool is "METHOD TARGET".
const RuntimeServer = ""

// LogsArea is the part of agentlink's runtime API that has servers' stderr, which may quote any credential's calls.
const LogsArea = "logs"

// Server is one source of tools on a node.
type Server struct {
	Name        string `json:"name"`
	Description string `json:"description,omitempty"`
	Status      string `json:"status"`
	Error       string `json:"error,omitempty"`
	// Warning says what a server that runs cannot do, and the remedy.
	Warning string `json:"warning,omitempty"`
	// Capabilities and Info are what an attached server says of itself.
	Capabilities mcp.Raw `json:"capabilities,omitempty"`
	Info         mcp.Raw `json:"info,omitempty"`
	// Tools is nil until the server has listed them.
	Tools []mcp.Raw `json:"tools"`
	Views []View    `json:"views,omitempty"`
}

// View is a ui:// resource: a page in which a client shows a tool's results.
type View struct {
	URI      string `json:"uri"`
	MIMEType string `json:"mime_type"`
}

// maxWidths bounds the values at each level of a frame's JSON. In a Manifest,
// those are its members, its servers, their members, and their tools.
var maxWidths = map[Kind][]int{
	KindHello:    {64, 1 << 16},
	KindManifest: {64, 1 << 12, 1 << 16, MaxTools},
}

// Decode reads a JSON payload.
func Decode[T any](f Frame) (T, error) {
	var value T
	if limits := maxWidths[f.Kind]; limits != nil && mcp.WiderThan(f.Payload, limits...) {
		return value, violation("frame kind %d has too many servers, tools or members", f.Kind)
	}
	if err := json.Unmarshal(f.Payload, &value); err != nil {
		return value, violation("frame kind %d: %v", f.Kind, err)
	}
	return value, nil
}

// FailureFrame reports the outcome of call id.
func FailureFrame(id uint64, failure *fault.Error) Frame {
	return Frame{KindFailure, id, mcp.Encode(failure)}
}

// DecodeFailure returns the error in a Failure or Goodbye frame.
func DecodeFailure(f Frame) error {
	failure, err := Decode[fault.Error](f)
	if err != nil {
		return err
	}
	return &failure
}

// ResultTooLarge is the failure of a call whose result is over limit bytes.
func ResultTooLarge(limit int64) *fault.Error {
	return fault.New(fault.ResultTooLarge,
		"The call ran, but its result is over the limit of %d bytes. Ask for less, or publish it as a file.", limit)
}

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
	// WantTiming is set by DecodeCall, after AskForTiming.
	WantTiming bool
	Arguments  mcp.Raw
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
	// Tasks is set for a client that has declared MCP's tasks extension, which Capabilities never has.
	Tasks bool
}

// TaskStarted is the method of a notice without params: the server has made the call a task. It is sent if the call
// has Client.Tasks, before the call's outcome, and is not dropped as other notices may be.
const TaskStarted = "nexusd/task"

// The bits of a Call's first byte.
const (
	flagProgress = 1 << iota
	flagTasks
	flagTiming
)

// IsSharedList reports whether the broker asks for a list in its own name, to show it to all credentials.
func (c Call) IsSharedList() bool { return c.Credential == "" && mcp.IsList(c.Method) }

// Encode returns the payload of a Call frame.
func (c Call) Encode() []byte {
	out := make([]byte, 1, 128+len(c.Server)+len(c.Tool)+len(c.Capabilities)+len(c.Extra)+len(c.Arguments))
	if c.WantProgress {
		out[0] |= flagProgress
	}
	if c.Tasks {
		out[0] |= flagTasks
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
		Server: string(fields[0]), Method: string(fields[1]), Tool: string(fields[2]),
		WantProgress: payload[0]&flagProgress != 0, WantTiming: payload[0]&flagTiming != 0,
		Arguments: rest, Extra: fields[7],
		Client: Client{
			LogLevel: string(fields[3]), Session: string(fields[4]), Credential: string(fields[5]),
			Capabilities: fields[6], Tasks: payload[0]&flagTasks != 0,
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
	return string(name), mcp.ValidUTF8(params)
}
