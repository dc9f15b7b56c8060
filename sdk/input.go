package sdk

import (
	"bytes"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"
)

// input describes and reads the arguments of one tool.
type input[In any] struct {
	tool     Tool
	schema   *jsonschema.Schema
	resolved *jsonschema.Resolved
}

func inputOf[In any](t Tool) input[In] {
	what := "the input of tool " + t.Name
	schema, err := schemaOf[In](forInput)
	mustNot(err, what)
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
	mustNot(err, what)
	return input[In]{t, schema, resolved}
}

func (i input[In]) parse(arguments []byte) (in In, ignored []string, err error) {
	if i.tool.Lenient {
		arguments, ignored, err = i.tidy(arguments)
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
		// The validator quotes a wrong value, however long it is.
		err = Invalidf("The arguments do not fit the schema of %s: %.1000s.", i.tool.Name,
			strings.TrimPrefix(err.Error(), "validating root: "))
	}
	return in, ignored, err
}

var wholeNumber = regexp.MustCompile(`^-?\d+\.0+$`)

func (i input[In]) tidy(arguments []byte) (tidied []byte, ignored []string, err error) {
	var members map[string]json.RawMessage
	if err := json.Unmarshal(arguments, &members); err != nil {
		return nil, nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(members)) {
		var text string
		switch choices := i.tool.Choices[name]; {
		case i.schema.Properties[name] == nil:
			ignored = append(ignored, name)
			delete(members, name)
		case string(members[name]) == "null":
			delete(members, name)
		case i.schema.Properties[name].Type == "integer" && wholeNumber.Match(members[name]):
			members[name], _, _ = bytes.Cut(members[name], []byte("."))
		case choices == nil || json.Unmarshal(members[name], &text) != nil:
		case strings.TrimSpace(text) == "":
			delete(members, name)
		default:
			if at := slices.IndexFunc(choices, func(c string) bool { return strings.EqualFold(c, strings.TrimSpace(text)) }); at >= 0 {
				members[name], _ = marshal(choices[at]) // a string always encodes
			}
		}
	}
	tidied, err = marshal(members)
	return tidied, ignored, err
}
