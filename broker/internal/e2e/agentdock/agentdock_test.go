package agentdock

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestOlderAndNewerAgentDocksJoinAMixedFleet(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("link", testbed.WithTools(mock.Echo))
	older := b.NewAgentDock("older")
	newer := b.NewAgentDock("newer")
	bare := b.NewAgentDock("bare")
	older.Hello["bridge_capabilities"] = []string{"bridge.artifact.read.v1"}
	bare.Hello["bridge_capabilities"] = []string{"bridge.capabilities.v1"}
	bare.Hello["ui_resources"] = nil
	older.Connect()
	bare.Connect()
	l := newer.Connect()
	check.Equal(t, "ready", fmt.Sprint(l.Ready.PublicURL, " ", l.Ready.HeartbeatMS), b.URL+" 10000")
	l.Send(map[string]any{"type": "of.tomorrow"})
	l.Send(testbed.AgentDockMessage{Type: "tool.result", RequestID: "unknown", Result: map[string]any{}})

	const listed = "agentdock_context agentdock_echo echo file_publish task_manage"
	check.Equal(t, "one list", b.ToolNames(), listed)
	check.Contains(t, b.Call("fleet_call", `{"tool":"echo","nodes":"*","arguments":{"n":1.50}}`).Text(t), `"ok":4`)
	check.Equal(t, "as it was sent", string(b.Call("echo", `{"node_id":"newer","n":1.50}`).Result.StructuredContent),
		`{"n":1.50}`)
	check.Contains(t, b.AtServer("older", "agentdock").Call("echo", `{"a":1}`).Text(t), `"a": 1`)
	info := b.NodeInfo("newer")
	check.Equal(t, "info", fmt.Sprint(info.Transport, info.Online, info.Version, info.OS), "agentdocktrue0.9.2darwin")

	described := func(c testbed.Client, node string) string {
		return c.Call("agentdock_context", `{"filter":"`+node+`"}`).Text(t)
	}
	for _, node := range []string{"older", "newer"} {
		check.Contains(t, described(b.Client, node), `"context":{"skills":[{"name":"deploy","skill_ref":"r"}],`+
			`"dynamic_mcp":[],"rules":["be brief"],"of_tomorrow":1}`)
	}
	check.Contains(t, described(b.Client, "bare"), "does not offer context.local")
	check.Lacks(t, described(b.ScopedToken("reader", authz.ScopeSpec{ReadOnly: true}), "newer"),
		"deploy", "task_manage")
	check.Contains(t, b.Call("file_publish", `{"node_id":"bare","path":"1"}`).Text(t), "its-own")

	b.Restart()
	check.Equal(t, "listed while offline", b.ToolNames(), listed)
	b.Call("echo", `{"node_id":"newer"}`).Fails(t, "NODE_OFFLINE", "Start AgentDock")
}

func TestAnAgentDockIsRefusedUnlessItIsThePairedOneAndEnabled(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	ad := b.NewAgentDock("n")
	for field, wrong := range map[string]any{"device_id": "device_of_another", "protocol_version": "3", "os": 7} {
		right := ad.Hello[field]
		ad.Hello[field] = wrong
		_, err := ad.Dial()
		check.Equal(t, "a wrong "+field, err != nil && !b.NodeInfo("n").Online, true)
		ad.Hello[field] = right
	}
	l := ad.Connect()
	must.Do(l.WriteMessage(websocket.TextMessage, []byte("{")))
	check.Receive(t, l.Ended)
	refusal := func() string {
		_, err := ad.Dial()
		return fmt.Sprint(err)
	}
	l = ad.Connect()
	b.ChangeNode("n", fleet.Change{Enabled: new(false)})
	check.Receive(t, l.Ended)
	check.Equal(t, "disabled", refusal(), "403 Forbidden")
	b.ChangeNode("n", fleet.Change{Enabled: new(true)})
	l = ad.Connect()
	b.Manage(http.MethodDelete, "/v1/nodes/n", nil, nil)
	check.Receive(t, l.Ended)
	check.Equal(t, "removed", refusal(), "401 Unauthorized")
	ad.Token = b.Pair("link", b.URL).Token
	check.Equal(t, "an agentlink's token", refusal(), "401 Unauthorized")
}

func TestAnAgentDocksCallIsCancelledOrLostButNeverReplayed(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.NodeCalls = 2 })
	g := mock.NewGate()
	ad := b.NewAgentDock("n")
	ad.Tools["wait"] = testbed.Gated(g, ad.Tools["echo"])
	l := ad.Connect()
	for range 3 {
		call := b.CallAsync("wait", `{"node_id":"n"}`)
		check.Receive(t, g.Started)
		old := l
		l = ad.Connect()
		check.Receive(t, call).Fails(t, "OUTCOME_UNKNOWN")
		check.Receive(t, old.Ended)
		check.Receive(t, g.Cancelled)
	}
	b.AwaitEverywhere("a warning", func() bool { return strings.Contains(b.NodeInfo("n").Warning, "one device.json") })

	calls := []<-chan testbed.CallResult{b.CallAsync("wait", `{"node_id":"n"}`), b.CallAsync("wait", `{"node_id":"n"}`)}
	check.Receive(t, g.Started)
	check.Receive(t, g.Started)
	b.Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_BUSY")
	must.Do(l.Close())
	for _, call := range calls {
		check.Receive(t, call).Fails(t, "OUTCOME_UNKNOWN")
		check.Receive(t, g.Cancelled)
	}
	check.Receive(t, l.Ended)

	ad.CancelDelay = 50 * time.Millisecond
	ad.Connect()
	ctx, leave := context.WithCancel(t.Context())
	go b.CallModern(ctx, "wait", `{"node_id":"n"}`)
	check.Receive(t, g.Started)
	leave()
	check.Receive(t, g.Cancelled)
	b.Call("echo", `{"node_id":"n"}`).Text(t)
	check.Equal(t, "runs", ad.Runs.Load(), 3+2+1+1)
}

func TestASilentAgentDockIsGivenUp(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.Timing.Heartbeat = 100 * time.Millisecond
		c.Timing.Silence = 2 * time.Second
	})
	l := b.NewAgentDock("n").Connect()
	check.Eventually(t, "a round trip", func() bool { return b.NodeInfo("n").RoundTripMS > 0 })
	l.Mute.Store(true)
	b.AwaitOnline("n", false)
	check.Receive(t, l.Ended)
	b.Log.Await(t, "gone silent")
}

func TestASizeLimitCostsAnAgentDockOneCallAndNotItsLink(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.ResultBytes = 10 << 20 })
	ad := b.NewAgentDock("n")
	ad.Tools["grow"] = func(_ context.Context, arguments string) any {
		return map[string]any{
			"content": []map[string]string{
				{"type": "text", "text": strings.Repeat("x", must.Decode[struct{ MiB int }](arguments).MiB<<20)},
			},
		}
	}
	ad.Tools["panic"] = func(context.Context, string) any {
		return testbed.AgentDockError{Code: "NODE_OPERATION_FAILED", Message: "崩溃"}
	}
	l := ad.Connect()
	check.Equal(t, "over the node's own 8 MiB", len(b.Call("grow", `{"node_id":"n","mib":9}`).Text(t)), 9<<20)
	b.Call("grow", `{"node_id":"n","mib":11}`).Fails(t, "RESULT_TOO_LARGE")
	b.Call("echo", `{"node_id":"n","pad":"`+strings.Repeat("x", 8<<20)+`"}`).Fails(t, "REQUEST_TOO_LARGE",
		"did not run")
	b.Call("panic", `{"node_id":"n"}`).Fails(t, "NODE_OPERATION_FAILED", "崩溃")
	check.Equal(t, "the link's end", len(l.Ended), 0)
}

func TestAnAgentDocksFileArrivesWholeInRangesAndAcrossLinks(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	ad := b.NewAgentDock("n")
	var holding atomic.Bool
	ad.Operations["artifact.read"] = func(ctx context.Context, arguments string) any {
		if holding.Load() && must.Decode[struct{ Offset int }](arguments).Offset > 0 {
			return testbed.Gated(g, ad.ReadFile)(ctx, arguments)
		}
		return ad.ReadFile(ctx, arguments)
	}
	l := ad.Connect()
	random := rand.New(rand.NewPCG(8, 8))
	for _, size := range []int{0, 1, 16 << 10, 1<<20 + 1} {
		file := b.Publish(fmt.Sprint(size))
		data := string(ad.File(file.ID).Data)
		b.Get(file.URL).Equals(t, 200, data)
		for range min(size, 5) {
			first := random.IntN(size)
			last := first + random.IntN(size-first)
			b.Get(file.URL, "Range", fmt.Sprintf("bytes=%d-%d", first, last)).Equals(t, 206, data[first:last+1])
		}
	}

	file := b.Publish("3000000")
	holding.Store(true)
	resp, err := b.Open(t.Context(), http.MethodGet, file.URL, "")
	must.Do(err)
	defer resp.Body.Close()
	for range 3 { // several reads are in flight, and a call passes them
		check.Receive(t, g.Started)
	}
	b.Call("echo", `{"node_id":"n"}`).Text(t)
	must.Do(l.Close())
	b.AwaitOnline("n", false)
	holding.Store(false)
	ad.Connect()
	check.Equal(t, "in the same response",
		string(must.Get(io.ReadAll(resp.Body))) == string(ad.File(file.ID).Data), true)

	damaged := b.Publish("3000000")
	ad.File(damaged.ID).Data[70_000]++
	check.Equal(t, "a damaged file is cut off", b.Get(damaged.URL).Err != nil, true)
	ad.Files.Delete(file.ID)
	check.Equal(t, "a file that is gone", b.Get(file.URL).Status, 410)
}

func TestASlowOrVerboseAgentDockDoesNotBreakTheContext(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	slow := b.NewAgentDock("slow")
	wordy := b.NewAgentDock("wordy")
	broken := b.NewAgentDock("broken")
	slow.Operations["context.local"] = testbed.Gated(g, slow.Operations["context.local"])
	wordy.Operations["context.local"] = func(context.Context, string) any {
		return testbed.AgentDockResult(json.RawMessage(`{"rules":["kept"],"common_skills":{"items":[` +
			strings.Repeat(`{"name":"a skill of some length"},`, 9000) + `{}]}}`))
	}
	broken.Operations["context.local"] = func(context.Context, string) any { return map[string]any{"isError": true} }
	another := b.NewAgentDock("another")
	another.Operations["context.local"] = wordy.Operations["context.local"]
	for _, ad := range []*testbed.AgentDock{slow, wordy, broken, another} {
		ad.Connect()
	}
	check.Contains(t, b.Call("agentdock_context", `{}`).Text(t),
		"could not describe itself", "not yet described itself")
	g.Release()
	check.Eventually(t, "all on one page", func() bool {
		text := b.Call("agentdock_context", `{}`).Text(t)
		return strings.Contains(text, "be brief") && strings.Count(text, `"rules":["kept"]`) == 2 &&
			strings.Contains(text, `"total_nodes":4,"truncated":false`) && len(text) < 34<<10
	})
}

func TestAnAgentDocksViewsAreTheResourcesOfThoseWhoHaveTheirTools(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	check.Contains(t, b.PostMCP(testbed.RPC("1", "resources/list", "{}")).Body, `"resources":[]`)
	first := b.NewAgentDock("first")
	second := b.NewAgentDock("second")
	first.Operations["resource.read"] = func(context.Context, string) any { return map[string]any{"contents": []any{}} }
	first.Connect()
	l := second.Connect()
	check.Contains(t, string(b.ToolDefinitions()["task_manage"]), testbed.TaskViewURI)
	for _, revision := range []string{"2025-11-25", "2026-07-28"} {
		for _, endpoint := range []testbed.Client{b.Client, b.AtServer("second", "agentdock")} {
			session := endpoint.SDKSession(revision, nil)
			check.Equal(t, "listed",
				must.Get(session.ListResources(t.Context(), nil)).Resources[0].URI, testbed.TaskViewURI)
			view := must.Get(session.ReadResource(t.Context(), &sdk.ReadResourceParams{
				URI: testbed.TaskViewURI,
			})).Contents[0]
			check.Equal(t, "read", view.Text+" "+view.MIMEType, "<p>second "+testbed.ViewMIMEType)
			check.Contains(t, must.Encode(view.Meta), `"connectDomains":[]`)
			_, err := session.ReadResource(t.Context(), &sdk.ReadResourceParams{URI: "file:///etc/passwd"})
			check.Contains(t, fmt.Sprint(err), "no resource")
		}
	}
	read := testbed.RPC("1", "resources/read", `{"uri":"`+testbed.TaskViewURI+`"}`)
	for name, c := range map[string]struct {
		scope authz.ScopeSpec
		reads bool
	}{
		"its tool":       {authz.ScopeSpec{Tools: []string{"task_*"}}, true},
		"reader":         {authz.ScopeSpec{ReadOnly: true}, false},
		"the other node": {authz.ScopeSpec{Nodes: []string{"first"}}, false},
	} {
		check.Equal(t, name, strings.Contains(b.ScopedToken(name, c.scope).PostMCP(read).Body, "second"), c.reads)
	}
	must.Do(l.Close())
	b.AwaitOnline("second", false)
	check.Contains(t, b.PostMCP(read).Body, "INVALID_RESULT")
}

func TestAProvidersAnswerReachesItsAgentDock(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	requests := make(chan string, 9)
	ad := b.NewAgentDock("n")
	ad.Operations["runtime.request"] = func(_ context.Context, arguments string) any {
		requests <- arguments
		if strings.Contains(arguments, "stale") {
			return testbed.AgentDockError{Code: "MCP_AUTH_STATE_MISMATCH", Message: "<b>", Category: "auth"}
		}
		return map[string]bool{"accepted": true}
	}
	ad.Connect()
	callback := func(node, query string) testbed.Response {
		return b.WithToken("").Get("/oauth/mcp/nodes/" + node + "/callback?" + query)
	}
	check.Equal(t, "taken", callback(ad.ID, "state=s&code=planted-code&iss=https%3A%2F%2Fi&scope=more").Status, 200)
	check.Equal(t, "relayed", check.Receive(t, requests), `{"method":"POST",`+
		`"path":"/internal/runtime/mcp/oauth/callback","body":{"code":"planted-code","iss":"https://i","state":"s"}}`)
	overlong := strings.Repeat("%01", 3<<10) // as JSON; a balancer would refuse a URL of that length itself
	for _, query := range []string{"", "state=s", "code=c", "state=s&code=" + overlong} {
		check.Equal(t, "malformed", callback(ad.ID, query).Status, 400)
	}
	refused := callback(ad.ID, "state=stale&error=access_denied").Body
	check.Receive(t, requests)
	for _, node := range []string{"n", "node_0", b.NewNode("link", testbed.WithTools(mock.Echo)).NodeID} {
		check.Equal(t, "for "+node, callback(node, "state=s&code=c").Body, refused)
	}
	check.Equal(t, "further requests", len(requests), 0)
	check.Lacks(t, b.Log.String()+must.Encode(b.AuditRecords("")), "planted")
}
