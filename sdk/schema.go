package sdk

import (
	"cmp"
	"encoding"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/schemacheck"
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
			// Cutting the cycle at a list or map keeps the struct's other fields described.
			cycle := path[at:]
			cut := cycle[max(0, slices.IndexFunc(cycle, func(t reflect.Type) bool {
				return t.Kind() == reflect.Slice || t.Kind() == reflect.Map
			}))]
			exceptions[cut] = shapeOf(cut)
		} else {
			for _, part := range jsonFields(t) {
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

// jsonFields lists what JSON shows of t: its fields, or its element as a field with no tag.
func jsonFields(t reflect.Type) (parts []reflect.StructField) {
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
	return slices.ContainsFunc(jsonFields(field.Type), func(part reflect.StructField) bool {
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
		schema.Type = ""
		schema.Types = []string{"object", "null"}
		allowNilMaps(values)
	}
}

// input describes and reads the arguments of one tool.
type input[In any] struct {
	tool     Tool
	schema   *jsonschema.Schema
	resolved *jsonschema.Resolved
}

func inputOf[In any](t Tool) input[In] {
	what := "the input of tool " + t.Name
	schema, err := schemaOf[In](forInput)
	panicIf(err, what)
	if schema.Properties == nil {
		schema.Properties = map[string]*jsonschema.Schema{} // some clients demand it
	}
	for name, choices := range t.Choices {
		if schema.Properties[name] == nil {
			panic("sdk: " + what + " has no argument " + name)
		}
		for _, choice := range choices {
			schema.Properties[name].Enum = append(schema.Properties[name].Enum, choice)
		}
	}
	for _, property := range schema.Properties {
		// Null never reaches a lenient tool's schema, and some clients take only one type.
		if t.Lenient && len(property.Types) == 2 && property.Types[0] == "null" {
			property.Type, property.Types = property.Types[1], nil
		}
	}
	if t.EditInput != nil {
		t.EditInput(schema)
	}
	resolved, err := schema.Resolve(nil)
	panicIf(err, what)
	return input[In]{t, schema, resolved}
}

func (i input[In]) parse(arguments []byte) (in In, ignored []string, err error) {
	if i.tool.Lenient {
		arguments, ignored, err = i.normalize(arguments)
	}
	var generic any
	if err == nil {
		err = json.Unmarshal(arguments, &generic)
	}
	if err == nil {
		err = i.resolved.Validate(generic)
	}
	if err == nil {
		err = json.Unmarshal(arguments, &in)
	}
	if err != nil {
		reason := strings.TrimPrefix(err.Error(), "validating root: ")
		if generic != nil {
			reason = cmp.Or(schemacheck.Explain("", i.schema, generic), reason)
		}
		// The validator quotes a wrong value, however long it is.
		err = Invalidf("The arguments do not fit the schema of %s: %.1000s.", i.tool.Name, reason)
	} else if len(ignored) > 0 && !i.onlyReads(&in) {
		// The caller may count on one, such as a dry_run, to keep the call from taking effect.
		err = Invalidf("%s does not take these arguments: %.500s. Nothing was run.", i.tool.Name,
			strings.Join(ignored, ", "))
	}
	return in, ignored, err
}

func (i input[In]) onlyReads(in *In) bool {
	classified, varies := any(in).(perCall)
	return i.tool.ReadOnly || varies && classified.OnlyReads()
}

func (i input[In]) normalize(arguments []byte) (normalized []byte, ignored []string, err error) {
	var members map[string]json.RawMessage
	if err := json.Unmarshal(arguments, &members); err != nil {
		return nil, nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(members)) {
		var text string
		switch choices := i.tool.Choices[name]; {
		case i.schema.Properties[name] == nil:
			if !lenient.IsClientField(name) {
				ignored = append(ignored, name)
			}
			delete(members, name)
		case string(members[name]) == "null":
			delete(members, name)
		case i.schema.Properties[name].Type == "integer":
			members[name] = lenient.Integer(members[name])
		case choices == nil || json.Unmarshal(members[name], &text) != nil:
		case strings.TrimSpace(text) == "":
			delete(members, name)
		default:
			matches := func(choice string) bool { return strings.EqualFold(choice, strings.TrimSpace(text)) }
			if at := slices.IndexFunc(choices, matches); at >= 0 {
				members[name], _ = marshal(choices[at]) // a string always encodes
			}
		}
	}
	normalized, err = marshal(members)
	return normalized, ignored, err
}
