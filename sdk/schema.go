package sdk

import (
	"encoding"
	"encoding/json"
	"reflect"
	"slices"
	"time"

	"github.com/google/jsonschema-go/jsonschema"
)

// codec names the interfaces by which a type replaces its own JSON form.
type codec struct{ json, text reflect.Type }

var (
	forInput  = codec{reflect.TypeFor[json.Unmarshaler](), reflect.TypeFor[encoding.TextUnmarshaler]()}
	forOutput = codec{reflect.TypeFor[json.Marshaler](), reflect.TypeFor[encoding.TextMarshaler]()}
)

// schemaOf describes T as encoding/json treats it. The schema library goes by a
// type's fields alone, and refuses one that holds itself.
func schemaOf[T any](c codec) (*jsonschema.Schema, error) {
	exceptions := map[reflect.Type]*jsonschema.Schema{}
	var visit func(t reflect.Type, path []reflect.Type)
	visit = func(t reflect.Type, path []reflect.Type) {
		if own := c.ownSchema(t); own != nil && len(path) > 0 {
			exceptions[t] = own
		} else if at := slices.Index(path, t); at >= 0 {
			// Cutting the circle at a list or map keeps the struct's other fields described.
			circle := path[at:]
			cut := circle[max(0, slices.IndexFunc(circle, func(t reflect.Type) bool {
				return t.Kind() == reflect.Slice || t.Kind() == reflect.Map
			}))]
			exceptions[cut] = shapeOf(cut)
		} else {
			for _, part := range partsOf(t) {
				visit(part.Type, append(path, t))
			}
		}
	}
	visit(reflect.TypeFor[T](), nil)
	return jsonschema.For[T](&jsonschema.ForOptions{TypeSchemas: exceptions})
}

// ownSchema returns nil for a type whose JSON follows from its parts.
func (c codec) ownSchema(t reflect.Type) *jsonschema.Schema {
	switch pointer := reflect.PointerTo(t); {
	case t == reflect.TypeFor[json.Number]():
		return &jsonschema.Schema{Type: "number"}
	case pointer.Implements(c.json) && t != reflect.TypeFor[time.Time]():
		return &jsonschema.Schema{Types: []string{"null", "boolean", "number", "string", "array", "object"}}
	case pointer.Implements(c.text):
		return &jsonschema.Schema{Type: "string"}
	case t.Kind() == reflect.Slice && t.Elem().Kind() == reflect.Uint8 && c.ownSchema(t.Elem()) == nil:
		return &jsonschema.Schema{Types: []string{"null", "string"}, ContentEncoding: "base64"}
	case t.Kind() == reflect.Map && t.Key().Kind() != reflect.String:
		return shapeOf(t)
	}
	return nil
}

func shapeOf(t reflect.Type) *jsonschema.Schema {
	switch t.Kind() {
	case reflect.Slice:
		return &jsonschema.Schema{Types: []string{"null", "array"}}
	case reflect.Map:
		return &jsonschema.Schema{Types: []string{"null", "object"}}
	}
	return &jsonschema.Schema{Type: "object"}
}

// partsOf lists what JSON shows of t: its fields, or its element as a field with no tag.
func partsOf(t reflect.Type) (parts []reflect.StructField) {
	switch t.Kind() {
	case reflect.Struct:
		parts = slices.DeleteFunc(reflect.VisibleFields(t), func(f reflect.StructField) bool {
			return f.Anonymous || !f.IsExported() || f.Tag.Get("json") == "-"
		})
	case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
		parts = []reflect.StructField{{Type: t.Elem()}}
	}
	for i := range parts {
		for parts[i].Type.Kind() == reflect.Pointer {
			parts[i].Type = parts[i].Type.Elem()
		}
	}
	return parts
}

// holdsSecret reports whether field, or one at any depth in it, is tagged as a secret.
func holdsSecret(field reflect.StructField, seen ...reflect.Type) bool {
	if _, secret := field.Tag.Lookup("secret"); secret || slices.Contains(seen, field.Type) {
		return secret
	}
	return slices.ContainsFunc(partsOf(field.Type), func(part reflect.StructField) bool {
		return holdsSecret(part, append(seen, field.Type)...)
	})
}

// allowNilMaps keeps a client from refusing a result in which a map is nil.
func allowNilMaps(schema *jsonschema.Schema) {
	if schema == nil {
		return
	}
	for _, property := range schema.Properties {
		allowNilMaps(property)
	}
	allowNilMaps(schema.Items)
	if values := schema.AdditionalProperties; values != nil && values.Not == nil {
		schema.Type, schema.Types = "", []string{"object", "null"}
		allowNilMaps(values)
	}
}
