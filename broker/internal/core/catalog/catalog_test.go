package catalog

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func build(definitions ...string) *Set {
	server := wire.Server{Name: "s"}
	for _, definition := range definitions {
		server.Tools = append(server.Tools, mcp.Raw(definition))
	}
	return (&Catalog{MaxTools: 100}).Build([]wire.Server{server}, nil)
}

// listed returns the one input schema for nodes that have these.
func listed(t *testing.T, schemas ...string) mcp.Raw {
	t.Helper()
	var variants []*Tool
	for _, schema := range schemas {
		set := build(`{"name":"t","inputSchema":` + schema + `}`)
		if len(set.Tools) != 1 {
			t.Fatalf("%s: %v", schema, set.Rejected)
		}
		variants = append(variants, &set.Tools[0])
	}
	input := Merge(variants, 2, "").Object("inputSchema")
	for _, keyword := range []string{"$ref", "allOf", "anyOf", "oneOf", "not", "enum"} {
		if input.Get(keyword) != nil || input.Text("type") != "object" {
			t.Fatalf("not a flat object: %s", input.JSON())
		}
	}
	return input.JSON()
}

// validator is an independent check of what a schema accepts.
func validator(t *testing.T, raw []byte) func(instance string) bool {
	t.Helper()
	var schema jsonschema.Schema
	err := json.Unmarshal(raw, &schema)
	resolved, resolveErr := schema.Resolve(nil)
	if err != nil || resolveErr != nil {
		t.Fatalf("%s: %v %v", raw, err, resolveErr)
	}
	return func(instance string) bool {
		var value any
		return json.Unmarshal([]byte(instance), &value) == nil && resolved.Validate(value) == nil
	}
}

func TestNodeIDFitsIntoAwkwardSchemas(t *testing.T) {
	const closed = `{"properties":{"a":{"type":"integer"}},"required":["a"],"additionalProperties":false}`
	for _, c := range []struct{ schema, accepts, refuses string }{
		{closed, `"a":1`, `"a":1,"b":2`},
		{`{"$ref":"#/$defs/in","$defs":{"in":` + closed + `}}`, `"a":1`, `"a":"x"`},
		{`{"allOf":[` + closed + `,{"required":["a"]}]}`, `"a":1`, `"b":1`},
		{`{"oneOf":[` + closed + `,{"properties":{"b":{"type":"string"}},"required":["b"]}]}`, `"b":"x"`, `"b":1`},
		{`{"properties":{"a":true,"b":false},"maxProperties":1,"propertyNames":{"maxLength":1}}`, `"a":1`, `"b":1`},
		{
			`{"type":"object","properties":{"child":{"$ref":"#"},"a":{"type":"integer"}}}`, `"child":{"child":{"a":1}}`,
			`"child":{"child":{"a":"x"}}`,
		},
		{
			`{"properties":{"node_id":{"type":"integer"},"to":{"$ref":"#/properties/node_id"}}}`,
			`"tool_node_id":1,"to":2`, `"to":"x"`,
		},
		{
			`{"properties":{"node_id":{"type":"integer"},"tool_node_id":{"type":"string"}}}`, `"tool_node_id":"x"`,
			`"tool_node_id":1`,
		},
		{
			`{"not":{"required":["b"]},"properties":{"$top[0]":{"type":"integer"}},"required":["$top[0]"]}`,
			`"_top_0_":1`, `"$top[0]":1`,
		},
		{`{"$ref":"#","allOf":[{"$ref":"#"},{"$ref":"#"}],"properties":{"a":{"type":"integer"}}}`, `"a":1`, `"a":"x"`},
		{`{"properties":{"a":{"$ref":"#/nowhere","type":"integer"}},"required":null}`, `"a":1`, `"a":"x"`},
	} {
		schema := listed(t, c.schema)
		valid := validator(t, schema)
		if !valid(`{"node_id":"n",`+c.accepts+`}`) || valid(`{"node_id":"n",`+c.refuses+`}`) ||
			valid(`{`+c.accepts+`}`) {
			t.Errorf("%s became %s", c.schema, schema)
		}
	}
}

// generator makes schemas, and values for them, from a small alphabet so that they often meet.
type generator struct{ *rand.Rand }

func (g generator) pick(options ...string) string { return options[g.IntN(len(options))] }

func (g generator) object(member func() string) string {
	var members []string
	for _, name := range []string{"a", "b", "c"} {
		if g.IntN(2) == 0 {
			members = append(members, `"`+name+`":`+member())
		}
	}
	return "{" + strings.Join(members, ",") + "}"
}

func (g generator) closedObject(depth int) string {
	return `{"type":"object","additionalProperties":false,"required":` + g.pick(`[]`, `[]`, `["a"]`, `["b","a"]`) +
		`,"properties":` + g.object(func() string { return g.schema(depth - 1) }) + `}`
}

func (g generator) schema(depth int) string {
	switch choice := g.IntN(6); {
	case depth > 0 && choice == 0:
		return g.closedObject(depth)
	case depth > 0 && choice == 1:
		return `{"type":"array",` + g.pick(``, `"maxItems":1,`,
			`"prefixItems":[{}],`) + `"items":` + g.schema(depth-1) + `}`
	}
	return g.pick(`{}`, `{"type":"string"}`,
		`{"type":"string","enum":["x"]}`, `{"enum":["y",1]}`, `{"const":2}`, `{"$ref":"#/$defs/d"}`,
		`{"type":"integer","minimum":2}`, `{"type":"number","minimum":1,"maximum":1.5}`,
		`{"type":["string","null"],"pattern":"y"}`,
		`{"anyOf":[{"type":"null"},{"type":"integer"}]}`, `{"not":{"$ref":"#/$defs/d"}}`,
		`{"oneOf":[{"$ref":"#/$defs/d"},{"type":"integer"}]}`)
}

func (g generator) root() string {
	root := g.closedObject(2)
	if g.IntN(4) == 0 {
		root = `{"` + g.pick("anyOf", "oneOf", "allOf") + `":[` + root + `,` + g.closedObject(1) + `]}`
	}
	return `{"$defs":{"d":` + g.pick(`{"type":"string"}`, `{"type":"number"}`) + `},` + root[1:]
}

func (g generator) value(depth int) string {
	switch choice := g.IntN(6); {
	case depth > 0 && choice == 0:
		return g.object(func() string { return g.value(depth - 1) })
	case depth > 0 && choice == 1:
		return "[" + g.value(depth-1) + g.pick("", ","+g.value(depth-1)) + "]"
	}
	return g.pick(`"x"`, `"y"`, `1`, `1.5`, `2`, `null`)
}

func TestAMergedSchemaLocksNoNodeOut(t *testing.T) {
	accepted := 0
	for seed := range uint64(1000) {
		g := generator{rand.New(rand.NewPCG(seed, 0))}
		schemas := []string{g.root(), g.root(), g.root()}[:1+g.IntN(3)]
		merged := listed(t, schemas...)
		mergedAccepts := validator(t, merged)
		for _, schema := range schemas {
			nodeAccepts := validator(t, []byte(schema))
			for range 40 {
				arguments := mcp.AsObject(mcp.Raw(g.object(func() string { return g.value(2) })))
				if !nodeAccepts(string(arguments.JSON())) {
					continue
				}
				accepted++
				arguments.Set(NodeID, mcp.Quote("n"))
				if !mergedAccepts(string(arguments.JSON())) {
					t.Fatalf("seed %d: %s is valid for\n%s\nbut not for\n%s", seed, arguments.JSON(), schema, merged)
				}
			}
		}
	}
	if accepted < 2000 {
		t.Fatalf("only %d valid arguments were tried", accepted)
	}
}

func TestWhatWouldBreakAClientsListIsRejectedOrLeftOut(t *testing.T) {
	tool := func(members string) string { return `{"name":"t","inputSchema":{},` + members + `}` }
	for members, want := range map[string]string{
		`"description":7`:                                          `"description" of the wrong type`,
		`"annotations":{"readOnlyHint":"true"}`:                    `"readOnlyHint" of the wrong type`,
		`"inputSchema":{"type":"string"}`:                          `must have the type "object"`,
		`"inputSchema":{"properties":{"a":"x"}}`:                   "not a schema",
		`"inputSchema":{"required":[1]}`:                           "not a name",
		`"execution":{"taskSupport":"required"}`:                   "taskSupport",
		`"name":7`:                                                 "it has no name",
		`"x":` + strings.Repeat("[", 64) + strings.Repeat("]", 64): "64 levels",
	} {
		set := build(tool(members), `{"name":"fine","inputSchema":{}}`)
		if len(set.Tools) != 1 || !strings.Contains(fmt.Sprint(set.Rejected), want) {
			t.Errorf("%.60s: %d tools, %v", members, len(set.Tools), set.Rejected)
		}
	}
	for _, members := range []string{
		`"title":null`, `"icons":[{"src":1}]`,
		`"outputSchema":{"type":"object","properties":{"a":{"$ref":"#/nowhere"}}}`,
		`"outputSchema":{"type":"object","properties":{"a":{"type":"strng"}}}`,
		`"outputSchema":{"$ref":"https://example.com/s"}`,
	} {
		got := string(build(tool(members)).Tools[0].members.JSON())
		if got != `{"name":"t","inputSchema":{"type":"object","properties":{},"required":[]}}` {
			t.Errorf("%s became %s", members, got)
		}
	}
}

func TestAnOutputSchemaLosesWhatAClientMayNotCompileAndNeverGetsStricter(t *testing.T) {
	for property, want := range map[string]string{
		`{"type":"string","pattern":"(?P<n>a)\\-"}`: `{"type":"string"}`,
		`{"nullable":true}`:                         `{}`,
		`{"type":"null","nullable":false}`:          `{"type":"null"}`,
		`{"type":"string","nullable":true}`:         `{"type":"string","nullable":true}`,

		`{"properties":{"pattern":{}},"additionalProperties":false}`: `{"properties":{"pattern":{}},` +
			`"additionalProperties":false}`,

		`{"patternProperties":{"^x":{}},"additionalProperties":false}`:              `{}`,
		`{"allOf":[{"patternProperties":{"^x":{}}}],"unevaluatedProperties":false}`: "",
		`{"oneOf":[{"pattern":"a"},{"pattern":"b"}]}`:                               "",
		`{"not":{"pattern":"a"}}`:                                                   "",
	} {
		const around = `{"type":"object","properties":{"a":`
		if want != "" {
			want = around + want + "}}"
		}
		set := build(`{"name":"t","inputSchema":{},"outputSchema":` + around + property + `}}}`)
		if got := set.Tools[0].members.Get("outputSchema"); string(got) != want {
			t.Errorf("%s: got %s, want %s", property, got, want)
		}
	}
}

func TestEveryToolGetsANameOfItsOwn(t *testing.T) {
	long := strings.Repeat("x", maxName)
	var servers []wire.Server
	for _, name := range []string{"a", "a b", "a/b", "agentdock", "日本"} {
		server := wire.Server{Name: name}
		for _, tool := range []string{"t", "a_t", "b_t", "context", long} {
			server.Tools = append(server.Tools, mcp.Raw(`{"name":"`+tool+`","inputSchema":{}}`))
		}
		servers = append(servers, server)
	}
	set := (&Catalog{MaxTools: 100, Reserved: []string{"agentdock_context"}}).Build(servers, nil)
	for i, tool := range set.Tools {
		if set.Find(tool.Name) != &set.Tools[i] || len(tool.Name) > 40 || invalidInName.MatchString(tool.Name) ||
			tool.Name == "agentdock_context" {
			t.Errorf("%s of %s is named %s", tool.Original, tool.Server, tool.Name)
		}
	}
	if len(set.Tools) != 25 {
		t.Errorf("%d tools are left", len(set.Tools))
	}
}

func TestSchemasThatClientsRefuseAreRepaired(t *testing.T) {
	for broken, want := range map[string]string{
		`{"type":"array"}`:                             `{"type":"array","items":{}}`,
		`{"type":["array","null"],"items":true}`:       `{"type":["array","null"],"items":{}}`,
		`{"type":"array","items":[{"type":"string"}]}`: `{"type":"array","items":{}}`,

		`{"anyOf":[{"type":"array","items":{"type":"array"}}]}`: `{"anyOf":[{"type":"array",` +
			`"items":{"type":"array","items":{}}}]}`,

		`{"type":"int","required":true,"description":null,"oneOf":[]}`: `{}`,
		`{"type":"number","minimum":0,"exclusiveMinimum":true}`:        `{"type":"number","minimum":0}`,
		`{"type":"object","default":{"type":"array"}}`:                 `{"type":"object","default":{"type":"array"}}`,
	} {
		schema := `{"properties":{"a":` + broken + `}}`
		own := build(`{"name":"t","inputSchema":` + schema + `}`).Tools[0].Unmerged().Get("inputSchema")
		for _, repaired := range []mcp.Raw{listed(t, schema), own} {
			if got := mcp.AsObject(repaired).Object("properties").Get("a"); string(got) != want {
				t.Errorf("%s became %s", broken, got)
			}
		}
	}
	merged := listed(t, `{"properties":{"a":{"type":"array","items":{}}}}`, `{"properties":{"a":{"type":"string"}}}`)
	got := mcp.AsObject(merged).Object("properties").Get("a")
	if string(got) != `{"type":["array","string"],"items":{}}` {
		t.Errorf("merged: %s", got)
	}
}
