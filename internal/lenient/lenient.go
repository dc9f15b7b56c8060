// Package lenient reads tool arguments as real clients send them. It is for our own tools only: what another server
// makes of its arguments is that server's to decide.
package lenient

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
)

// IsClientField reports a name that some clients add to every call's arguments, and that means nothing to a tool.
func IsClientField(name string) bool {
	return name == "toolCallId" || name == "sessionId" || name == "chatInput"
}

var zeroFraction = lazyregexp.New(`^-?\d+\.0+$`)

// Integer returns 5 for 5.0, and any other value as it is. JSON Schema takes both for an integer, but Go does not.
func Integer(value mcp.Raw) mcp.Raw {
	if dot := bytes.IndexByte(value, '.'); dot > 0 && zeroFraction.Match(value) {
		return value[:dot]
	}
	return value
}

// Arguments returns the object that a string holds, for a client that quotes all of a call's arguments.
// It returns any other value as it is.
func Arguments(value mcp.Raw, maxDepth int) mcp.Raw {
	if inner := unquote(value, "{", maxDepth); inner != nil {
		return inner
	}
	return value
}

// unquote returns the JSON that a string holds, if it is of one of these kinds, and otherwise nil.
func unquote(value mcp.Raw, kinds string, maxDepth int) mcp.Raw {
	if kinds == "" || mcp.Kind(value) != '"' {
		return nil
	}
	text := strings.TrimSpace(mcp.Unquote(value))
	if text == "True" || text == "False" { // as Python writes them
		text = strings.ToLower(text)
	}
	inner := mcp.Raw(text)
	if strings.IndexByte(kinds, mcp.Kind(inner)) < 0 || bounds.DeeperThan(inner, maxDepth) || !json.Valid(inner) {
		return nil
	}
	return mcp.OneLine(inner)
}

// Schema is what Read needs of a JSON Schema. A nil Schema changes nothing.
type Schema struct {
	// kinds are the JSON kinds that a string may stand for. There are none if a string is valid as it is.
	kinds      string
	integer    bool
	properties map[string]*Schema
	// others is for the members that properties lacks.
	others, items *Schema
}

var kindsByType = map[string]string{
	"object": "{", "array": "[", "number": "0", "integer": "0", "boolean": "tf", "null": "n", "string": `"`,
}

// Compile prepares an input schema. It goes by "type" alone, so a value that has none is never changed.
func Compile(raw mcp.Raw) *Schema {
	schema := mcp.AsObject(raw)
	if schema == nil {
		return nil
	}
	s := &Schema{
		properties: map[string]*Schema{},
		others:     Compile(schema.Get("additionalProperties")), items: Compile(schema.Get("items")),
	}
	for _, name := range append(schema.Array("type"), schema.Get("type")) { // a list of names, or one
		s.kinds += kindsByType[mcp.Unquote(name)]
		s.integer = s.integer || mcp.Unquote(name) == "integer"
	}
	if strings.Contains(s.kinds, `"`) {
		s.kinds = ""
	}
	for _, property := range schema.Object("properties") {
		s.properties[property.Name] = Compile(property.Value)
	}
	if s.kinds == "" && len(s.properties) == 0 && s.others == nil && s.items == nil {
		return nil // so that a list of strings is never split
	}
	return s
}

// Read changes args in place, and returns them. It drops the client fields that the schema does not declare. A string
// that holds JSON of the type that the schema wants becomes that value, unless the schema also allows a string or the
// arguments would be nested deeper than maxDepth. An integer loses a fraction of zero. What still does not fit is left
// for the tool to refuse.
func (s *Schema) Read(args mcp.Object, maxDepth int) mcp.Object {
	if s == nil {
		return args
	}
	args = slices.DeleteFunc(args, func(m mcp.Member) bool { return IsClientField(m.Name) && !s.Declares(m.Name) })
	s.readMembers(args, maxDepth-1)
	return args
}

// Unknown returns the first name in args that the schema does not declare.
func (s *Schema) Unknown(args mcp.Object) (name string, found bool) {
	for _, member := range args {
		if !s.Declares(member.Name) {
			return member.Name, true
		}
	}
	return "", false
}

// Declares reports whether the schema has a property of this name.
func (s *Schema) Declares(name string) bool {
	_, declared := s.properties[name]
	return declared
}

func (s *Schema) readMembers(members mcp.Object, maxDepth int) (changed bool) {
	for i, member := range members {
		schema, declared := s.properties[member.Name]
		if !declared {
			schema = s.others
		}
		changed = schema.readValue(&members[i].Value, maxDepth) || changed
	}
	return changed
}

func (s *Schema) readValue(value *mcp.Raw, maxDepth int) (changed bool) {
	if s == nil {
		return false
	}
	if inner := unquote(*value, s.kinds, maxDepth); inner != nil {
		*value, changed = inner, true
	}
	switch kind := mcp.Kind(*value); {
	case kind == '0' && s.integer:
		if whole := Integer(*value); len(whole) < len(*value) {
			*value, changed = whole, true
		}
	case kind == '{' && (len(s.properties) > 0 || s.others != nil):
		if members := mcp.AsObject(*value); s.readMembers(members, maxDepth-1) {
			*value, changed = members.JSON(), true
		}
	case kind == '[' && s.items != nil:
		if elements, _ := mcp.ParseArray(*value); s.readElements(elements, maxDepth-1) {
			*value, changed = mcp.Array(elements), true
		}
	}
	return changed
}

func (s *Schema) readElements(elements []mcp.Raw, maxDepth int) (changed bool) {
	for i := range elements {
		changed = s.items.readValue(&elements[i], maxDepth) || changed
	}
	return changed
}
