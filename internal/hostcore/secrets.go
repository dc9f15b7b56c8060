package hostcore

import (
	"cmp"
	"encoding/json"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"
)

var pointerEscapes = strings.NewReplacer("~1", "/", "~0", "~")

// secretsOf reports, for each setting, whether it or any part of it is write-only.
// It reads the schema as plain JSON, so that no keyword can hide a part.
func secretsOf(schema *jsonschema.Schema) (map[string]bool, error) {
	encoded, err := json.Marshal(schema)
	var root any
	if err := cmp.Or(err, json.Unmarshal(encoded, &root)); err != nil {
		return nil, err
	}
	index := schemaIndex{resources: []any{root}, anchors: map[string][]any{}}
	index.add(root)
	// The root's other keywords, such as allOf, can mark any setting, so such a mark hides them all.
	others, _ := root.(map[string]any)
	others = maps.Clone(others)
	for _, keyword := range []string{"properties", "$defs", "definitions"} {
		delete(others, keyword)
	}
	hidesAll := index.hasWriteOnly(others, map[string]bool{})
	secrets := map[string]bool{}
	for name := range schema.Properties {
		secrets[name] = hidesAll || index.hasWriteOnly(child(child(root, "properties"), name), map[string]bool{})
	}
	return secrets, nil
}

// schemaIndex finds what references lead to, which the validator does not tell.
type schemaIndex struct {
	resources []any // the root, and each schema with an $id
	anchors   map[string][]any
}

func (x *schemaIndex) add(value any) {
	if id, ok := child(value, "$id").(string); ok {
		x.resources = append(x.resources, value)
		anchor := fragmentOf(id) // as draft 7 writes one
		x.anchors[anchor] = append(x.anchors[anchor], value)
	}
	for _, keyword := range []string{"$anchor", "$dynamicAnchor"} {
		if anchor, ok := child(value, keyword).(string); ok {
			x.anchors[anchor] = append(x.anchors[anchor], value)
		}
	}
	for _, part := range children(value) {
		x.add(part)
	}
}

// targets looks in every resource, whichever the reference names. At worst that hides a setting that is no secret.
func (x *schemaIndex) targets(fragment string) []any {
	if fragment != "" && fragment[0] != '/' {
		return x.anchors[fragment]
	}
	found := slices.Clone(x.resources)
	for _, step := range strings.Split(fragment, "/")[1:] {
		for i := range found {
			found[i] = child(found[i], pointerEscapes.Replace(step))
		}
	}
	return found
}

func (x *schemaIndex) hasWriteOnly(value any, followed map[string]bool) bool {
	if writeOnly, _ := child(value, "writeOnly").(bool); writeOnly {
		return true
	}
	parts := children(value)
	for _, keyword := range []string{"$ref", "$dynamicRef"} {
		if ref, ok := child(value, keyword).(string); ok && !followed[ref] {
			followed[ref] = true
			parts = slices.Concat(parts, x.targets(fragmentOf(ref)))
		}
	}
	return slices.ContainsFunc(parts, func(part any) bool { return x.hasWriteOnly(part, followed) })
}

func fragmentOf(ref string) string {
	parsed, err := url.Parse(ref)
	if err != nil {
		return ""
	}
	return parsed.Fragment
}

func child(value any, name string) any {
	if object, ok := value.(map[string]any); ok {
		return object[name]
	}
	array, _ := value.([]any)
	i, err := strconv.Atoi(name)
	if err != nil || i < 0 || i >= len(array) {
		return nil
	}
	return array[i]
}

func children(value any) []any {
	if object, ok := value.(map[string]any); ok {
		return slices.Collect(maps.Values(object))
	}
	array, _ := value.([]any)
	return array
}
