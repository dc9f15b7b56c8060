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
	safe := walkSchema(raw, func(part *mcp.Object) {
		has := func(keyword string) bool { return part.Get(keyword) != nil }
		// Whether JavaScript takes a regular expression cannot be told here.
		if part.Take("patternProperties") != nil {
			part.Take("additionalProperties")
			loosened, lostNames = true, true
		}
		loosened = part.Take("pattern") != nil || loosened
		if !part.Flag("nullable") || len(types(part.Get("type"))) == 0 {
			part.Take("nullable")
		}
		inverts = inverts || slices.ContainsFunc([]string{"not", "oneOf", "if", "maxContains"}, has)
		closes = closes || has("unevaluatedProperties")
	})
	// Under those keywords, a part that accepts more can make the whole accept less.
	if loosened && inverts || lostNames && closes || !compiles(safe) {
		return nil
	}
	return safe
}

// compiles fetches no reference.
func compiles(raw mcp.Raw) bool {
	sound := true
	walkSchema(raw, func(part *mcp.Object) {
		for _, name := range types(part.Get("type")) {
			sound = sound && slices.Contains(jsonTypes, name)
		}
	})
	var schema jsonschema.Schema
	if json.Unmarshal(raw, &schema) != nil {
		return false
	}
	root := mcp.AsObject(raw)
	for _, property := range root.Object("properties") {
		sound = sound && mcp.Kind(property.Value) == '{'
	}
	_, err := schema.Resolve(nil)
	size := len(root)
	return sound && err == nil && schemaKinds.check(&root) == nil && len(root) == size
}
