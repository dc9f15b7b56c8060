package mcp

import (
	"errors"
	"fmt"
	"strconv"
)

// JSON-RPC and MCP error codes.
const (
	CodeParse              = -32700
	CodeInvalidRequest     = -32600
	CodeMethodNotFound     = -32601
	CodeInvalidParams      = -32602
	CodeInternal           = -32603
	CodeResourceNotFound   = -32002
	CodeMissingCapability  = -32021
	CodeHeaderMismatch     = -32020
	CodeUnsupportedVersion = -32022
)

// Error is a JSON-RPC error object.
type Error struct {
	Code    int
	Message string
	Data    Raw

	received Raw // the peer's own bytes, which are relayed unchanged
}

// Errorf returns a JSON-RPC error with a formatted message.
func Errorf(code int, format string, args ...any) *Error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// ParseError reads an error object that a peer sent.
func ParseError(value Raw) *Error {
	value = ValidUTF8(value)
	object := AsObject(value)
	code, err := strconv.Atoi(string(object.Get("code")))
	if err != nil || Kind(object.Get("message")) != '"' {
		return Errorf(CodeInternal, "The server sent a malformed error: %s", value)
	}
	return &Error{Code: code, Message: object.Text("message"), Data: object.Get("data"), received: value}
}

func (e *Error) Error() string { return fmt.Sprintf("%s (JSON-RPC error %d)", e.Message, e.Code) }

// JSON encodes the error object.
func (e *Error) JSON() Raw {
	if e.received != nil {
		return e.received
	}
	object := Object{{"code", Raw(strconv.Itoa(e.Code))}, {"message", Quote(e.Message)}}
	if e.Data != nil {
		object.Set("data", e.Data)
	}
	return object.JSON()
}

// Message is a JSON-RPC request, notification or response.
type Message struct {
	ID     Raw // nil in a notification
	Method string
	Params Raw
	Result Raw
	Error  *Error
}

// ParseMessage reads one JSON-RPC message, whose parts alias data. With an
// error it still returns the id, if there was a usable one.
func ParseMessage(data []byte) (Message, *Error) {
	object, err := ParseObject(data)
	if errors.Is(err, ErrNotObject) && Kind(data) != 0 {
		return Message{}, Errorf(CodeInvalidRequest, "A JSON-RPC message must be an object.")
	}
	if errors.Is(err, ErrTooMany) {
		return Message{}, Errorf(CodeInvalidRequest, "The message has %v.", err)
	}
	if err != nil {
		return Message{}, Errorf(CodeParse, "The message is not valid JSON: %v.", err)
	}
	m := Message{
		ID: object.Get("id"), Method: object.Text("method"), Params: object.Get("params"), Result: object.Get("result"),
	}
	if failure := object.Get("error"); !Absent(failure) {
		m.Error = ParseError(failure)
		m.Result = nil
	}
	if kind := Kind(m.ID); kind != 0 && kind != '"' && kind != '0' && (kind != 'n' || m.Error == nil) {
		return Message{}, Errorf(CodeInvalidRequest, `"id" must be a string or a number.`)
	}
	switch {
	case object.Text("jsonrpc") != "2.0":
		return m, Errorf(CodeInvalidRequest, `"jsonrpc" must be "2.0".`)
	case m.Method == "" && m.Result == nil && m.Error == nil:
		return m, Errorf(CodeInvalidRequest, `The message needs a "method".`)
	case !Absent(m.Params) && Kind(m.Params) != '{':
		return m, Errorf(CodeInvalidParams, `"params" must be an object.`)
	}
	return m, nil
}

// IsRequest reports whether the message wants a response.
func (m Message) IsRequest() bool { return m.Method != "" && m.ID != nil }

// JSON encodes the message on one line, with spare capacity to append a line break.
func (m Message) JSON() []byte {
	out := make([]byte, 0, 64+len(m.ID)+len(m.Method)+len(m.Params)+len(m.Result))
	out = append(out, `{"jsonrpc":"2.0"`...)
	if m.ID != nil {
		out = append(append(out, `,"id":`...), m.ID...)
	} else if m.Method == "" {
		out = append(out, `,"id":null`...)
	}
	switch {
	case m.Method != "":
		out = appendQuoted(append(out, `,"method":`...), m.Method)
		if len(m.Params) > 0 {
			out = append(append(out, `,"params":`...), m.Params...)
		}
	case m.Error != nil:
		out = append(append(out, `,"error":`...), m.Error.JSON()...)
	default:
		out = append(append(out, `,"result":`...), m.Result...)
	}
	return OneLine(append(out, '}'))
}

// TextBlock returns one text item of a result's content.
func TextBlock(text string) Raw {
	return Object{{"type", Raw(`"text"`)}, {"text", Quote(text)}}.JSON()
}

func withText(text string, rest ...Member) Raw {
	return append(Object{{"content", Array([]Raw{TextBlock(text)})}}, rest...).JSON()
}

// TextResult returns a tool result that holds text.
func TextResult(text string) Raw { return withText(text) }

// StructuredResult returns a tool result that holds an object, and the same as text for clients that read only that.
func StructuredResult(object Raw) Raw {
	return withText(string(object), Member{"structuredContent", object})
}

// ErrorResult returns a failed tool result. It has no structuredContent, which
// some clients would check against the tool's output schema.
func ErrorResult(text string, rest ...Member) Raw {
	return withText(text, append(Object{{"isError", Raw("true")}}, rest...)...)
}
