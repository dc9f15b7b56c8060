package mcp

import (
	"slices"
)

// The revisions of MCP. As dates, they compare as strings. Modern has no
// handshake or session; the others make up the legacy era.
const (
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
	GetPrompt     = "prompts/get"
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
	return slices.Contains([]string{
		"prompts/list", GetPrompt, ListResources, ListTemplates, ReadResource, "completion/complete",
	}, method)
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
