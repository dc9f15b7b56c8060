package protocol

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestOneCallRunsOnManyNodesAndADeadOneSpoilsOnlyItsRow(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	a := b.NewNode("a", testbed.WithTools(mock.Echo, mock.Mirror))
	b.NewNode("b", testbed.WithTools(mock.Echo))
	b.NewNode("dead", testbed.WithTools(mock.Echo)).Stop()
	b.NewNode("other", testbed.WithTools(mock.Mirror))
	b.ChangeNode("b", fleet.Change{AddTags: []string{"lab"}})
	b.ChangeNode("other", fleet.Change{AddTags: []string{"lab"}})
	for nodes, want := range map[string]string{
		`["*"]`:                             `a ok {"x":1}; b ok {"x":1}; dead error NODE_OFFLINE`,
		`"TAG:Lab"`:                         `b ok {"x":1}`,
		`["A","` + a.NodeID + `","tag:no"]`: `a ok {"x":1}; tag:no error NOT_FOUND`,
		`["other","absent","b"]`:            `b ok {"x":1}; other error NOT_FOUND; absent error UNKNOWN_NODE`,
	} {
		answer := b.Fleet("fleet_call", `{"tool":"echo","arguments":{"x":1,"node_id":"a"},"nodes":`+nodes+`}`)
		check.Equal(t, nodes, answer.String()+answer.Handle, want)
	}
	failing := must.Encode(map[string]string{"result": `{"isError":true,"content":[{"type":"text","text":"no"}]}`})
	check.Equal(t, "a tool's own failure",
		b.Fleet("fleet_call", `{"tool":"mirror","nodes":["a"],"arguments":`+failing+`}`).String(), "a error no")
	check.Contains(t, testbed.SDKText(t, b.SDKSession(mock.ModernRevision, nil), &sdk.CallToolParams{
		Name: "fleet_call", Arguments: map[string]any{"tool": "echo", "nodes": []string{"a"}},
	}), a.NodeID)
	for arguments, cause := range map[string]string{
		`{"tool":"echo"}`: "selects no node", `{"tool":"absent","nodes":["*"]}`: "no tool named",
		`{"tool":"fleet_call","nodes":["*"]}`:           "must name a tool",
		`{"tool":"echo","nodes":[1]}`:                   "does not fit",
		`{"tool":"echo","nodes":["a"],"arguments":"x"}`: "JSON object",
		`{"tool":"echo","nodes":["a"],"args":{}}`:       `no "args"`,
	} {
		b.Call("fleet_call", arguments).Fails(t, cause)
	}
	check.Eventually(t, "an audit record for each node", func() bool {
		return strings.Contains(must.Encode(b.AuditRecords("node=dead&tool=echo")),
			`"via":"fleet_call","outcome":"NODE_OFFLINE"`)
	})
}

func TestFleetToolsKeepToTheCallersScope(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("a", testbed.WithTools(mock.Echo, mock.Mirror))
	b.NewNode("b", testbed.WithTools(mock.Renamed(mock.Echo, "echo", false)))
	b.NewNode("hidden", testbed.WithTools(mock.Echo))
	reader := b.ScopedToken("reader", authz.ScopeSpec{Nodes: []string{"a", "b"}, ReadOnly: true})
	check.Equal(t, "its list", reader.AllToolNames(), "agentdock_context fleet_call fleet_result fleet_tools echo")
	check.Equal(t, "all", reader.Fleet("fleet_call", `{"tool":"echo","nodes":["*"]}`).String(), "a ok {}")
	check.Equal(t, "by name", reader.Fleet("fleet_call", `{"tool":"echo","nodes":["b","hidden","absent"]}`).String(),
		"b error NOT_FOUND; hidden error UNKNOWN_NODE; absent error UNKNOWN_NODE")
	b.ChangeNode("hidden", fleet.Change{AddTags: []string{"far"}})
	check.Equal(t, "by tag", reader.Fleet("fleet_call", `{"tool":"echo","nodes":["a","tag:far","tag:no"]}`).String(),
		"a ok {}; tag:far error NOT_FOUND; tag:no error NOT_FOUND")
	reader.Call("fleet_call", `{"tool":"mirror","nodes":["a"]}`).Fails(t, "no tool named")
	check.Lacks(t, reader.Call("fleet_tools", "{}").Text(t), "mirror", "hidden", `"name":"b"`)
	reader.Call("fleet_tools", `{"node_id":"hidden"}`).Fails(t, "UNKNOWN_NODE")
}

func TestWorkThatOutlastsTheWaitHasAHandleForItsCallerAlone(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	slow := mock.NewGate()
	stuck := mock.NewGate()
	b.NewNode("quick", testbed.WithTools(mock.Renamed(mock.Echo, "wait", false)))
	b.NewNode("slow", testbed.WithTools(slow.Tool()))
	b.NewNode("stuck", testbed.WithTools(stuck.Tool()))
	handle := `{"handle":"` + b.Fleet("fleet_call", `{"tool":"wait","nodes":["*"],"wait_seconds":0}`).Handle + `"`
	awaitRows := func(want string) {
		check.Eventually(t, want, func() bool {
			return b.Fleet("fleet_result", handle+`,"wait_seconds":0.01}`).String() == want
		})
	}
	awaitRows("quick ok {}; slow running; stuck running")
	other := b.NamedToken("other")
	other.Call("fleet_result", handle+`,"cancel":true}`).Fails(t, "no such handle")
	slow.Release()
	awaitRows("quick ok {}; slow ok {}; stuck running")
	check.Receive(t, stuck.Started)
	check.Equal(t, "cancelled", b.Fleet("fleet_result", handle+`,"cancel":true}`).String(),
		"quick ok {}; slow ok {}; stuck error CANCELLED")
	check.Receive(t, stuck.Cancelled)

	// A job ends with its credential, and with a client that leaves before it has the handle.
	other.Fleet("fleet_call", `{"tool":"wait","nodes":["stuck"],"wait_seconds":0}`)
	check.Receive(t, stuck.Started)
	b.Manage("DELETE", "/v1/tokens/other", nil, nil)
	check.Receive(t, stuck.Cancelled)
	ctx, leave := context.WithCancel(t.Context())
	left := testbed.Async(func() testbed.Response {
		return b.CallModern(ctx, "fleet_call", `{"tool":"wait","nodes":["stuck"]}`)
	})
	check.Receive(t, stuck.Started)
	leave()
	check.Receive(t, left)
	check.Receive(t, stuck.Cancelled)

	for range 32 * testbed.BrokerCount() { // the limit guards each one's memory
		b.Fleet("fleet_call", `{"tool":"wait","nodes":["stuck"],"wait_seconds":0}`)
	}
	b.Call("fleet_call", `{"tool":"wait","nodes":["stuck"],"wait_seconds":0}`).Fails(t, "RATE_LIMITED",
		"Nothing was run")
}

func TestResultsThatDoNotFitSpoilOnlyTheirRows(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.ResultBytes = 64 << 10 })
	for _, name := range []string{"a", "b"} {
		b.NewNode(name, testbed.WithTools(mock.Echo))
	}
	rows := b.Fleet("fleet_call", `{"tool":"echo","nodes":["*"],"arguments":{"x":"`+strings.Repeat(`\"`, 3000)+`"}}`).
		String()
	check.Equal(t, "rows", fmt.Sprint(strings.Count(rows, " ok "), strings.Count(rows, "RESULT_TOO_LARGE")), "1 1")
}

func TestALongListIsCutByAStableRuleAndTheRestIsFound(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.ListedTools = 9 })
	var many []string
	for i := range 30 {
		many = append(many, mock.Definition(fmt.Sprintf("big%02d", i)))
	}
	const exact = `{"type":"object","properties":{"node_id":{"type":"integer"}},"anyOf":[{"required":["node_id"]}]}`
	config := testbed.WithServers(mock.LegacyServer("big", many...), mock.LegacyServer("small", mock.Definition("y"),
		mock.Definition("z"), `{"name":"zz_fetch","description":"Gets web pages.","inputSchema":`+exact+`}`))
	config.Tools = []agentlink.Tool{mock.Renamed(mock.Echo, "zzz_own", true)}
	b.NewNode("n", config)
	b.AwaitTools("agentdock_context big00 big01 y z zzz_own")
	check.Contains(t, string(b.ToolDefinitions()["fleet_tools"]), "29 more tools")

	type found struct {
		Tools []struct {
			Name        string
			InputSchema json.RawMessage
		}
		Total      int
		NextOffset int `json:"next_offset"`
	}
	search := func(arguments string) found { return must.Decode[found](b.Call("fleet_tools", arguments).Text(t)) }
	for _, arguments := range []string{`{"query":"fetch a web page"}`, `{"tool":"zz_fetch","node_id":"n"}`} {
		got := search(arguments)
		check.Equal(t, arguments, fmt.Sprint(got.Total, got.Tools[0].Name, string(got.Tools[0].InputSchema)),
			"1zz_fetch"+exact)
	}
	first := search("{}")
	check.Equal(t, "pages",
		fmt.Sprint(first.Total, len(first.Tools)+len(search(fmt.Sprintf(`{"offset":%d}`, first.NextOffset)).Tools)),
		"34 34")
	check.Contains(t, b.Fleet("fleet_call", `{"tool":"zz_fetch","nodes":["n"],"arguments":{"node_id":7}}`).String(),
		`"arguments":{"node_id":7}`)
	check.Contains(t,
		b.Fleet("fleet_call", `{"tool":"zz_fetch","nodes":["n"],"arguments":{"node_id":"n","tool_node_id":7}}`).
			String(), `"arguments":{"node_id":7}`)
	check.Contains(t, b.Call("big29", `{"node_id":"n"}`).Text(t), "big29")
}

func TestFleetToolsReachCentralToolsToo(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	check.Contains(t, d.Call("fleet_tools", `{"query":"recall_read"}`).Text(t),
		`"tools":[{"name":"recall_read"`, `"central":true`)
	check.Contains(t, d.Fleet("fleet_call", `{"tool":"recall_maintain"}`).String(), `ok {"count":0`)
	reader := d.WithToken(d.NewToken("reader --read-only"))
	check.Equal(t, "a write by a reader",
		reader.Fleet("fleet_call", `{"tool":"recall_maintain","arguments":{"action":"reindex"}}`).String(),
		"error FORBIDDEN")
	reader.Call("fleet_call", `{"tool":"private_note_manage"}`).Fails(t, "no tool named")
}

func TestANodeThatHasTheToolUnderOtherNamesGetsARow(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("one", testbed.WithTools(mock.Echo))
	b.NewNode("two", testbed.WithServers(mock.LegacyServer("b", mock.Definition("echo")),
		mock.LegacyServer("e", mock.Definition("echo"))))
	b.AwaitTools("agentdock_context b_echo e_echo echo")
	const everywhere = `{"tool":"echo","nodes":["*"]}`
	check.Equal(t, "rows", b.Fleet("fleet_call", everywhere).String(), "one ok {}; two error NOT_FOUND")
	check.Contains(t, b.Call("fleet_call", everywhere).Text(t), `The node \"two\" has echo as b_echo, e_echo`)
	narrowed := b.ScopedToken("narrowed", authz.ScopeSpec{Tools: []string{"echo"}})
	check.Equal(t, "outside the scope", narrowed.Fleet("fleet_call", everywhere).String(), "one ok {}")
}
