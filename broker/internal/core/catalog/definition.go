package catalog

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	maxName            = 128
	maxDefinitionSize  = 512 << 10
	maxDefinitionDepth = 64
)

// surrogateEscape matches a pair, or else one half; and any other escape, so that its second character starts none.
var surrogateEscape = lazyregexp.New(
	`\\u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}|\\u[dD][89a-fA-F][[:xdigit:]]{2}|\\.`)

// wellFormed returns a copy without invalid UTF-8 or halves of surrogate pairs. For either, the Python and Rust
// clients refuse the whole list.
func wellFormed(raw mcp.Raw) mcp.Raw {
	return surrogateEscape.ReplaceAllFunc(mcp.ValidUTF8(raw), func(escape []byte) []byte {
		if len(escape) == len(`\ud800`) {
			return []byte(`\ufffd`)
		}
		return escape
	})
}

// Definition is a tool as one server describes it, ready to be listed. Nodes that send the same bytes share one.
type Definition struct {
	// Original is the name by which its server knows it.
	Original string
	// Short is Original made to fit clients.
	Short    string
	ReadOnly bool
	// Destructive is what MCP assumes of a tool that does not say otherwise.
	Destructive bool
	// View is the URI of the page that shows its results, or empty.
	View string
	// Aliases has the tool's own name for each argument that is listed under another, such as its node_id.
	Aliases map[string]string
	// Headers are those that its own schema asks for.
	Headers []mcp.ParamHeader

	members  mcp.Object // with a flat input schema that lacks our node_id
	ownInput mcp.Raw
	shape    func() *shape
	// onOne and onMany are its listed input schema, if it is not merged with another: node_id is optional, or required.
	onOne, onMany func() mcp.Raw
}

// Unmerged returns the definition with its own name and input schema, repaired only where clients would refuse it.
func (d *Definition) Unmerged() mcp.Object {
	members := slices.Clone(d.members)
	members.Set("inputSchema", d.ownInput)
	return members
}

// NodeIDAlias is the listed name of the tool's own node_id, or empty if it has none.
func (d *Definition) NodeIDAlias() string {
	for alias, own := range d.Aliases {
		if own == NodeID {
			return alias
		}
	}
	return ""
}

// parseDefinition refuses what would make a client reject the whole list.
func parseDefinition(raw mcp.Raw) (*Definition, error) {
	if len(raw) > maxDefinitionSize || bounds.DeeperThan(raw, maxDefinitionDepth) {
		return nil, fmt.Errorf("its definition is over %d KiB or %d levels", maxDefinitionSize>>10, maxDefinitionDepth)
	}
	members := mcp.AsObject(wellFormed(raw))
	if members == nil {
		return nil, errors.New("its definition is not an object")
	}
	d := &Definition{Original: members.Text("name")}
	if d.Original == "" {
		return nil, errors.New("it has no name")
	}
	d.Short = fitName(d.Original)
	if err := checkMembers(&members); err != nil {
		return nil, err
	}
	input, err := checkedSchema(members.Get("inputSchema"))
	if err != nil {
		return nil, fmt.Errorf("its inputSchema %w", err)
	}
	own := slices.Clone(input) // clients demand these two members
	own.Set("type", mcp.Raw(`"object"`))
	own.Set("properties", own.Object("properties").JSON())
	d.ownInput = repair(own.JSON())
	d.Headers = mcp.ParamHeaders(input)
	input, d.Aliases = prepareInput(input)
	flat, ownInput := input.JSON(), d.ownInput
	members.Set("inputSchema", flat)
	d.shape = sync.OnceValue(func() *shape { return shapeOf(ownInput, flat) })
	d.onOne = sync.OnceValue(func() mcp.Raw { return withNodeID(mcp.AsObject(flat), false) })
	d.onMany = sync.OnceValue(func() mcp.Raw { return withNodeID(mcp.AsObject(flat), true) })
	if output := safeOutput(members.Get("outputSchema")); output != nil {
		members.Set("outputSchema", output)
	} else {
		members.Take("outputSchema") // the tool works without it
	}
	d.View = members.Object("_meta").Object("ui").Text("resourceUri")
	d.ReadOnly = members.Object("annotations").Flag("readOnlyHint")
	d.Destructive = IsDestructive(members)
	d.members = members
	return d, nil
}

// IsDestructive reads a definition's annotations.
func IsDestructive(definition mcp.Object) bool {
	annotations := definition.Object("annotations")
	return !annotations.Flag("readOnlyHint") && string(annotations.Get("destructiveHint")) != "false"
}

// Central checks the definition of a central tool, which is listed as it is.
func Central(raw mcp.Raw, name string, readOnly bool) (mcp.Object, error) {
	named := append(mcp.Object{{Name: "name"}}, mcp.AsObject(raw)...)
	named.Set("name", mcp.Quote(name))
	d, err := parseDefinition(named.JSON())
	if err != nil {
		return nil, err
	}
	d.members.Set("inputSchema", repair(d.members.Get("inputSchema")))
	if d.Aliases != nil {
		d.members = d.Unmerged() // its arguments reach it under the names that are listed
	}
	annotations := d.members.Object("annotations")
	annotations.Set("readOnlyHint", mcp.Encode(readOnly))
	d.members.Set("annotations", annotations.JSON())
	return d.members, nil
}

// kinds maps a member's name to the JSON kinds that it may have.
type kinds map[string]string

var (
	toolKinds = kinds{
		"title": `"`, "description": `"`, "annotations": "{", "outputSchema": "{", "_meta": "{", "execution": "{",
		"icons": "[",
	}
	annotationKinds = kinds{
		"title": `"`, "readOnlyHint": "tf", "destructiveHint": "tf", "idempotentHint": "tf", "openWorldHint": "tf",
	}
	iconKinds   = kinds{"src": `"`, "mimeType": `"`, "sizes": "[", "theme": `"`}
	schemaKinds = kinds{"properties": "{", "required": "[", "$schema": `"`}
)

// check also drops known members that are null, which strict clients refuse.
func (k kinds) check(object *mcp.Object) error {
	for _, member := range slices.Clone(*object) {
		allowed, known := k[member.Name]
		if known && mcp.Absent(member.Value) {
			object.Take(member.Name)
		} else if known && !slices.Contains([]byte(allowed), mcp.Kind(member.Value)) {
			return fmt.Errorf("%q of the wrong type", member.Name)
		}
	}
	return nil
}

// allows reports whether check would neither fail nor drop a member.
func (k kinds) allows(object mcp.Object) bool {
	checked := slices.Clone(object)
	return k.check(&checked) == nil && len(checked) == len(object)
}

func checkMembers(members *mcp.Object) error {
	annotations := members.Object("annotations")
	if err := errors.Join(toolKinds.check(members), annotationKinds.check(&annotations)); err != nil {
		return fmt.Errorf("it has a %w", err)
	}
	if annotations != nil {
		members.Set("annotations", annotations.JSON())
	}
	// A node that follows its servers' tasks announces their tools as "optional".
	support := members.Object("execution").Get("taskSupport")
	if support != nil && !slices.Contains([]string{"forbidden", "optional"}, mcp.Unquote(support)) {
		return errors.New(`its "taskSupport" allows no plain call, and only a current agentlink runs such tools`)
	}
	for _, raw := range members.Array("icons") {
		if icon := mcp.AsObject(raw); !iconKinds.allows(icon) || icon.Get("src") == nil {
			members.Take("icons") // the tool works without them
		}
	}
	return nil
}

func checkedSchema(raw mcp.Raw) (mcp.Object, error) {
	schema := mcp.AsObject(raw)
	if schema == nil {
		return nil, errors.New("is missing or not an object")
	}
	if err := schemaKinds.check(&schema); err != nil {
		return nil, fmt.Errorf("has a %w", err)
	}
	if kind := schema.Get("type"); kind != nil && !slices.Contains(types(kind), "object") {
		return nil, errors.New(`must have the type "object"`)
	}
	if slices.ContainsFunc(schema.Array("required"), isNotString) {
		return nil, errors.New(`has a "required" entry that is not a name`)
	}
	for _, property := range schema.Object("properties") {
		if kind := mcp.Kind(property.Value); kind != '{' && kind != 't' && kind != 'f' {
			return nil, fmt.Errorf("has a property, %.64q, that is not a schema", property.Name)
		}
	}
	return schema, nil
}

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

// safeOutput returns an output schema from which clients can build a validator, which some
// do for every tool as they read the list, or nil. It accepts at least what raw does.
func safeOutput(raw mcp.Raw) mcp.Raw {
	if raw == nil {
		return nil
	}
	var loosened, inverts, lostNames, closes bool
	safe := walkSchema(raw, func(sub *mcp.Object) {
		has := func(keyword string) bool { return sub.Get(keyword) != nil }
		// Whether JavaScript takes a regular expression cannot be told here.
		if sub.Take("patternProperties") != nil {
			sub.Take("additionalProperties")
			loosened, lostNames = true, true
		}
		loosened = sub.Take("pattern") != nil || loosened
		if !sub.Flag("nullable") || len(types(sub.Get("type"))) == 0 {
			sub.Take("nullable")
		}
		inverts = inverts || slices.ContainsFunc([]string{"not", "oneOf", "if", "maxContains"}, has)
		closes = closes || has("unevaluatedProperties")
	})
	// Under those keywords, a subschema that accepts more can make the whole accept less.
	if loosened && inverts || lostNames && closes || !compiles(safe) {
		return nil
	}
	return safe
}

// compiles reports whether a validator can be built from a schema. It fetches no reference.
func compiles(raw mcp.Raw) bool {
	valid := true
	walkSchema(raw, func(sub *mcp.Object) {
		valid = valid && !slices.ContainsFunc(types(sub.Get("type")), isUnknownType)
	})
	root := mcp.AsObject(raw)
	var schema jsonschema.Schema
	if json.Unmarshal(raw, &schema) != nil {
		return false
	}
	_, err := schema.Resolve(nil)
	return valid && err == nil && schemaKinds.allows(root) && !slices.ContainsFunc(root.Object("properties"), notObject)
}
