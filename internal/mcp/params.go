package mcp

import (
	"slices"

	"golang.org/x/net/http/httpguts"
)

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
