package mcp

import (
	"encoding/base64"
	"strings"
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

// Headers of Streamable HTTP, in canonical form.
const (
	HeaderVersion     = "Mcp-Protocol-Version"
	HeaderSession     = "Mcp-Session-Id"
	HeaderMethod      = "Mcp-Method"
	HeaderName        = "Mcp-Name"
	HeaderParamPrefix = "Mcp-Param-"
)

const wrapPrefix, wrapSuffix = "=?base64?", "?="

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
