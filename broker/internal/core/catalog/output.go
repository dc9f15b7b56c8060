package catalog

import (
	"encoding/json"
	"slices"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/internal/mcp"
)

// safeOutput returns an output schema from which clients can build a validator, which some
// do for every tool as they read the list, or nil. It accepts at least what raw does.
func safeOutput(raw mcp.Raw) mcp.Raw {
	if raw == nil {
		return nil
	}
	var loosened, inverts, lostNames, closes bool
	safe := walkSchema(raw, func(sub *mcp.Object) {
		has := func(keyword string) bool { return sub.Get(keyword) != nil }
		// Whether JavaScript takes a regular expression cannot be told here.
		if sub.Take("patternProperties") != nil {
			sub.Take("additionalProperties")
			loosened, lostNames = true, true
		}
		loosened = sub.Take("pattern") != nil || loosened
		if !sub.Flag("nullable") || len(types(sub.Get("type"))) == 0 {
			sub.Take("nullable")
		}
		inverts = inverts || slices.ContainsFunc([]string{"not", "oneOf", "if", "maxContains"}, has)
		closes = closes || has("unevaluatedProperties")
	})
	// Under those keywords, a subschema that accepts more can make the whole accept less.
	if loosened && inverts || lostNames && closes || !compiles(safe) {
		return nil
	}
	return safe
}

// compiles reports whether a validator can be built from a schema. It fetches no reference.
func compiles(raw mcp.Raw) bool {
	valid := true
	walkSchema(raw, func(sub *mcp.Object) {
		valid = valid && !slices.ContainsFunc(types(sub.Get("type")), isUnknownType)
	})
	root := mcp.AsObject(raw)
	var schema jsonschema.Schema
	if json.Unmarshal(raw, &schema) != nil {
		return false
	}
	_, err := schema.Resolve(nil)
	return valid && err == nil && schemaKinds.allows(root) && !slices.ContainsFunc(root.Object("properties"), notObject)
}
