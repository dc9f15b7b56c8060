package e2e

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
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func TestOlderAndNewerAgentDocksJoinAMixedFleet(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("link", serving(echo))
	older, newer, bare := w.newDock("older"), w.newDock("newer"), w.newDock("bare")
	older.hello["bridge_capabilities"] = []string{"bridge.artifact.read.v1"}
	bare.hello["bridge_capabilities"], bare.hello["ui_resources"] = []string{"bridge.capabilities.v1"}, nil
	older.connect()
	bare.connect()
	l := newer.connect()
	equal(t, "ready", fmt.Sprint(l.ready.PublicURL, " ", l.ready.HeartbeatMS), w.url+" 10000")
	l.send(map[string]any{"type": "of.tomorrow"})
	l.send(dockMessage{Type: "tool.result", RequestID: "unknown", Result: map[string]any{}})

	equal(t, "one list", w.names(), "agentdock_context echo file_publish task_manage")
	contains(t, w.call("fleet_call", `{"tool":"echo","nodes":"*","arguments":{"n":1.50}}`).text(t), `"ok":4`)
	equal(t, "as it was sent", string(w.call("echo", `{"node_id":"newer","n":1.50}`).Result.StructuredContent),
		`{"n":1.50}`)
	contains(t, w.at("older", "agentdock").call("echo", `{"a":1}`).text(t), `"a": 1`)
	info := w.info("newer")
	equal(t, "info", fmt.Sprint(info.Transport, info.Online, info.Version, info.OS), "agentdocktrue0.9.2darwin")

	described := func(c client, node string) string {
		return c.call("agentdock_context", `{"filter":"`+node+`"}`).text(t)
	}
	for _, node := range []string{"older", "newer"} {
		contains(t, described(w.client, node),
			`"context":{"skills":[{"name":"deploy","skill_ref":"r"}],"dynamic_mcp":[],"rules":["be brief"],"of_tomorrow":1}`)
	}
	contains(t, described(w.client, "bare"), "does not offer context.local")
	lacks(t, described(w.newToken(api.TokenRequest{Name: "reader", ScopeSpec: authz.ScopeSpec{ReadOnly: true}}),
		"newer"), "deploy", "task_manage")
	contains(t, w.call("file_publish", `{"node_id":"bare","path":"1"}`).text(t), "its-own")

	w.stop()
	w.start()
	equal(t, "listed while offline", w.names(), "agentdock_context echo file_publish task_manage")
	w.call("echo", `{"node_id":"newer"}`).fails(t, "NODE_OFFLINE", "Start AgentDock")
}

func TestAnAgentDockIsRefusedUnlessItIsThePairedOneAndEnabled(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	d := w.newDock("n")
	for field, wrong := range map[string]any{"device_id": "device_of_another", "protocol_version": "3", "os": 7} {
		right := d.hello[field]
		d.hello[field] = wrong
		_, err := d.dial()
		equal(t, "a wrong "+field, err != nil && !w.info("n").Online, true)
		d.hello[field] = right
	}
	l := d.connect()
	must(l.WriteMessage(websocket.TextMessage, []byte("{")))
	receive(t, l.ended)
	refusal := func() string {
		_, err := d.dial()
		return fmt.Sprint(err)
	}
	l = d.connect()
	w.change("n", fleet.Change{Enabled: new(false)})
	receive(t, l.ended)
	equal(t, "disabled", refusal(), "403 Forbidden")
	w.change("n", fleet.Change{Enabled: new(true)})
	l = d.connect()
	w.manage(http.MethodDelete, "/v1/nodes/n", nil, nil)
	receive(t, l.ended)
	equal(t, "removed", refusal(), "401 Unauthorized")
	d.token = w.pair("link", w.url).Token
	equal(t, "an agentlink's token", refusal(), "401 Unauthorized")
}

func TestAnAgentDocksCallIsCancelledOrLostButNeverReplayed(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, func(c *broker.Config) { c.Limits.NodeCalls = 2 }), newGate()
	d := w.newDock("n")
	d.tools["wait"] = held(g, d.tools["echo"])
	l := d.connect()
	for range 3 {
		call := w.callAsync("wait", `{"node_id":"n"}`)
		receive(t, g.started)
		old := l
		l = d.connect()
		receive(t, call).fails(t, "OUTCOME_UNKNOWN")
		receive(t, old.ended)
		receive(t, g.cancelled)
	}
	contains(t, w.info("n").Warning, "share one device.json")

	calls := []<-chan outcome{w.callAsync("wait", `{"node_id":"n"}`), w.callAsync("wait", `{"node_id":"n"}`)}
	receive(t, g.started)
	receive(t, g.started)
	w.call("echo", `{"node_id":"n"}`).fails(t, "NODE_BUSY")
	must(l.Close())
	for _, call := range calls {
		receive(t, call).fails(t, "OUTCOME_UNKNOWN")
		receive(t, g.cancelled)
	}
	receive(t, l.ended)

	d.deaf = 50 * time.Millisecond
	d.connect()
	ctx, leave := context.WithCancel(t.Context())
	go w.callModern(ctx, "wait", `{"node_id":"n"}`)
	receive(t, g.started)
	leave()
	receive(t, g.cancelled)
	w.call("echo", `{"node_id":"n"}`).text(t)
	equal(t, "runs", d.runs.Load(), 3+2+1+1)
}

func TestASilentAgentDockIsGivenUp(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) {
		c.Timing.Heartbeat, c.Timing.Silence = 100*time.Millisecond, 2*time.Second
	})
	l := w.newDock("n").connect()
	eventually(t, "a round trip", func() bool { return w.info("n").RoundTripMS > 0 })
	l.mute.Store(true)
	w.awaitOnline("n", false)
	receive(t, l.ended)
	w.log.await(t, "gone silent")
}

func TestASizeLimitCostsAnAgentDockOneCallAndNotItsLink(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Limits.ResultBytes = 10 << 20 })
	d := w.newDock("n")
	d.tools["grow"] = func(_ context.Context, arguments string) any {
		return map[string]any{
			"content": []map[string]string{
				{"type": "text", "text": strings.Repeat("x", decode[struct{ MiB int }](arguments).MiB<<20)},
			},
		}
	}
	d.tools["panic"] = func(context.Context, string) any {
		return dockError{Code: "NODE_OPERATION_FAILED", Message: "崩溃"}
	}
	l := d.connect()
	equal(t, "over the node's own 8 MiB", len(w.call("grow", `{"node_id":"n","mib":9}`).text(t)), 9<<20)
	w.call("grow", `{"node_id":"n","mib":11}`).fails(t, "RESULT_TOO_LARGE")
	w.call("echo", `{"node_id":"n","pad":"`+strings.Repeat("x", 8<<20)+`"}`).fails(t, "REQUEST_TOO_LARGE",
		"did not run")
	w.call("panic", `{"node_id":"n"}`).fails(t, "NODE_OPERATION_FAILED", "崩溃")
	equal(t, "the link's end", len(l.ended), 0)
}

func TestAnAgentDocksFileArrivesWholeInRangesAndAcrossLinks(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	d := w.newDock("n")
	var holding atomic.Bool
	d.operations["artifact.read"] = func(ctx context.Context, arguments string) any {
		if holding.Load() && decode[struct{ Offset int }](arguments).Offset > 0 {
			return held(g, d.readFile)(ctx, arguments)
		}
		return d.readFile(ctx, arguments)
	}
	l := d.connect()
	random := rand.New(rand.NewPCG(8, 8))
	for _, size := range []int{0, 1, 16 << 10, 1<<20 + 1} {
		file := w.publish(fmt.Sprint(size))
		data := string(d.file(file.ID).data)
		w.get(file.URL).is(t, 200, data)
		for range min(size, 5) {
			first := random.IntN(size)
			last := first + random.IntN(size-first)
			w.get(file.URL, "Range", fmt.Sprintf("bytes=%d-%d", first, last)).is(t, 206, data[first:last+1])
		}
	}

	file := w.publish("3000000")
	holding.Store(true)
	resp, err := w.open(t.Context(), http.MethodGet, file.URL, "")
	must(err)
	defer resp.Body.Close()
	for range 3 { // several reads are in flight, and a call passes them
		receive(t, g.started)
	}
	w.call("echo", `{"node_id":"n"}`).text(t)
	must(l.Close())
	w.awaitOnline("n", false)
	holding.Store(false)
	d.connect()
	equal(t, "in the same response", string(value(io.ReadAll(resp.Body))) == string(d.file(file.ID).data), true)

	damaged := w.publish("3000000")
	d.file(damaged.ID).data[70_000]++
	equal(t, "a damaged file is cut off", w.get(damaged.URL).err != nil, true)
	d.files.Delete(file.ID)
	equal(t, "a file that is gone", w.get(file.URL).status, 410)
}

func TestASlowOrWordyAgentDockSpoilsNoContext(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	slow, wordy, broken := w.newDock("slow"), w.newDock("wordy"), w.newDock("broken")
	slow.operations["context.local"] = held(g, slow.operations["context.local"])
	wordy.operations["context.local"] = func(context.Context, string) any {
		return dockResult(json.RawMessage(`{"rules":["kept"],"common_skills":{"items":[` +
			strings.Repeat(`{"name":"a skill of some length"},`, 9000) + `{}]}}`))
	}
	broken.operations["context.local"] = func(context.Context, string) any { return map[string]any{"isError": true} }
	another := w.newDock("another")
	another.operations["context.local"] = wordy.operations["context.local"]
	for _, d := range []*dock{slow, wordy, broken, another} {
		d.connect()
	}
	contains(t, w.call("agentdock_context", `{}`).text(t), "could not describe itself", "not yet described itself")
	g.release()
	eventually(t, "all on one page", func() bool {
		text := w.call("agentdock_context", `{}`).text(t)
		return strings.Contains(text, "be brief") && strings.Count(text, `"rules":["kept"]`) == 2 &&
			strings.Contains(text, `"total_nodes":4,"truncated":false`) && len(text) < 34<<10
	})
}

func TestAnAgentDocksViewsAreTheResourcesOfThoseWhoHaveTheirTools(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	lacks(t, w.post(rpc("1", "initialize", `{"protocolVersion":"2025-11-25"}`)).body, `"resources"`)
	first, second := w.newDock("first"), w.newDock("second")
	first.operations["resource.read"] = func(context.Context, string) any { return map[string]any{"contents": []any{}} }
	first.connect()
	l := second.connect()
	contains(t, string(w.definitions()["task_manage"]), taskView)
	for _, revision := range []string{"2025-11-25", "2026-07-28"} {
		for _, endpoint := range []client{w.client, w.at("second", "agentdock")} {
			session := endpoint.sdkSession(revision, nil)
			equal(t, "listed", value(session.ListResources(t.Context(), nil)).Resources[0].URI, taskView)
			view := value(session.ReadResource(t.Context(), &sdk.ReadResourceParams{URI: taskView})).Contents[0]
			equal(t, "read", view.Text+" "+view.MIMEType, "<p>second "+viewType)
			contains(t, encode(view.Meta), `"connectDomains":[]`)
			_, err := session.ReadResource(t.Context(), &sdk.ReadResourceParams{URI: "file:///etc/passwd"})
			contains(t, fmt.Sprint(err), "no resource")
		}
	}
	read := rpc("1", "resources/read", `{"uri":"`+taskView+`"}`)
	for name, c := range map[string]struct {
		scope authz.ScopeSpec
		reads bool
	}{
		"its tool":       {authz.ScopeSpec{Tools: []string{"task_*"}}, true},
		"reader":         {authz.ScopeSpec{ReadOnly: true}, false},
		"the other node": {authz.ScopeSpec{Nodes: []string{"first"}}, false},
	} {
		equal(t, name, strings.Contains(w.newToken(api.TokenRequest{Name: name, ScopeSpec: c.scope}).post(read).body,
			"second"), c.reads)
	}
	must(l.Close())
	w.awaitOnline("second", false)
	contains(t, w.post(read).body, "INVALID_RESULT")
}

func TestAProvidersAnswerReachesItsAgentDock(t *testing.T) {
	t.Parallel()
	w, requests := newWorld(t), make(chan string, 9)
	d := w.newDock("n")
	d.operations["runtime.request"] = func(_ context.Context, arguments string) any {
		requests <- arguments
		if strings.Contains(arguments, "stale") {
			return dockError{Code: "MCP_AUTH_STATE_MISMATCH", Message: "<b>", Category: "auth"}
		}
		return map[string]bool{"accepted": true}
	}
	d.connect()
	callback := func(node, query string) response {
		return w.as("").get("/oauth/mcp/nodes/" + node + "/callback?" + query)
	}
	equal(t, "taken", callback(d.id, "state=s&code=planted-code&iss=https%3A%2F%2Fi&scope=more").status, 200)
	equal(t, "relayed", receive(t, requests),
		`{"method":"POST","path":"/internal/runtime/mcp/oauth/callback","body":{"code":"planted-code","iss":"https://i","state":"s"}}`)
	for _, query := range []string{"", "state=s", "code=c", "state=s&code=" + strings.Repeat("c", 17<<10)} {
		equal(t, "malformed", callback(d.id, query).status, 400)
	}
	refused := callback(d.id, "state=stale&error=access_denied").body
	receive(t, requests)
	for _, node := range []string{"n", "node_0", w.newNode("link", serving(echo)).NodeID} {
		equal(t, "for "+node, callback(node, "state=s&code=c").body, refused)
	}
	equal(t, "further requests", len(requests), 0)
	lacks(t, w.log.String()+encode(w.audited("")), "planted")
}
