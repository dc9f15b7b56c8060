package protocol

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAToolsOwnNodeIDIsMappedBack(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	graph := mock.Echo
	graph.InputSchema = json.RawMessage(`{"type":"object","properties":{"node_id":{"type":"integer"}},` +
		`"required":["node_id"],"additionalProperties":false}`)
	b.NewNode("n", testbed.WithTools(graph))
	check.Contains(t, b.ListTools(), `"tool_node_id":{"type":"integer"}`, `"required":["tool_node_id"]`)
	check.Equal(t, "arguments", b.Call("echo", `{"tool_node_id":42,"node_id":"n"}`).Text(t), `{"node_id":42}`)
	check.Equal(t, "a repeated node_id", b.Call("echo", `{"node_id":"x","node_id":"n"}`).Text(t), `{}`)
}

func TestNodesWhoseSchemasDifferShareOneTool(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	older := mock.Echo
	newer := mock.Renamed(mock.Echo, "echo", false)
	older.InputSchema = json.RawMessage(`{"type":"object",` +
		`"properties":{"action":{"enum":["get"]},"path":{"type":"string"}},"required":["action","path"]}`)
	newer.InputSchema = json.RawMessage(`{"type":"object",` +
		`"properties":{"action":{"enum":["get","put"]},"shell":{"type":"string"}},"required":["action"]}`)
	older.OutputSchema = json.RawMessage(`{"type":"object"}`)
	newer.OutputSchema = json.RawMessage(`{"type":"object","required":["x"]}`)
	b.NewNode("a", testbed.WithTools(older))
	b.NewNode("b", testbed.WithTools(newer))

	check.Equal(t, "tools", b.ToolNames(), "agentdock_context echo")
	merged := string(b.ToolDefinitions()["echo"])
	check.Contains(t, merged, `"action":{"enum":["get","put"]},"path":{"type":"string"},"shell":{"type":"string"}}`,
		`"required":["node_id","action"]`, `"readOnlyHint":false`)
	check.Lacks(t, merged, "outputSchema", "anyOf", "oneOf")
	for _, node := range []string{"a", "b"} {
		check.Equal(t, node, b.Call("echo", `{"node_id":"`+node+`","action":"get"}`).Text(t), `{"action":"get"}`)
	}
	b.ChangeNode("b", fleet.Change{Enabled: new(false)})
	check.Contains(t, b.ListTools(), `"outputSchema":{"type":"object"}`, `"required":["action","path"]`)
}

func TestOfflineNodesKeepTheirToolsListed(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("awake", testbed.WithTools(mock.Echo))
	b.NewNode("asleep", testbed.WithTools(mock.Echo, mock.Mirror)).Stop()
	b.AwaitOnline("asleep", false)
	b.Call("echo", `{"node_id":"asleep"}`).Fails(t, "NODE_OFFLINE", "did not reach it", `"asleep" (offline), "awake"`)
	b.Call("echo", `{"node_id":"nobody"}`).Fails(t, "UNKNOWN_NODE", `"awake"`)
	b.Call("echo", `{}`).Fails(t, "INVALID_ARGUMENT", "needs a node_id", `"awake"`)
	b.Call("mirror", `{"node_id":"awake"}`).Fails(t, "does not have mirror", `"asleep"`)
	check.Contains(t, b.Call("agentdock_context", "{}").Text(t),
		`"capabilities":["echo","mirror"],"error":"node is offline"`)

	b.Restart()
	check.Equal(t, "after a restart", b.ToolNames(), "agentdock_context echo mirror")
	b.Manage(http.MethodDelete, "/v1/nodes/asleep", nil, nil)
	check.Equal(t, "after removal", b.ToolNames(), "agentdock_context echo")
}

func TestBadToolsAreSetAsideWithTheirReason(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n",
		testbed.WithServers(mock.LegacyServer("dock", `7`, mock.Definition(""), `{"name":"no_schema"}`,
			mock.Definition("good"), mock.Definition("agentdock_context"), mock.Definition("AgentDock_Context"))))
	b.AwaitTools("agentdock_context good")
	b.SDKSession("2025-11-25", nil)
	reasons := must.Encode(b.NodeInfo("n").Rejected)
	check.Contains(t, reasons, "not an object", `"tool":"","reason":"it has no name`,
		`"tool":"no_schema","reason":"its inputSchema is missing`,
		`"tool":"AgentDock_Context","reason":"its name belongs to a central tool"`)
	fleetContext := b.Call("agentdock_context", `{"node_id":"n"}`).Text(t)
	check.Contains(t, fleetContext, `"capabilities":["good"]`, `no_schema\" is set aside`)
	check.Equal(t, "a hidden copy", b.Call("AgentDock_Context", `{"node_id":"n"}`).Error.Code, -32602)
}

func TestContextStaysReadableOnALargeFleet(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	for i := range 60 {
		b.Pair(fmt.Sprintf("idle-%02d", i), b.URL)
	}
	b.NewNode("zebra", testbed.WithTools(g.Tool()))
	b.ChangeNode("zebra", fleet.Change{AddTags: []string{"Lab"}})
	busy := b.CallAsync("wait", `{"node_id":"zebra"}`) // a slow node delays no answer below
	check.Receive(t, g.Started)

	summary := func(arguments string) string {
		answer := must.Decode[struct {
			Nodes      []struct{ Name string }
			Total      int `json:"total_nodes"`
			NextOffset int `json:"next_offset"`
			Note       string
		}](b.Call("agentdock_context", arguments).Text(t))
		return fmt.Sprint(len(answer.Nodes), " of ", answer.Total, " from ", answer.Nodes[0].Name, " next ",
			answer.NextOffset, " ", answer.Note != "")
	}
	check.Equal(t, "first page", summary(`{}`), "50 of 61 from idle-00 next 50 true")
	check.Equal(t, "second page", summary(`{"offset":50}`), "11 of 61 from idle-50 next 0 false")
	check.Equal(t, "by name", summary(`{"filter":"IDLE-4"}`), "10 of 10 from idle-40 next 0 false")
	for _, filter := range []string{`{"filter":"tag:lab"}`, `{"filter":"tool:wait"}`, `{"online":true}`} {
		check.Equal(t, filter, summary(filter), "1 of 1 from zebra next 0 false")
	}
	b.Call("agentdock_context", `{"offset":-1}`).Fails(t, "INVALID_ARGUMENT", "offset")
	g.Release()
	check.Receive(t, busy).Text(t)
}

func TestSchemasThatWouldSpoilAListAreRepairedOnBothEndpoints(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithServers(mock.LegacyServer("s", `{"name":"t","inputSchema":{"properties":{"r":`+
		`{"required":["a","a",1]},"p":{"minLength":-1},"u":{"$ref":"https://example.invalid/x"}}},`+
		`"outputSchema":{"type":"object",`+
		`"properties":{"a":{"type":"string","pattern":"(?P<n>a)"},"b":{"nullable":true}}}}`)))
	b.AwaitTools("agentdock_context t")
	for _, list := range []string{b.ListTools(), b.AtServer("n", "s").ListTools()} {
		check.Contains(t, list, `"r":{"required":["a"]},"p":{},"u":{}`, `"a":{"type":"string"},"b":{}`)
	}
}
