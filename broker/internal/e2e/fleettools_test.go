package e2e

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
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

type fleetAnswer struct {
	Handle  string
	Results []struct {
		NodeID       string `json:"node_id"`
		Name, Status string
		Result       struct{ Content []struct{ Text string } }
		Error        struct{ Code string }
	}
}

// String gives each row as its node, its status, and its text or code.
func (a fleetAnswer) String() string {
	var rows []string
	for _, r := range a.Results {
		row := strings.TrimSpace(fmt.Sprint(map[bool]string{true: r.NodeID, false: r.Name}[r.Name == ""], " ", r.Status,
			" ", r.Error.Code))
		for _, block := range r.Result.Content {
			row += " " + block.Text
		}
		rows = append(rows, row)
	}
	return strings.Join(rows, "; ")
}

func (c client) fleet(tool, arguments string) fleetAnswer {
	c.t.Helper()
	return decode[fleetAnswer](c.call(tool, arguments).text(c.t))
}

func TestOneCallRunsOnManyNodesAndADeadOneSpoilsOnlyItsRow(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	a := w.newNode("a", serving(echo, mirror))
	w.newNode("b", serving(echo))
	w.newNode("dead", serving(echo)).stop()
	w.newNode("other", serving(mirror))
	w.change("b", fleet.Change{AddTags: []string{"lab"}})
	w.change("other", fleet.Change{AddTags: []string{"lab"}})
	for nodes, want := range map[string]string{
		`["*"]`:                             `a ok {"x":1}; b ok {"x":1}; dead error NODE_OFFLINE`,
		`"TAG:Lab"`:                         `b ok {"x":1}`,
		`["A","` + a.NodeID + `","tag:no"]`: `a ok {"x":1}; tag:no error NOT_FOUND`,
		`["other","absent","b"]`:            `b ok {"x":1}; other error NOT_FOUND; absent error UNKNOWN_NODE`,
	} {
		answer := w.fleet("fleet_call", `{"tool":"echo","arguments":{"x":1,"node_id":"a"},"nodes":`+nodes+`}`)
		equal(t, nodes, answer.String()+answer.Handle, want)
	}
	failing := encode(map[string]string{"result": `{"isError":true,"content":[{"type":"text","text":"no"}]}`})
	equal(t, "a tool's own failure",
		w.fleet("fleet_call", `{"tool":"mirror","nodes":["a"],"arguments":`+failing+`}`).String(), "a error no")
	contains(t, sdkText(t, w.sdkSession(modernEra, nil), &sdk.CallToolParams{
		Name: "fleet_call", Arguments: map[string]any{"tool": "echo", "nodes": []string{"a"}},
	}), a.NodeID)
	for arguments, cause := range map[string]string{
		`{"tool":"echo"}`: "selects no node", `{"tool":"absent","nodes":["*"]}`: "no tool named",
		`{"tool":"fleet_call","nodes":["*"]}`:           "must name a tool",
		`{"tool":"echo","nodes":[1]}`:                   "does not fit",
		`{"tool":"echo","nodes":["a"],"arguments":"x"}`: "JSON object",
		`{"tool":"echo","nodes":["a"],"args":{}}`:       `no "args"`,
	} {
		w.call("fleet_call", arguments).fails(t, cause)
	}
	eventually(t, "an audit record for each node", func() bool {
		return strings.Contains(encode(w.audited("node=dead&tool=echo")), `"via":"fleet_call","outcome":"NODE_OFFLINE"`)
	})
}

func TestFleetToolsKeepToTheCallersScope(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("a", serving(echo, mirror))
	w.newNode("b", serving(renamed(echo, "echo", false)))
	w.newNode("hidden", serving(echo))
	reader := w.newToken(api.TokenRequest{
		Name: "reader", ScopeSpec: authz.ScopeSpec{Nodes: []string{"a", "b"}, ReadOnly: true},
	})
	equal(t, "its list", reader.allNames(), "agentdock_context fleet_call fleet_result fleet_tools echo")
	equal(t, "all", reader.fleet("fleet_call", `{"tool":"echo","nodes":["*"]}`).String(), "a ok {}")
	equal(t, "by name", reader.fleet("fleet_call", `{"tool":"echo","nodes":["b","hidden","absent"]}`).String(),
		"b error NOT_FOUND; hidden error UNKNOWN_NODE; absent error UNKNOWN_NODE")
	w.change("hidden", fleet.Change{AddTags: []string{"far"}})
	equal(t, "by tag", reader.fleet("fleet_call", `{"tool":"echo","nodes":["a","tag:far","tag:no"]}`).String(),
		"a ok {}; tag:far error NOT_FOUND; tag:no error NOT_FOUND")
	reader.call("fleet_call", `{"tool":"mirror","nodes":["a"]}`).fails(t, "no tool named")
	lacks(t, reader.call("fleet_tools", "{}").text(t), "mirror", "hidden", `"name":"b"`)
	reader.call("fleet_tools", `{"node_id":"hidden"}`).fails(t, "UNKNOWN_NODE")
}

func TestWorkThatOutlastsTheWaitHasAHandleForItsCallerAlone(t *testing.T) {
	t.Parallel()
	w, slow, stuck := newWorld(t), newGate(), newGate()
	w.newNode("quick", serving(renamed(echo, "wait", false)))
	w.newNode("slow", serving(slow.tool()))
	w.newNode("stuck", serving(stuck.tool()))
	handle := `{"handle":"` + w.fleet("fleet_call", `{"tool":"wait","nodes":["*"],"wait_seconds":0}`).Handle + `"`
	awaitRows := func(want string) {
		eventually(t, want, func() bool {
			return w.fleet("fleet_result", handle+`,"wait_seconds":0.01}`).String() == want
		})
	}
	awaitRows("quick ok {}; slow running; stuck running")
	other := w.newToken(api.TokenRequest{Name: "other"})
	other.call("fleet_result", handle+`,"cancel":true}`).fails(t, "no such handle")
	slow.release()
	awaitRows("quick ok {}; slow ok {}; stuck running")
	receive(t, stuck.started)
	equal(t, "cancelled", w.fleet("fleet_result", handle+`,"cancel":true}`).String(),
		"quick ok {}; slow ok {}; stuck error CANCELLED")
	receive(t, stuck.cancelled)

	// A job ends with its credential, and with a client that leaves before it has the handle.
	other.fleet("fleet_call", `{"tool":"wait","nodes":["stuck"],"wait_seconds":0}`)
	receive(t, stuck.started)
	w.manage("DELETE", "/v1/tokens/other", nil, nil)
	receive(t, stuck.cancelled)
	ctx, leave := context.WithCancel(t.Context())
	left := async(func() response { return w.callModern(ctx, "fleet_call", `{"tool":"wait","nodes":["stuck"]}`) })
	receive(t, stuck.started)
	leave()
	receive(t, left)
	receive(t, stuck.cancelled)

	for range 32 {
		w.fleet("fleet_call", `{"tool":"wait","nodes":["stuck"],"wait_seconds":0}`)
	}
	w.call("fleet_call",
		`{"tool":"wait","nodes":["stuck"],"wait_seconds":0}`).fails(t, "RATE_LIMITED", "Nothing was run")
}

func TestResultsThatDoNotFitSpoilOnlyTheirRows(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Limits.ResultBytes = 64 << 10 })
	for _, name := range []string{"a", "b"} {
		w.newNode(name, serving(echo))
	}
	rows := w.fleet("fleet_call", `{"tool":"echo","nodes":["*"],"arguments":{"x":"`+strings.Repeat(`\"`, 3000)+`"}}`).
		String()
	equal(t, "rows", fmt.Sprint(strings.Count(rows, " ok "), strings.Count(rows, "RESULT_TOO_LARGE")), "1 1")
}

func TestALongListIsCutByAStableRuleAndTheRestIsFound(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Limits.ListedTools = 9 })
	var many []string
	for i := range 30 {
		many = append(many, definition(fmt.Sprintf("big%02d", i)))
	}
	const exact = `{"type":"object","properties":{"node_id":{"type":"integer"}},"anyOf":[{"required":["node_id"]}]}`
	config := attaching(legacy("big", many...), legacy("small", definition("y"), definition("z"),
		`{"name":"zz_fetch","description":"Gets web pages.","inputSchema":`+exact+`}`))
	config.Tools = []agentlink.Tool{renamed(echo, "zzz_own", true)}
	w.newNode("n", config)
	w.awaitNames("agentdock_context big00 big01 y z zzz_own")
	contains(t, string(w.definitions()["fleet_tools"]), "29 more tools")

	type found struct {
		Tools []struct {
			Name        string
			InputSchema json.RawMessage
		}
		Total      int
		NextOffset int `json:"next_offset"`
	}
	search := func(arguments string) found { return decode[found](w.call("fleet_tools", arguments).text(t)) }
	for _, arguments := range []string{`{"query":"fetch a web page"}`, `{"tool":"zz_fetch","node_id":"n"}`} {
		got := search(arguments)
		equal(t, arguments, fmt.Sprint(got.Total, got.Tools[0].Name, string(got.Tools[0].InputSchema)),
			"1zz_fetch"+exact)
	}
	first := search("{}")
	equal(t, "pages", fmt.Sprint(first.Total,
		len(first.Tools)+len(search(fmt.Sprintf(`{"offset":%d}`, first.NextOffset)).Tools)), "34 34")
	contains(t, w.fleet("fleet_call", `{"tool":"zz_fetch","nodes":["n"],"arguments":{"node_id":7}}`).String(),
		`"arguments":{"node_id":7}`)
	contains(t, w.fleet("fleet_call", `{"tool":"zz_fetch","nodes":["n"],"arguments":{"node_id":"n","tool_node_id":7}}`).
		String(), `"arguments":{"node_id":7}`)
	contains(t, w.call("big29", `{"node_id":"n"}`).text(t), "big29")
}

func TestFleetToolsReachCentralToolsToo(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	contains(t, h.call("fleet_tools", `{"query":"recall_read"}`).text(t),
		`"tools":[{"name":"recall_read"`, `"central":true`)
	contains(t, h.fleet("fleet_call", `{"tool":"recall_maintain"}`).String(), `ok {"count":0`)
	reader := h.as(h.newToken("reader --read-only"))
	equal(t, "a write by a reader", reader.fleet("fleet_call",
		`{"tool":"recall_maintain","arguments":{"action":"reindex"}}`).String(), "error FORBIDDEN")
	reader.call("fleet_call", `{"tool":"private_note_manage"}`).fails(t, "no tool named")
}

func TestANodeThatHasTheToolUnderOtherNamesGetsARow(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("one", serving(echo))
	w.newNode("two", attaching(legacy("b", definition("echo")), legacy("e", definition("echo"))))
	w.awaitNames("agentdock_context b_echo e_echo echo")
	const everywhere = `{"tool":"echo","nodes":["*"]}`
	equal(t, "rows", w.fleet("fleet_call", everywhere).String(), "one ok {}; two error NOT_FOUND")
	contains(t, w.call("fleet_call", everywhere).text(t), `The node \"two\" has echo as b_echo, e_echo`)
	narrowed := w.newToken(api.TokenRequest{Name: "narrowed", ScopeSpec: authz.ScopeSpec{Tools: []string{"echo"}}})
	equal(t, "outside the scope", narrowed.fleet("fleet_call", everywhere).String(), "one ok {}")
}
