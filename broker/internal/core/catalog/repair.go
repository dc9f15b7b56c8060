package catalog

import (
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
)

var jsonTypes = []string{"object", "array", "string", "number", "integer", "boolean", "null"}

// keywordKinds are those of JSON Schema 2020-12, against which some model services check every tool of a request.
var keywordKinds = kinds{
	"type": `"[`, "properties": "{", "required": "[", "enum": "[", "examples": "[", "title": `"`, "description": `"`,
	"pattern": `"`, "format": `"`, "$ref": `"`,
	"items": "{tf", "prefixItems": "[", "additionalProperties": "{tf", "allOf": "[", "anyOf": "[", "oneOf": "[",
	"uniqueItems": "tf", "minimum": "0", "maximum": "0", "exclusiveMinimum": "0", "exclusiveMaximum": "0",
	"multipleOf": "0", "minLength": "0", "maxLength": "0", "minItems": "0", "maxItems": "0", "minProperties": "0",
	"maxProperties": "0",
}

// outOfRange reports a number that its keyword does not allow.
func outOfRange(m mcp.Member) bool {
	number, _ := strconv.ParseFloat(string(m.Value), 64)
	isCount := slices.Contains([]string{
		"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties",
	}, m.Name)
	return isCount && (number < 0 || number != math.Trunc(number)) || m.Name == "multipleOf" && number <= 0
}

// repair mends what would make a client reject the whole list. It only ever makes a schema accept more.
func repair(schema mcp.Raw) mcp.Raw {
	refs, documents := newResolver(schema), map[string]bool{"": true}
	walkSchema(schema, func(part *mcp.Object) { documents[part.Text("$id")] = true })
	return walkSchema(schema, func(part *mcp.Object) {
		*part = slices.DeleteFunc(*part, func(m mcp.Member) bool {
			allowed, known := keywordKinds[m.Name]
			emptyChoice := slices.Contains([]string{"allOf", "anyOf", "oneOf", "prefixItems"}, m.Name) &&
				len(names(m.Value)) == 0
			return known && !slices.Contains([]byte(allowed), mcp.Kind(m.Value)) || emptyChoice || outOfRange(m)
		})
		ref := part.Text("$ref")
		if document, _, _ := strings.Cut(ref, "#"); !documents[document] || isPointer(ref) && refs.resolve(ref) == nil {
			part.Take("$ref")
		}
		if required := part.Array("required"); len(required) > 0 {
			part.Set("required", mcp.Array(distinct(slices.DeleteFunc(required, func(name mcp.Raw) bool {
				return mcp.Kind(name) != '"'
			}))))
		}
		allowed := types(part.Get("type"))
		if slices.ContainsFunc(allowed, func(name string) bool { return !slices.Contains(jsonTypes, name) }) ||
			len(allowed) == 0 {
			part.Take("type")
		}
		if slices.Contains(types(part.Get("type")), "array") && part.Object("items") == nil {
			part.Set("items", mcp.Raw("{}"))
		}
		if properties := part.Object("properties"); slices.ContainsFunc(properties, func(m mcp.Member) bool { return mcp.Kind(m.Value) != '{' }) {
			part.Set("properties", withObjectSchemas(properties).JSON())
		}
	})
}

// withObjectSchemas serves strict clients, which want an object where JSON Schema also allows a boolean.
func withObjectSchemas(properties mcp.Object) mcp.Object {
	for i, property := range properties {
		if mcp.Kind(property.Value) == 'f' {
			properties[i].Value = mcp.Raw(`{"not":{}}`)
		} else if mcp.Kind(property.Value) != '{' {
			properties[i].Value = mcp.Raw(`{}`)
		}
	}
	return properties
}

// asObjectSchema gives a schema's root the two members that clients demand, and repairs the rest.
func asObjectSchema(schema mcp.Object) mcp.Raw {
	schema = slices.Clone(schema)
	schema.Set("type", mcp.Raw(`"object"`))
	schema.Set("properties", schema.Object("properties").JSON())
	return repair(schema.JSON())
}
