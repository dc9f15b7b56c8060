package catalog

import (
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
)

// The keywords under which a schema holds other schemas.
var (
	schemaMaps = []string{"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
	subschemas = []string{
		"items", "prefixItems", "additionalItems", "contains", "additionalProperties", "propertyNames",
		"unevaluatedItems", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "not", "if", "then", "else",
	}
)

// walkSchema lets edit change schema and each schema within it. It leaves data, such as defaults and examples, alone.
func walkSchema(raw mcp.Raw, edit func(*mcp.Object)) mcp.Raw {
	if list, err := mcp.ParseArray(raw); err == nil {
		return mcp.Array(mapValues(list, func(sub mcp.Raw) mcp.Raw { return walkSchema(sub, edit) }))
	}
	schema := mcp.AsObject(raw)
	if schema == nil {
		return raw
	}
	edit(&schema)
	for i, member := range schema {
		if slices.Contains(subschemas, member.Name) {
			schema[i].Value = walkSchema(member.Value, edit)
		} else if slices.Contains(schemaMaps, member.Name) && mcp.Kind(member.Value) == '{' {
			named := mcp.AsObject(member.Value)
			for j := range named {
				named[j].Value = walkSchema(named[j].Value, edit)
			}
			schema[i].Value = named.JSON()
		}
	}
	return schema.JSON()
}

// resolver follows references within one schema, and parses each subschema once.
type resolver struct {
	root     mcp.Raw
	children map[string]map[string]mcp.Raw // by pointer
}

func newResolver(root mcp.Raw) *resolver { return &resolver{root, map[string]map[string]mcp.Raw{}} }

// isPointer tells "#" and "#/..." from anchors and references to other documents.
func isPointer(ref string) bool { return ref == "#" || strings.HasPrefix(ref, "#/") }

var pointerEscapes = strings.NewReplacer("~1", "/", "~0", "~")

// resolve returns what a pointer names, or nil.
func (r *resolver) resolve(ref string) mcp.Raw {
	pointer, err := url.PathUnescape(ref)
	if err != nil || !isPointer(pointer) {
		return nil
	}
	value, at := r.root, ""
	for _, step := range strings.Split(pointer, "/")[1:] {
		if r.children[at] == nil {
			r.children[at] = childrenOf(value)
		}
		value = r.children[at][pointerEscapes.Replace(step)]
		if value == nil {
			return nil
		}
		at += "/" + step
	}
	return value
}

func childrenOf(value mcp.Raw) map[string]mcp.Raw {
	children := map[string]mcp.Raw{}
	for _, member := range mcp.AsObject(value) {
		children[member.Name] = member.Value
	}
	for i, element := range elements(value) {
		children[strconv.Itoa(i)] = element
	}
	return children
}

// types reads the "type" keyword, which is one name or a list of them.
func types(value mcp.Raw) []string {
	if value == nil || mcp.Kind(value) == '[' {
		return names(value)
	}
	return []string{mcp.Unquote(value)}
}

// elements returns nil for what is not a list.
func elements(list mcp.Raw) []mcp.Raw {
	parsed, _ := mcp.ParseArray(list)
	return parsed
}

func names(list mcp.Raw) []string { return mapValues(elements(list), mcp.Unquote) }

func distinctNames(list mcp.Raw) []string { return distinct(names(list)) }

// distinct drops repeats and keeps the order.
func distinct[T ~string | ~[]byte](values []T) []T {
	seen := make(map[string]bool, len(values))
	return slices.DeleteFunc(slices.Clone(values), func(value T) bool {
		repeat := seen[string(value)]
		seen[string(value)] = true
		return repeat
	})
}

// group gathers the values of each member name, in the order first seen.
func group(objects []mcp.Object) (order []string, values map[string][]mcp.Raw) {
	values = map[string][]mcp.Raw{}
	for _, object := range objects {
		for _, member := range object {
			if values[member.Name] == nil {
				order = append(order, member.Name)
			}
			values[member.Name] = append(values[member.Name], member.Value)
		}
	}
	return order, values
}

// combine joins objects member by member. A member that join answers with nil is left out.
func combine(objects []mcp.Object, join func(name string, values []mcp.Raw) mcp.Raw) mcp.Object {
	order, values := group(objects)
	joined := mcp.Object{}
	for _, name := range order {
		if value := join(name, values[name]); value != nil {
			joined = append(joined, mcp.Member{Name: name, Value: value})
		}
	}
	return joined
}

func mapValues[T any](values []mcp.Raw, convert func(mcp.Raw) T) []T {
	converted := make([]T, len(values))
	for i, value := range values {
		converted[i] = convert(value)
	}
	return converted
}

func flatMap[T any](values []mcp.Raw, expand func(mcp.Raw) []T) (all []T) {
	for _, value := range values {
		all = append(all, expand(value)...)
	}
	return all
}

// NodeID is the argument that chooses the node.
const NodeID = "node_id"

// nodeIDSchema has no enum, because clients keep a schema for weeks.
const nodeIDSchema = `{"type":"string","description":"The id or name of the node to run this on."}`

const (
	// maxBranches bounds the work of flattening one schema.
	maxBranches = 64
	// originalDef holds the schema as it was, for references into parts that moved.
	originalDef = "original_input"
)

// prepareInput turns an input schema into one flat object to which node_id can be added.
// It accepts at least what the tool accepts, which checks its arguments itself.
func prepareInput(schema mcp.Object) (flat mcp.Object, aliases map[string]string) {
	// x-mcp-header concerns the hop to the server, where agentlink honours it.
	original := walkSchema(schema.JSON(), func(sub *mcp.Object) { sub.Take("x-mcp-header") })
	f := flattener{newResolver(original), maxBranches}
	flat = f.flatten(original)
	for _, keyword := range []string{"maxProperties", "propertyNames", "enum", "const", "not"} {
		flat.Take(keyword) // node_id would break it, or a model service refuses it here
	}
	flat.Set("type", mcp.Raw(`"object"`))

	properties := flat.Object("properties")
	required := distinctNames(flat.Get("required"))
	aliases = renameArguments(withObjectSchemas(properties), required)
	flat.Set("properties", properties.JSON())
	flat.Set("required", mcp.Encode(append([]string{}, required...)))
	return keepReferences(flat, original), aliases
}

// keepReferences points each reference whose target changed, such as that of a
// recursive schema to its root, at a copy of the original.
func keepReferences(flat mcp.Object, original mcp.Raw) mcp.Object {
	before, after := newResolver(original), newResolver(flat.JSON())
	moved := false
	redirect := func(sub *mcp.Object) {
		ref := sub.Text("$ref")
		if was := before.resolve(ref); was != nil && (ref == "#" || !slices.Equal(was, after.resolve(ref))) {
			sub.Set("$ref", mcp.Quote("#/$defs/"+originalDef+strings.TrimPrefix(ref, "#")))
			moved = true
		}
	}
	flat = mcp.AsObject(walkSchema(flat.JSON(), redirect))
	if moved {
		kept := mcp.AsObject(original)
		for _, keyword := range []string{"$schema", "$id", "$defs", "definitions"} {
			kept.Take(keyword) // these stay at the root
		}
		defs := flat.Object("$defs")
		defs.Set(originalDef, walkSchema(kept.JSON(), redirect))
		flat.Set("$defs", defs.JSON())
	}
	return flat
}

// flattener folds $ref, allOf, anyOf and oneOf at a schema's root into the root.
type flattener struct {
	refs     *resolver
	branches int // that may still be followed
}

func (f *flattener) flatten(raw mcp.Raw) mcp.Object {
	f.branches--
	if f.branches < 0 {
		return nil
	}
	schema := mcp.AsObject(raw)
	target := f.refs.resolve(mcp.Unquote(schema.Take("$ref")))
	all := elements(schema.Take("allOf"))
	choices := []mcp.Raw{schema.Take("anyOf"), schema.Take("oneOf")}

	schemas := []mcp.Object{schema}
	for _, sub := range append(all, target) {
		if sub != nil {
			schemas = append(schemas, f.flatten(sub))
		}
	}
	for _, choice := range choices {
		branches := mapValues(elements(choice), func(branch mcp.Raw) mcp.Raw { return f.flatten(branch).JSON() })
		if len(branches) > 0 {
			schemas = append(schemas, mcp.AsObject(widen(branches)))
		}
	}
	joined := intersect(schemas)
	if f.branches < 0 { // properties may be missing, so the object must stay open
		joined.Take("additionalProperties")
		joined.Take("unevaluatedProperties")
	}
	return joined
}

// intersect joins schemas that all apply. Where two have the same keyword the first counts, which can only accept more.
func intersect(schemas []mcp.Object) mcp.Object {
	return combine(schemas, func(keyword string, values []mcp.Raw) mcp.Raw {
		switch keyword {
		case "properties":
			first := func(_ string, schemas []mcp.Raw) mcp.Raw { return schemas[0] }
			return combine(mapValues(values, mcp.AsObject), first).JSON()
		case "required":
			return mcp.Encode(append([]string{}, distinct(flatMap(values, names))...))
		}
		return values[0]
	})
}

// withNodeID adds node_id to a prepared input schema.
func withNodeID(schema mcp.Object, required bool) mcp.Raw {
	schema.Set("properties",
		append(mcp.Object{{Name: NodeID, Value: mcp.Raw(nodeIDSchema)}}, schema.Object("properties")...).JSON())
	if others := names(schema.Get("required")); required {
		schema.Set("required", mcp.Encode(append([]string{NodeID}, others...)))
	} else if len(others) == 0 {
		schema.Take("required")
	}
	return repair(schema.JSON())
}
