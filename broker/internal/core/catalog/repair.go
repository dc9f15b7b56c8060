package catalog

import (
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
)

var jsonTypes = []string{"object", "array", "string", "number", "integer", "boolean", "null"}

func isUnknownType(name string) bool { return !slices.Contains(jsonTypes, name) }

func isNotString(value mcp.Raw) bool { return mcp.Kind(value) != '"' }

func notObject(m mcp.Member) bool { return mcp.Kind(m.Value) != '{' }

// keywordKinds are those of JSON Schema 2020-12, against which some model services check every tool of a request.
var keywordKinds = kinds{
	"type": `"[`, "properties": "{", "required": "[", "enum": "[", "examples": "[", "title": `"`, "description": `"`,
	"pattern": `"`, "format": `"`, "$ref": `"`,
	"items": "{tf", "prefixItems": "[", "additionalProperties": "{tf", "allOf": "[", "anyOf": "[", "oneOf": "[",
	"uniqueItems": "tf", "minimum": "0", "maximum": "0", "exclusiveMinimum": "0", "exclusiveMaximum": "0",
	"multipleOf": "0", "minLength": "0", "maxLength": "0", "minItems": "0", "maxItems": "0", "minProperties": "0",
	"maxProperties": "0",
}

var countKeywords = []string{"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}

// outOfRange reports a number that its keyword does not allow.
func outOfRange(m mcp.Member) bool {
	number, _ := strconv.ParseFloat(string(m.Value), 64)
	isCount := slices.Contains(countKeywords, m.Name)
	return isCount && (number < 0 || number != math.Trunc(number)) || m.Name == "multipleOf" && number <= 0
}

// repair mends what would make a client reject the whole list. It only ever makes a schema accept more.
func repair(schema mcp.Raw) mcp.Raw {
	refs := newResolver(schema)
	documents := map[string]bool{"": true}
	walkSchema(schema, func(sub *mcp.Object) { documents[sub.Text("$id")] = true })
	return walkSchema(schema, func(sub *mcp.Object) {
		*sub = slices.DeleteFunc(*sub, func(m mcp.Member) bool {
			allowed, known := keywordKinds[m.Name]
			emptyChoice := slices.Contains([]string{"allOf", "anyOf", "oneOf", "prefixItems"}, m.Name) &&
				len(names(m.Value)) == 0
			return known && !slices.Contains([]byte(allowed), mcp.Kind(m.Value)) || emptyChoice || outOfRange(m)
		})
		ref := sub.Text("$ref")
		if document, _, _ := strings.Cut(ref, "#"); !documents[document] || isPointer(ref) && refs.resolve(ref) == nil {
			sub.Take("$ref")
		}
		if required := sub.Array("required"); len(required) > 0 {
			sub.Set("required", mcp.Array(distinct(slices.DeleteFunc(required, isNotString))))
		}
		if allowed := types(sub.Get("type")); len(allowed) == 0 || slices.ContainsFunc(allowed, isUnknownType) {
			sub.Take("type")
		}
		if slices.Contains(types(sub.Get("type")), "array") && sub.Object("items") == nil {
			sub.Set("items", mcp.Raw("{}"))
		}
		if properties := sub.Object("properties"); slices.ContainsFunc(properties, notObject) {
			sub.Set("properties", withObjectSchemas(properties).JSON())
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
