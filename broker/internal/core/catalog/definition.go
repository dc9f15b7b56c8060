package catalog

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"slices"

	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	maxName            = 128
	maxDefinitionSize  = 512 << 10
	maxDefinitionDepth = 64
)

var toolName = regexp.MustCompile(`^[A-Za-z0-9_.-]{1,128}$`)

// Definition is a tool as one server describes it, ready to be listed. Nodes
// that send the same bytes share one.
type Definition struct {
	// Original is the name by which its server knows it.
	Original string
	// Short is its listed name on a node where no other server has such a tool.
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
	members, err := mcp.ParseObject(bytes.Clone(raw))
	if err != nil {
		return nil, errors.New("its definition is not an object")
	}
	d := &Definition{Original: members.Text("name")}
	if !toolName.MatchString(d.Original) {
		return nil, fmt.Errorf("its name must be 1 to %d letters, digits, '_', '.' or '-'", maxName)
	}
	d.Short = fitName(d.Original)
	if err := checkMembers(&members); err != nil {
		return nil, err
	}
	input, err := checkedSchema(members.Get("inputSchema"))
	if err != nil {
		return nil, fmt.Errorf("its inputSchema %w", err)
	}
	d.ownInput = asObjectSchema(input)
	d.Headers = mcp.ParamHeaders(input)
	input, d.Aliases = prepareInput(input)
	members.Set("inputSchema", input.JSON())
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
	support := members.Object("execution").Get("taskSupport")
	if support != nil && !slices.Contains([]string{"forbidden", "optional"}, mcp.Unquote(support)) {
		return errors.New(`its "taskSupport" does not allow a plain call, and the broker relays no tasks`)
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
