package fleettools_test

import (
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/inmemory"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestAMergedToolIsFoundUnderEachOfItsServersNames(t *testing.T) {
	b := inmemory.New(t)
	ids := map[string]string{}
	for name, entry := range map[string]string{"a": "invoices", "b": "recipes"} {
		node, _ := b.AddNode(name)
		ids[name] = node.ID
		must.Do(node.Announce(wire.Manifest{Servers: []wire.Server{{
			Name: entry, Info: mcp.Raw(`{"name":"files"}`), Tools: []mcp.Raw{mcp.Raw(`{"name":"t","inputSchema":{}}`)},
		}}}))
	}
	search := func(scope authz.ScopeSpec, arguments string) string {
		request := call.Request{Tool: toolset.SearchTool, Arguments: mcp.Raw(arguments)}
		return string(must.Get(b.Call(t.Context(), b.Token(scope), request)).Get("structuredContent"))
	}
	check.Contains(t, search(authz.ScopeSpec{}, `{"query":"recipes"}`), `"total":1`)
	check.Contains(t, search(authz.ScopeSpec{}, `{"node_id":"b"}`), `"server":"recipes"`)
	check.Contains(t, search(authz.ScopeSpec{Nodes: []string{ids["a"]}}, `{"query":"recipes"}`), `"total":0`)
}
