package catalog

import (
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
)

// NodeID is the argument that chooses the node.
const NodeID = "node_id"

// nodeIDSchema has no enum, because clients keep a schema for weeks.
const nodeIDSchema = `{"type":"string",` +
	`"description":"The id or name of the node to run this on, from agentdock_context."}`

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

// intersect joins schemas that all apply. Where two have the same keyword the first
// counts, which can only accept more.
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

// withNodeID adds the required node_id to a prepared input schema.
func withNodeID(schema mcp.Object) mcp.Raw {
	schema.Set("properties",
		append(mcp.Object{{Name: NodeID, Value: mcp.Raw(nodeIDSchema)}}, schema.Object("properties")...).JSON())
	schema.Set("required", mcp.Encode(append([]string{NodeID}, names(schema.Get("required"))...)))
	return repair(schema.JSON())
}
