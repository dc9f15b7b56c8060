package console

import (
	"encoding/json"
	"net/url"
	"slices"
	"strings"
	"unicode"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/schemacheck"
	"github.com/nexusd/nexusd/sdk/page"
)

// field is one property of a JSON Schema, as a part of a form.
type field struct {
	Name, Label, Help string
	// Kind is text, number, choice or json. A value of the last three is typed as JSON.
	Kind             string
	Choices          []choice
	Required, Secret bool
	// Value is what the field holds, and Hint what an empty one stands for.
	Value, Hint string
	// Was is what a setting held when its form was opened.
	Was string
	// IsSet says that a secret has a value, and OneLine that a text is not expected to break.
	IsSet, OneLine bool

	schema mcp.Raw
}

// Input names the field in its form, apart from the form's own fields.
func (f field) Input() string { return "field." + f.Name }

// fieldsOf keeps the order of the schema's properties.
func fieldsOf(schema mcp.Object) (fields []field) {
	var required []string
	_ = json.Unmarshal(schema.Get("required"), &required) // then nothing is
	for _, member := range schema.Object("properties") {
		property := mcp.AsObject(member.Value)
		f := field{
			Name: member.Name, Label: member.Name, Help: sentence(property.Text("description")), Kind: "json",
			Required: slices.Contains(required, member.Name), schema: member.Value,
		}
		for _, value := range property.Array("enum") {
			f.Choices = append(f.Choices, choice{string(mcp.Encode(value)), field{Kind: "text"}.shown(value)})
		}
		switch kind := onlyType(property.Get("type")); {
		case f.Choices != nil:
			f.Kind = "choice"
		case kind == "boolean":
			f.Kind = "choice"
			f.Choices = []choice{{"true", "Yes"}, {"false", "No"}}
		case kind == "string":
			f.Kind = "text"
		case kind == "integer" || kind == "number":
			f.Kind = "number"
		}
		f.Secret = f.Kind == "text" && (property.Flag("writeOnly") || property.Text("format") == "password")
		f.Hint = f.shown(property.Get("default"))
		fields = append(fields, f)
	}
	return fields
}

// onlyType is a schema's type, if it has only one beside null.
func onlyType(declared mcp.Raw) (kind string) {
	var kinds []string
	if json.Unmarshal(declared, &kind) != nil && json.Unmarshal(declared, &kinds) == nil {
		kinds = slices.DeleteFunc(kinds, func(k string) bool { return k == "null" })
		if len(kinds) == 1 {
			return kinds[0]
		}
	}
	return kind
}

// sentence starts with a capital, unless its first word is a literal, and ends in a full stop.
func sentence(text string) string {
	letters := []rune(strings.TrimSpace(text))
	if len(letters) == 0 {
		return ""
	}
	if first, _, _ := strings.Cut(string(letters), " "); !strings.ContainsAny(first, "_.:=") {
		letters[0] = unicode.ToUpper(letters[0])
	}
	if !strings.ContainsRune(".!?。", letters[len(letters)-1]) {
		letters = append(letters, '.')
	}
	return string(letters)
}

// shown is a value as the field would hold it.
func (f field) shown(value mcp.Raw) (text string) {
	if mcp.Absent(value) || f.Kind == "text" && json.Unmarshal(value, &text) == nil {
		return text
	}
	return string(mcp.Encode(value))
}

// typed returns what a form has in the field.
func (f field) typed(form url.Values) string { return plainLines(form.Get(f.Input())) }

// plainLines undoes a browser's sending each line break as CRLF.
func plainLines(text string) string { return strings.ReplaceAll(text, "\r\n", "\n") }

func (f field) parse(form url.Values) (mcp.Raw, error) {
	switch text := f.typed(form); {
	case f.Kind == "text" && text != "":
		return mcp.Quote(text), nil
	case strings.TrimSpace(text) == "":
		return nil, nil
	case json.Valid([]byte(text)):
		return mcp.Raw(strings.TrimSpace(text)), nil
	case f.Kind == "number":
		return nil, f.refuse("%s must be a number, such as 30 or 0.5.", f.Label)
	}
	return nil, f.refuse(`%s must be JSON, such as ["a", "b"], {"a": 1} or "text".`, f.Label)
}

// read returns nil for an empty field. It refuses what plainly breaks the schema, since a server's own validator would
// say that in its own terms, and not beside the field.
func (f field) read(form url.Values) (mcp.Raw, error) {
	raw, err := f.parse(form)
	var schema jsonschema.Schema
	var value any
	if json.Unmarshal(raw, &value) == nil && value != nil && json.Unmarshal(f.schema, &schema) == nil {
		if clause := schemacheck.Explain(f.Label, &schema, value); clause != "" {
			return nil, f.refuse("%s.", clause)
		}
	}
	return raw, err
}

func (f field) refuse(format string, args ...any) error {
	return page.At(f.Input(), fault.New(fault.InvalidArgument, format, args...))
}
