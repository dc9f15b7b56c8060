package mcp

import (
	"encoding/base64"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// The revisions of MCP. As dates, they compare as strings. Modern has no
// handshake or session; the others make up the legacy era.
const (
	November2024 = "2024-11-05"
	March2025    = "2025-03-26"
	June2025     = "2025-06-18"
	LatestLegacy = "2025-11-25"
	Modern       = "2026-07-28"
)

// Keys of _meta in the modern era.
const (
	MetaVersion      = "io.modelcontextprotocol/protocolVersion"
	MetaCapabilities = "io.modelcontextprotocol/clientCapabilities"
	MetaClientInfo   = "io.modelcontextprotocol/clientInfo"
	MetaServerInfo   = "io.modelcontextprotocol/serverInfo"
	MetaSubscription = "io.modelcontextprotocol/subscriptionId"
	MetaLogLevel     = "io.modelcontextprotocol/logLevel"
)

// The methods that more than one hop knows.
const (
	CallTool      = "tools/call"
	ReadResource  = "resources/read"
	ListResources = "resources/list"
	ListTemplates = "resources/templates/list"
	ListPrompts   = "prompts/list"
	GetPrompt     = "prompts/get"
	Complete      = "completion/complete"
	Listen        = "subscriptions/listen"

	Acknowledged     = "notifications/subscriptions/acknowledged"
	Cancelled        = "notifications/cancelled"
	Progress         = "notifications/progress"
	LogMessage       = "notifications/message"
	ToolsChanged     = "notifications/tools/list_changed"
	PromptsChanged   = "notifications/prompts/list_changed"
	ResourcesChanged = "notifications/resources/list_changed"
	ResourceUpdated  = "notifications/resources/updated"
)

// InputRequired is the resultType of a result that asks the client for something.
const InputRequired = "input_required"

// IsRelayed reports whether a method, other than CallTool, goes from a client to a server as it is.
func IsRelayed(method string) bool {
	return IsList(method) || method == GetPrompt || method == ReadResource || method == Complete
}

// IsList reports whether a method lists prompts, resources or templates.
func IsList(method string) bool {
	return method == ListPrompts || method == ListResources || method == ListTemplates
}

// NameParam returns the member of params that says what a request is about, or "".
// Those that have one repeat it in HeaderName, and may ask the client for input.
func NameParam(method string) string {
	switch method {
	case CallTool, GetPrompt:
		return "name"
	case ReadResource:
		return "uri"
	}
	return ""
}

// CanAnswer reports whether a client with these capabilities takes a server's request.
func CanAnswer(capabilities Raw, method string, params Object) bool {
	declared := AsObject(capabilities)
	switch method {
	case "elicitation/create":
		modes := declared.Object("elicitation")
		if params.Text("mode") == "url" {
			return modes.Get("url") != nil
		}
		return modes != nil && (modes.Get("form") != nil || modes.Get("url") == nil)
	case "sampling/createMessage":
		sampling := declared.Object("sampling")
		return sampling != nil && (len(params.Array("tools")) == 0 || sampling.Get("tools") != nil)
	case "roots/list":
		return declared.Object("roots") != nil
	}
	return false
}

// Severity orders the levels of log messages, from 1. It is zero for anything else.
func Severity(level string) int {
	levels := []string{"debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"}
	return 1 + slices.Index(levels, level)
}

// Headers of Streamable HTTP, in canonical form.
const (
	HeaderVersion     = "Mcp-Protocol-Version"
	HeaderSession     = "Mcp-Session-Id"
	HeaderMethod      = "Mcp-Method"
	HeaderName        = "Mcp-Name"
	HeaderParamPrefix = "Mcp-Param-"
)

const (
	wrapPrefix = "=?base64?"
	wrapSuffix = "?="
)

func unwrapped(value string) (string, bool) {
	inner, hasPrefix := strings.CutPrefix(value, wrapPrefix)
	inner, hasSuffix := strings.CutSuffix(inner, wrapSuffix)
	return inner, hasPrefix && hasSuffix
}

// EncodeHeader wraps text in base64 if a header could not carry it as it is.
func EncodeHeader(text string) string {
	_, looksWrapped := unwrapped(text)
	unprintable := strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' })
	if !looksWrapped && !unprintable && strings.TrimSpace(text) == text {
		return text
	}
	return wrapPrefix + base64.StdEncoding.EncodeToString([]byte(text)) + wrapSuffix
}

// DecodeHeader undoes EncodeHeader. A broken wrapping is returned as it is.
func DecodeHeader(value string) string {
	if inner, ok := unwrapped(value); ok {
		if text, err := base64.StdEncoding.DecodeString(inner); err == nil {
			return string(text)
		}
	}
	return value
}

// maxHeaderDepth bounds the search for x-mcp-header in a schema.
const maxHeaderDepth = 16

// ParamHeader is an argument that modern HTTP repeats in a header.
type ParamHeader struct {
	Name string
	path []string
}

// ParamHeaders lists those that an input schema asks for.
func ParamHeaders(schema Object) []ParamHeader { return paramHeaders(schema, nil) }

func paramHeaders(schema Object, path []string) (found []ParamHeader) {
	if name := schema.Text("x-mcp-header"); len(path) > 0 && httpguts.ValidHeaderFieldName(name) {
		found = append(found, ParamHeader{HeaderParamPrefix + name, path})
	}
	if len(path) < maxHeaderDepth {
		for _, property := range schema.Object("properties") {
			found = append(found, paramHeaders(AsObject(property.Value), append(slices.Clip(path), property.Name))...)
		}
	}
	return found
}

// Value returns the argument as text, if it is one that a header carries.
func (h ParamHeader) Value(arguments Raw) (text string, ok bool) {
	for _, step := range h.path {
		arguments = AsObject(arguments).Get(step)
	}
	switch Kind(arguments) {
	case '"':
		return Unquote(arguments), true
	case '0', 't', 'f':
		return string(arguments), true
	}
	return "", false
}
