package mcp

import (
	"encoding/base64"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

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
