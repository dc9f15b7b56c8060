package catalog

import (
	"encoding/json"
	"testing"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// FuzzManifests checks that whatever is announced, the fleet's list is valid JSON.
func FuzzManifests(f *testing.F) {
	manifest := func(schema string) []byte {
		return []byte(`{"servers":[{"name":"s","views":[{"uri":"ui://a"}],"tools":[{"name":"a.b","inputSchema":` +
			schema +
			`,"outputSchema":` + schema + `,"annotations":{"readOnlyHint":true},"icons":[{"src":"x"}]}]}]}`)
	}
	const (
		withHeader = `{"type":"object","properties":{"node_id":{"type":["string","null"],"x-mcp-header":"A"}},` +
			`"required":["node_id"]}`
		withChoice = `{"properties":{"node_id":{"enum":[1]},"a b":true},` +
			`"anyOf":[{"required":["a b"]},{"$ref":"#/$defs/x"}],"$defs":{"x":{}}}`
	)
	f.Add(manifest(withHeader), manifest(withChoice))
	f.Add(manifest(`{"allOf":[{"properties":{"p":{"items":[{"$ref":"#"}],"required":true}}}],"oneOf":[]}`),
		[]byte(`{"servers":[{"tools":[1,null]}]}`))
	f.Fuzz(func(t *testing.T, one, other []byte) {
		catalog := &Catalog{Reserved: []string{"central"}, MaxTools: 10}
		variants := map[string][]*Tool{}
		var listed []mcp.Object
		var set *Set
		for _, payload := range [][]byte{one, other} {
			announced, err := wire.Decode[wire.Manifest](wire.Frame{Kind: wire.KindManifest, Payload: payload})
			if err != nil {
				continue
			}
			mcp.Encode(announced) // as it is stored
			set = catalog.Build(announced.Servers, set)
			if _, err := catalog.Restore("", announced.Servers, set.Bindings()); err != nil {
				t.Fatal(err)
			}
			for tool := range set.All {
				variants[tool.Name] = append(variants[tool.Name], tool)
				listed = append(listed, tool.Unmerged())
				tool.UnknownArgument(tool.Unmerged(), func() []*Definition { return nil })
				// A definition is remembered in this form, and must not then look changed.
				again, err := catalog.definition(tool.Unmerged().JSON())
				if err == nil && !again.sameAs(tool.Definition) {
					t.Fatalf("%s became %s", tool.canonical(), again.canonical())
				}
			}
		}
		delete(variants, "")
		for _, tools := range variants {
			listed = append(listed, Merge(tools, len(tools), ""))
		}
		for _, tool := range listed {
			if !json.Valid(tool.JSON()) || tool.Text("name") == "" {
				t.Fatalf("listed %s", tool.JSON())
			}
		}
	})
}
