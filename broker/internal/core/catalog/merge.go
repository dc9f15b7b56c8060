package catalog

import (
	"bytes"
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// ListViews answers resources/list, or resources/templates/list, where the only resources are views.
func ListViews(method string, views []wire.View) mcp.Raw {
	if method == mcp.ListTemplates {
		return mcp.Raw(`{"resourceTemplates":[]}`)
	}
	resources := []map[string]string{}
	for _, view := range views {
		name := strings.TrimPrefix(view.URI, "ui://")
		resources = append(resources, map[string]string{"uri": view.URI, "name": name, "mimeType": view.MIMEType})
	}
	return mcp.Encode(map[string]any{"resources": resources})
}

// ErrNoView refuses a resources/read.
func ErrNoView(uri string) error {
	return mcp.Errorf(mcp.CodeResourceNotFound, "There is no resource %.200q.", uri)
}

// Merge lists one tool for its definitions on all nodes, whose count decides whether node_id is required. The first
// one's wording counts, unless the owner has described the tool. where ends the description.
func Merge(variants []*Tool, nodes int, where string) mcp.Object {
	all := make([]mcp.Object, len(variants))
	for i, tool := range variants {
		all[i] = tool.members
	}
	merged := combine(all, func(member string, values []mcp.Raw) mcp.Raw {
		switch member {
		case "name":
			return mcp.Quote(variants[0].Name)
		case "inputSchema":
			return listedInput(variants[0].Definition, values, nodes > 1)
		case "title", "description", "icons":
			return values[0]
		}
		if value := commonValue(values, len(all)); value != nil || member != "annotations" {
			return value
		}
		return mergeAnnotations(values, len(all))
	})
	description := merged.Text("description")
	if own := variants[0].Original; !isASCII(own) { // the listed name says nothing of a name in another script
		description = strings.TrimSuffix(Clip(own, maxName)+": "+description, ": ")
	}
	description = strings.TrimSpace(cmp.Or(variants[0].Description, description))
	merged.Set("description", mcp.Quote(strings.TrimSpace(description+"\n"+where)))
	return merged
}

// listedInput takes the input schemas of a tool's definitions, of which first is one.
func listedInput(first *Definition, schemas []mcp.Raw, needsNode bool) mcp.Raw {
	switch {
	case len(schemas) > 1:
		return withNodeID(mcp.AsObject(widenInputs(schemas)), needsNode)
	case needsNode:
		return first.onMany()
	}
	return first.onOne()
}

// widenInputs widens whole input schemas. That widens what their references
// name, which under a negation would narrow the result, so such rules go.
func widenInputs(schemas []mcp.Raw) mcp.Raw {
	if len(distinct(schemas)) == 1 {
		return schemas[0]
	}
	return walkSchema(widen(schemas), func(sub *mcp.Object) {
		refers := func(keyword string) bool { return bytes.Contains(sub.Get(keyword), []byte(`"$ref"`)) }
		if refers("oneOf") {
			sub.Set("anyOf", sub.Take("oneOf"))
		}
		for cause, rule := range map[string]string{"not": "not", "if": "if", "contains": "maxContains"} {
			if refers(cause) {
				sub.Take(rule)
			}
		}
	})
}

// commonValue returns the value that all of count variants have, or nil.
func commonValue(values []mcp.Raw, count int) mcp.Raw {
	differs := func(value mcp.Raw) bool {
		return !bytes.Equal(value, values[0]) && !bytes.Equal(canonical(value), canonical(values[0]))
	}
	if len(values) < count || slices.ContainsFunc(values, differs) {
		return nil
	}
	return values[0]
}

// canonical orders members, spells each string one way, and leaves numbers as they are spelt.
func canonical(raw mcp.Raw) mcp.Raw {
	value := jsontext.Value(slices.Clone(raw))
	if value.Compact(jsontext.ReorderRawObjects(true), jsontext.PreserveRawStrings(false)) != nil {
		return raw
	}
	return mcp.Raw(value)
}

// mergeAnnotations promises only what every variant promises.
func mergeAnnotations(values []mcp.Raw, count int) mcp.Raw {
	return combine(mapValues(values, mcp.AsObject), func(hint string, values []mcp.Raw) mcp.Raw {
		value := commonValue(values, count)
		switch {
		case value != nil:
			return value
		case hint == "title":
			return values[0]
		case hint == "readOnlyHint", hint == "idempotentHint":
			return mcp.Raw("false")
		case hint == "destructiveHint", hint == "openWorldHint":
			return mcp.Raw("true")
		}
		return nil
	}).JSON()
}

// Keywords whose meaning depends on another: when that one goes or changes, so do they.
var dependsOn = map[string][]string{
	"items": {"prefixItems"}, "additionalItems": {"items"}, "additionalProperties": {"patternProperties"},
	"minContains": {"contains"}, "maxContains": {"contains"}, "then": {"if"}, "else": {"if"},
}

// widen returns a schema that accepts whatever one of schemas does, as far as
// their declared properties go. It adds no anyOf, which many clients refuse.
func widen(schemas []mcp.Raw) mcp.Raw {
	schemas = distinct(schemas)
	if len(schemas) == 1 {
		return schemas[0]
	}
	variants := mapValues(schemas, mcp.AsObject)
	_, byKeyword := group(variants)
	return combine(variants, func(keyword string, values []mcp.Raw) mcp.Raw {
		for _, other := range dependsOn[keyword] {
			if byKeyword[other] != nil && commonValue(byKeyword[other], len(variants)) == nil {
				return nil
			}
		}
		return widenKeyword(keyword, values, len(variants))
	}).JSON()
}

// widenSubschema widens schemas below the root. Where one node takes any object, the
// properties that another declares must not bind it.
func widenSubschema(schemas []mcp.Raw) mcp.Raw {
	freeForm := func(raw mcp.Raw) bool {
		schema := mcp.AsObject(raw)
		allowed := types(schema.Get("type"))
		return schema.Get("properties") == nil && (len(allowed) == 0 || slices.Contains(allowed, "object"))
	}
	widened := widen(schemas)
	if schema := mcp.AsObject(widened); slices.ContainsFunc(schemas, freeForm) && schema.Get("properties") != nil {
		schema.Take("properties")
		schema.Take("additionalProperties")
		return schema.JSON()
	}
	return widened
}

func widenKeyword(keyword string, values []mcp.Raw, count int) mcp.Raw {
	switch keyword {
	case "title", "description":
		return values[0]
	case "properties", "$defs", "definitions":
		widenMember := func(_ string, schemas []mcp.Raw) mcp.Raw { return widenSubschema(schemas) }
		return combine(mapValues(values, mcp.AsObject), widenMember).JSON()
	case "unevaluatedProperties", "unevaluatedItems":
		return nil
	}
	if value := commonValue(values, count); value != nil || len(values) < count {
		return value
	}
	switch keyword {
	case "type":
		return typeUnion(values)
	case "enum":
		return mcp.Array(distinct(flatMap(values, elements)))
	case "required":
		return commonNames(values)
	case "items":
		return widenSubschema(values)
	case "minimum", "minLength", "minItems":
		return slices.MinFunc(values, compareNumbers)
	case "maximum", "maxLength", "maxItems":
		return slices.MaxFunc(values, compareNumbers)
	}
	return nil
}

func typeUnion(values []mcp.Raw) mcp.Raw {
	all := distinct(flatMap(values, types))
	if slices.Contains(all, "number") {
		all = slices.DeleteFunc(all, func(name string) bool { return name == "integer" })
	}
	if len(all) == 1 {
		return mcp.Quote(all[0])
	}
	return mcp.Encode(all)
}

func commonNames(lists []mcp.Raw) mcp.Raw {
	counts := map[string]int{}
	for _, name := range flatMap(lists, distinctNames) {
		counts[name]++
	}
	notInAll := func(name string) bool { return counts[name] < len(lists) }
	return mcp.Encode(slices.DeleteFunc(distinctNames(lists[0]), notInAll))
}

func compareNumbers(a, b mcp.Raw) int {
	x, _ := strconv.ParseFloat(string(a), 64)
	y, _ := strconv.ParseFloat(string(b), 64)
	return cmp.Compare(x, y)
}
