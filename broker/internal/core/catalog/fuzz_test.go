package catalog

import (
	"encoding/json"
	"testing"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// FuzzManifests checks that whatever two nodes announce, the fleet's list is valid JSON.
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
		builder := &Builder{Reserved: []string{"central"}, MaxTools: 10}
		var lister Lister
		var listed []mcp.Object
		for _, payload := range [][]byte{one, other} {
			announced, err := wire.Decode[wire.Manifest](wire.Frame{Kind: wire.KindManifest, Payload: payload})
			if err != nil {
				continue
			}
			mcp.Encode(announced) // as it is stored
			for _, tool := range builder.Build(announced.Servers).Tools {
				lister.Add(tool)
				listed = append(listed, tool.Unmerged())
			}
		}
		merged, _ := lister.Tools(100)
		for _, tool := range append(listed, merged...) {
			if !json.Valid(tool.JSON()) || tool.Text("name") == "" {
				t.Fatalf("listed %s", tool.JSON())
			}
		}
	})
}
