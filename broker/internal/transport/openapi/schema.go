package openapi

import (
	"cmp"
	"encoding/json"
	"path"
	"reflect"
	"slices"
	"strings"
	"time"
)

// components are the named structs of the answers. jsonschema-go would copy each into
// every place that has it, and a generated client would have as many types.
type components map[string]reflect.Type

func (c components) content(t reflect.Type) object {
	if t == byteStream {
		return object{"application/octet-stream": object{}}
	}
	return object{"application/json": object{"schema": schemaOf(t, c)}}
}

// publishedNames has the schemas that are not named after their Go types. Generated clients use these names.
var publishedNames = map[string]string{
	"AuthnGrant":          "AccessGrant",
	"AuthnToken":          "AccessToken",
	"CatalogRejectedTool": "CatalogSetAside",
	"DiagFinding":         "CheckupFinding",
	"DiagReport":          "CheckupReport",
}

func (c components) refer(t reflect.Type) object {
	name := title(t.Name())
	pkg := title(path.Base(t.PkgPath()))
	if pkg != "Api" && pkg != "Admin" && !strings.HasPrefix(name, pkg) {
		name = pkg + name
	}
	name = cmp.Or(publishedNames[name], name)
	if other, known := c[name]; known && other != t {
		panic("two types would be named " + name)
	}
	c[name] = t
	return object{"$ref": "#/components/schemas/" + name}
}

func title(word string) string { return strings.ToUpper(word[:1]) + word[1:] }

func (c components) schemas() object {
	schemas := object{}
	for len(schemas) < len(c) { // describing one may add others
		for name, t := range c {
			schemas[name] = structSchema(t, c)
		}
	}
	return schemas
}

// schemaOf describes t as encoding/json treats it. With no components it is for a
// request, whose members may all be left out.
func schemaOf(t reflect.Type, shared components) object {
	switch kind := t.Kind(); {
	case t == reflect.TypeFor[time.Time]():
		return object{"type": "string", "format": "date-time"}
	case kind == reflect.Pointer:
		return schemaOf(t.Elem(), shared)
	case kind == reflect.Interface || t.Implements(reflect.TypeFor[json.Marshaler]()):
		return object{}
	case kind == reflect.Struct && shared != nil && t.Name() != "":
		return shared.refer(t)
	case kind == reflect.Struct:
		return structSchema(t, shared)
	case kind == reflect.Map:
		return object{"type": "object", "additionalProperties": schemaOf(t.Elem(), shared)}
	case kind == reflect.Slice && t.Elem().Kind() == reflect.Uint8:
		return object{"type": "string", "contentEncoding": "base64"}
	case kind == reflect.Slice:
		return object{"type": "array", "items": schemaOf(t.Elem(), shared)}
	case kind == reflect.String:
		return object{"type": "string"}
	case kind == reflect.Bool:
		return object{"type": "boolean"}
	case kind == reflect.Float32 || kind == reflect.Float64:
		return object{"type": "number"}
	}
	return object{"type": "integer"}
}

func structSchema(t reflect.Type, shared components) object {
	properties := object{}
	var required []string
	for _, field := range reflect.VisibleFields(t) {
		tag := strings.Split(field.Tag.Get("json"), ",")
		if field.Anonymous || !field.IsExported() || tag[0] == "-" {
			continue
		}
		name := cmp.Or(tag[0], field.Name)
		options := tag[1:]
		schema := schemaOf(field.Type, shared)
		if slices.Contains(options, "string") {
			schema = object{"type": "string"}
		}
		if shared != nil && !slices.Contains(options, "omitempty") && !slices.Contains(options, "omitzero") {
			required = append(required, name)
			schema = orNull(field.Type, schema)
		}
		properties[name] = schema
	}
	schema := object{"type": "object", "properties": properties}
	if len(required) > 0 {
		schema["required"] = required
	}
	return schema
}

// orNull allows for a nil that is written out.
func orNull(t reflect.Type, schema object) object {
	switch {
	case !slices.Contains([]reflect.Kind{reflect.Pointer, reflect.Slice, reflect.Map}, t.Kind()):
	case schema["type"] != nil:
		schema["type"] = []any{schema["type"], "null"}
	case schema["$ref"] != nil:
		return object{"oneOf": []object{schema, {"type": "null"}}}
	}
	return schema
}
