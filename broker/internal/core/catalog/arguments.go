package catalog

import (
	"slices"

	"github.com/nexusd/nexusd/internal/mcp"
)

// These bound the work of reading one schema. What lies past them counts as open.
const (
	maxShapeSteps = 4_000
	maxShapeDepth = 16
)

// shape is the members that a schema declares for an object, or for the objects in an array.
type shape struct {
	members map[string]*shape
	// open is set if the schema says that it takes other members too.
	open bool
}

type shapeReader struct {
	refs  *resolver
	steps int
}

// shapeOf takes a tool's arguments by both their listed and their own names.
func shapeOf(schemas ...mcp.Raw) *shape {
	root := &shape{members: map[string]*shape{}}
	for _, schema := range schemas {
		(&shapeReader{refs: newResolver(schema)}).read(root, schema, 0)
	}
	return root
}

func (r *shapeReader) read(into *shape, raw mcp.Raw, depth int) {
	if raw == nil {
		return
	}
	if r.steps++; r.steps > maxShapeSteps || depth > maxShapeDepth {
		into.open = true
		return
	}
	schema := mcp.AsObject(raw)
	others := mcp.Kind(schema.Get("additionalProperties"))
	into.open = into.open || others == 't' || others == '{' || schema.Get("patternProperties") != nil
	for _, property := range schema.Object("properties") {
		if into.members == nil {
			into.members = map[string]*shape{}
		}
		if into.members[property.Name] == nil {
			into.members[property.Name] = &shape{}
		}
		r.read(into.members[property.Name], property.Value, depth+1)
	}
	same := []mcp.Raw{r.refs.resolve(schema.Text("$ref")), schema.Get("items")}
	for _, sub := range slices.Concat(same, schema.Array("allOf"), schema.Array("anyOf"), schema.Array("oneOf")) {
		r.read(into, sub, depth+1)
	}
}

// UnknownArgument returns the path of an argument that the tool does not declare but one of others does, or nil. Most
// servers would ignore it, and the caller would think that it had counted. others is called only for such an argument.
func (d *Definition) UnknownArgument(args mcp.Object, others func() []*Definition) []string {
	return d.shape().find(args, nil, func(path []string) bool {
		return slices.ContainsFunc(others(), func(other *Definition) bool { return other.shape().declares(path) })
	})
}

// find returns the first path to an undeclared member that wanted accepts. Strict clients send null for what they omit.
func (s *shape) find(object mcp.Object, at []string, wanted func(path []string) bool) []string {
	for _, member := range object {
		var found []string
		switch inner := s.members[member.Name]; {
		case inner != nil && inner.members != nil:
			found = inner.findIn(member.Value, append(slices.Clip(at), member.Name), wanted, 0)
		case inner == nil && !s.open && !mcp.Absent(member.Value):
			if path := append(slices.Clip(at), member.Name); wanted(path) {
				found = path
			}
		}
		if found != nil {
			return found
		}
	}
	return nil
}

func (s *shape) findIn(value mcp.Raw, at []string, wanted func(path []string) bool, arrays int) []string {
	if mcp.Kind(value) != '[' || arrays == maxShapeDepth {
		return s.find(mcp.AsObject(value), at, wanted)
	}
	for _, element := range elements(value) {
		if found := s.findIn(element, at, wanted, arrays+1); found != nil {
			return found
		}
	}
	return nil
}

func (s *shape) declares(path []string) bool {
	for _, name := range path {
		if s = s.members[name]; s == nil {
			return false
		}
	}
	return true
}
