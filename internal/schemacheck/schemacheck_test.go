package schemacheck

import (
	"encoding/json"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
)

func TestItExplainsExactlyWhatTheValidatorRefuses(t *testing.T) {
	explained := map[[2]string]string{
		{`{"type":["null","integer"]}`, `1.5`}:              "x must be a whole number",
		{`{"type":["string","boolean"]}`, `[]`}:             "x must be text or true or false",
		{`{"enum":["a","b",1]}`, `"c"`}:                     "x must be a, b or 1",
		{`{"minimum":2,"maximum":1000000}`, `1`}:            "x must be at least 2",
		{`{"maximum":1000000}`, `1e7`}:                      "x must be at most 1000000",
		{`{"exclusiveMinimum":1}`, `1`}:                     "x must be more than 1",
		{`{"exclusiveMaximum":1}`, `1`}:                     "x must be less than 1",
		{`{"maxLength":1}`, `"éé"`}:                         "x must have at most 1 character",
		{`{"pattern":"^a"}`, `"b"`}:                         "x must match the pattern ^a",
		{`{"minItems":2}`, `["a"]`}:                         "x must have at least 2 items",
		{`{"items":{"type":"string"}}`, `["a",1]`}:          "item 2 of x must be text",
		{`{"required":["a"]}`, `{}`}:                        "x.a is required",
		{`{"additionalProperties":false}`, `{"a":1}`}:       "x.a is not a known name",
		{`{"properties":{"a":{"type":"null"}}}`, `{"a":2}`}: "x.a must be null",
		{`{"additionalProperties":{"maximum":1}}`, `null`}:  "",
	}
	for own, want := range explained {
		var schema jsonschema.Schema
		if err := json.Unmarshal([]byte(own[0]), &schema); err != nil {
			t.Fatal(err)
		}
		validator, err := schema.Resolve(nil)
		if err != nil {
			t.Fatal(err)
		}
		for other := range explained {
			var value any
			if err := json.Unmarshal([]byte(other[1]), &value); err != nil {
				t.Fatal(err)
			}
			got, refusal := Explain("x", &schema, value), validator.Validate(value)
			if (got == "") != (refusal == nil) || other == own && got != want {
				t.Errorf("%s in %s: %q, while the validator says %v", other[1], own[0], got, refusal)
			}
		}
	}
}
