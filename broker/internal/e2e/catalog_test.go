package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
)

func TestAToolsOwnNodeIDIsMappedBack(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	graph := echo
	graph.InputSchema = json.RawMessage(
		`{"type":"object","properties":{"node_id":{"type":"integer"}},"required":["node_id"],"additionalProperties":false}`)
	w.newNode("n", serving(graph))
	contains(t, w.list(), `"tool_node_id":{"type":"integer"}`, `"required":["node_id","tool_node_id"]`)
	equal(t, "arguments", w.call("echo", `{"tool_node_id":42,"node_id":"n"}`).text(t), `{"node_id":42}`)
	equal(t, "a repeated node_id", w.call("echo", `{"node_id":"x","node_id":"n"}`).text(t), `{}`)
}

func TestNodesWhoseSchemasDifferShareOneTool(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	older, newer := echo, renamed(echo, "echo", false)
	older.InputSchema = json.RawMessage(
		`{"type":"object","properties":{"action":{"enum":["get"]},"path":{"type":"string"}},"required":["action","path"]}`)
	newer.InputSchema = json.RawMessage(
		`{"type":"object","properties":{"action":{"enum":["get","put"]},"shell":{"type":"string"}},"required":["action"]}`)
	older.OutputSchema, newer.OutputSchema = json.RawMessage(`{"type":"object"}`), json.RawMessage(
		`{"type":"object","required":["x"]}`)
	w.newNode("a", serving(older))
	w.newNode("b", serving(newer))

	equal(t, "tools", w.names(), "agentdock_context echo")
	merged := string(w.definitions()["echo"])
	contains(t, merged, `"action":{"enum":["get","put"]},"path":{"type":"string"},"shell":{"type":"string"}}`,
		`"required":["node_id","action"]`, `"readOnlyHint":false`)
	lacks(t, merged, "outputSchema", "anyOf", "oneOf")
	for _, node := range []string{"a", "b"} {
		equal(t, node, w.call("echo", `{"node_id":"`+node+`","action":"get"}`).text(t), `{"action":"get"}`)
	}
	w.change("b", fleet.Change{Enabled: new(false)})
	contains(t, w.list(), `"outputSchema":{"type":"object"}`, `"required":["node_id","action","path"]`)
}

func TestOfflineNodesKeepTheirToolsListed(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("awake", serving(echo))
	w.newNode("asleep", serving(echo, mirror)).stop()
	w.awaitOnline("asleep", false)
	w.call("echo", `{"node_id":"asleep"}`).fails(t, "NODE_OFFLINE", "did not reach it", `"asleep" (offline), "awake"`)
	w.call("echo", `{"node_id":"nobody"}`).fails(t, "UNKNOWN_NODE", `"awake"`)
	w.call("echo", `{}`).fails(t, "INVALID_ARGUMENT", "needs a node_id", `"awake"`)
	w.call("mirror", `{"node_id":"awake"}`).fails(t, "does not have mirror", `"asleep"`)
	contains(t, w.call("agentdock_context", "{}").text(t), `"capabilities":["echo","mirror"],"error":"node is offline"`)

	w.stop()
	w.start()
	equal(t, "after a restart", w.names(), "agentdock_context echo mirror")
	w.manage(http.MethodDelete, "/v1/nodes/asleep", nil, nil)
	equal(t, "after removal", w.names(), "agentdock_context echo")
}

func TestBadToolsAreSetAsideWithTheirReason(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n", attaching(legacy("dock",
		`7`, definition("bad name"), `{"name":"no_schema"}`, definition("good"),
		definition("agentdock_context"), definition("AgentDock_Context"))))
	w.awaitNames("agentdock_context good")
	w.sdkSession("2025-11-25", nil)
	reasons := encode(w.info("n").Rejected)
	contains(t, reasons, "not an object", `"tool":"bad name","reason":"its name must be`,
		`"tool":"no_schema","reason":"its inputSchema is missing`,
		`"tool":"AgentDock_Context","reason":"its name belongs to a central tool"`)
	fleetContext := w.call("agentdock_context", `{"node_id":"n"}`).text(t)
	contains(t, fleetContext, `"capabilities":["good"]`, `no_schema\" is set aside`)
	equal(t, "a hidden copy", w.call("AgentDock_Context", `{"node_id":"n"}`).Error.Code, -32602)
}

func TestContextStaysReadableOnALargeFleet(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	for i := range 60 {
		w.pair(fmt.Sprintf("idle-%02d", i), w.url)
	}
	w.newNode("zebra", serving(g.tool()))
	w.change("zebra", fleet.Change{AddTags: []string{"Lab"}})
	busy := w.callAsync("wait", `{"node_id":"zebra"}`) // a slow node delays no answer below
	receive(t, g.started)

	summary := func(arguments string) string {
		answer := decode[struct {
			Nodes      []struct{ Name string }
			Total      int `json:"total_nodes"`
			NextOffset int `json:"next_offset"`
			Note       string
		}](w.call("agentdock_context", arguments).text(t))
		return fmt.Sprint(len(answer.Nodes), " of ", answer.Total, " from ", answer.Nodes[0].Name, " next ",
			answer.NextOffset, " ", answer.Note != "")
	}
	equal(t, "first page", summary(`{}`), "50 of 61 from idle-00 next 50 true")
	equal(t, "second page", summary(`{"offset":50}`), "11 of 61 from idle-50 next 0 false")
	equal(t, "by name", summary(`{"filter":"IDLE-4"}`), "10 of 10 from idle-40 next 0 false")
	for _, filter := range []string{`{"filter":"tag:lab"}`, `{"filter":"tool:wait"}`, `{"online":true}`} {
		equal(t, filter, summary(filter), "1 of 1 from zebra next 0 false")
	}
	w.call("agentdock_context", `{"offset":-1}`).fails(t, "INVALID_ARGUMENT", "offset")
	g.release()
	receive(t, busy).text(t)
}

func TestSchemasThatWouldSpoilAListAreRepairedOnBothEndpoints(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n",
		attaching(legacy("s",
			`{"name":"t","inputSchema":{"properties":{"r":{"required":["a","a",1]},"p":{"minLength":-1},"u":{"$ref":"https://example.invalid/x"}}},`+
				`"outputSchema":{"type":"object","properties":{"a":{"type":"string","pattern":"(?P<n>a)"},"b":{"nullable":true}}}}`)))
	w.awaitNames("agentdock_context t")
	for _, list := range []string{w.list(), w.at("n", "s").list()} {
		contains(t, list, `"r":{"required":["a"]},"p":{},"u":{}`, `"a":{"type":"string"},"b":{}`)
	}
}
