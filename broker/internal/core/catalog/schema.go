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

// walkSchema lets edit change schema and each schema within it. It leaves data,
// such as defaults and examples, alone.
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
