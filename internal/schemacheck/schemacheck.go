// Package schemacheck says in plain words why a value does not fit a JSON Schema. It knows only the common keywords, so
// it explains a validator's refusal and does not replace the validator.
package schemacheck

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/dustin/go-humanize/english"
	"github.com/google/jsonschema-go/jsonschema"
)

var kinds = map[string]string{
	"string": "text", "integer": "a whole number", "number": "a number", "boolean": "true or false",
	"array": "a list", "object": "an object", "null": "null",
}

// Explain returns a clause such as "limit must be at most 50", or "" if it finds no fault. It never quotes the value,
// which is what encoding/json has decoded. name may be empty for an object whose members speak for themselves.
func Explain(name string, schema *jsonschema.Schema, value any) string {
	if schema == nil || schema.Ref != "" { // in draft 7, a reference cancels the keywords beside it
		return ""
	}
	if rule := cmp.Or(checkType(schema, value), checkEnum(schema, value), checkBounds(schema, value)); rule != "" {
		return cmp.Or(name, "the value") + " must " + rule
	}
	switch value := value.(type) {
	case []any:
		for i := len(schema.PrefixItems); i < len(value); i++ {
			if clause := Explain(fmt.Sprintf("item %d of %s", i+1, name), schema.Items, value[i]); clause != "" {
				return clause
			}
		}
	case map[string]any:
		return explainMembers(name, schema, value)
	}
	return ""
}

func explainMembers(name string, schema *jsonschema.Schema, members map[string]any) string {
	nameOf := func(member string) string { return strings.TrimPrefix(fmt.Sprintf("%s.%.64s", name, member), ".") }
	for _, member := range schema.Required {
		if _, given := members[member]; !given {
			return nameOf(member) + " is required"
		}
	}
	for _, member := range slices.Sorted(maps.Keys(members)) {
		property, known := schema.Properties[member]
		if !known && schema.PatternProperties == nil {
			property = schema.AdditionalProperties
			if encoded, _ := json.Marshal(property); string(encoded) == "false" {
				return nameOf(member) + " is not a known name"
			}
		}
		if clause := Explain(nameOf(member), property, members[member]); clause != "" {
			return clause
		}
	}
	return ""
}

func checkType(schema *jsonschema.Schema, value any) string {
	types := schema.Types
	if schema.Type != "" {
		types = []string{schema.Type}
	}
	var wanted []string
	for _, kind := range types {
		if hasType(value, kind) || kinds[kind] == "" {
			return ""
		}
		if kind != "null" || len(types) == 1 {
			wanted = append(wanted, kinds[kind])
		}
	}
	if wanted == nil {
		return ""
	}
	return "be " + english.WordSeries(wanted, "or")
}

func hasType(value any, kind string) bool {
	switch value := value.(type) {
	case string:
		return kind == "string"
	case float64:
		return kind == "number" || kind == "integer" && value == math.Trunc(value)
	case bool:
		return kind == "boolean"
	case []any:
		return kind == "array"
	case map[string]any:
		return kind == "object"
	}
	return kind == "null"
}

func checkEnum(schema *jsonschema.Schema, value any) string {
	var choices []string
	for _, choice := range schema.Enum {
		if jsonschema.Equal(choice, value) {
			return ""
		}
		choices = append(choices, fmt.Sprint(choice))
	}
	if choices == nil {
		return ""
	}
	return fmt.Sprintf("be %.300s", english.WordSeries(choices, "or"))
}

func checkBounds(s *jsonschema.Schema, value any) string {
	switch value := value.(type) {
	case float64:
		write := func(bound *float64) string { return strconv.FormatFloat(*bound, 'f', -1, 64) }
		switch {
		case s.Minimum != nil && value < *s.Minimum:
			return "be at least " + write(s.Minimum)
		case s.Maximum != nil && value > *s.Maximum:
			return "be at most " + write(s.Maximum)
		case s.ExclusiveMinimum != nil && value <= *s.ExclusiveMinimum:
			return "be more than " + write(s.ExclusiveMinimum)
		case s.ExclusiveMaximum != nil && value >= *s.ExclusiveMaximum:
			return "be less than " + write(s.ExclusiveMaximum)
		}
	case string:
		if pattern, err := regexp.Compile(s.Pattern); err == nil && !pattern.MatchString(value) {
			return fmt.Sprintf("match the pattern %.200s", s.Pattern)
		}
		return checkCount(utf8.RuneCountInString(value), s.MinLength, s.MaxLength, "character")
	case []any:
		return checkCount(len(value), s.MinItems, s.MaxItems, "item")
	}
	return ""
}

func checkCount(count int, least, most *int, noun string) string {
	switch {
	case least != nil && count < *least:
		return "have at least " + english.Plural(*least, noun, "")
	case most != nil && count > *most:
		return "have at most " + english.Plural(*most, noun, "")
	}
	return ""
}
