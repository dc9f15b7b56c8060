package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
	"github.com/nexusd/nexusd/internal/wire"
)

// In each of these tests a token uses up a limit, and the world's own token must still be served.

func smallMemory(c *broker.Config) { c.Limits.Memory = 512 << 20 }

func (w *world) readOnlyToken() client {
	var token api.NewToken
	w.manage(http.MethodPost, "/v1/tokens", json.RawMessage(`{"name":"greedy","read_only":true}`), &token)
	return w.apart(token.Secret)
}

// apart returns a client with a connection of its own, which takes little that it does not read.
func (w *world) apart(token string) client {
	c := w.as(token)
	c.http = newHTTPClient(w.t, value(os.ReadFile(filepath.Join(w.config.DataDir, "tls", "ca.pem"))))
	c.http.Transport.(*http.Transport).HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10}
	c.http.Transport.(*http.Transport).ExpectContinueTimeout = timeout
	return c
}

func reading(tool agentlink.Tool) agentlink.Tool { return renamed(tool, tool.Name, true) }

func sizedOn(node string, size int) string {
	return fmt.Sprintf(`{"size":%d,"node_id":%q}`, size, node)
}

func withPadding(size int) string { return `{"node_id":"n","pad":"` + strings.Repeat("x", size) + `"}` }

// leaveUnread starts a call whose answer nobody reads, until the test ends.
func (c client) leaveUnread(tool, arguments string) {
	body := rpc("1", "tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s,%s}`, tool, arguments, modernMeta))
	done := async(func() error {
		resp, err := c.open(c.t.Context(), http.MethodPost, "/mcp", body, modernHeaders("tools/call", tool)...)
		if err != nil {
			return err
		}
		<-c.t.Context().Done()
		return resp.Body.Close()
	})
	c.t.Cleanup(func() { <-done })
}

func TestOneTokensSlowCallsLeaveANodeOpenToOthers(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"agentlink", "agentdock"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			w, g := newWorld(t), newGate()
			if kind == "agentlink" {
				w.newNode("n", serving(renamed(g.tool(), "echo", true), renamed(echo, "task_manage", false)))
			} else {
				d := w.newDock("n")
				d.tools["echo"] = held(g, d.tools["echo"])
				d.connect()
			}
			greedy := w.readOnlyToken()
			var calls []<-chan outcome
			for range 256 {
				calls = append(calls, greedy.callAsync("echo", `{"node_id":"n"}`))
				receive(t, g.started)
			}
			greedy.call("echo", `{"node_id":"n"}`).fails(t, "NODE_BUSY", "256")
			w.call("task_manage", `{"node_id":"n"}`).text(t)
			g.release()
			for _, call := range calls {
				receive(t, call).text(t)
			}
		})
	}
}

func TestACallWhoseClientLeftGivesWayToItsOwnCredentialOnly(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, func(c *broker.Config) { c.Limits.NodeCalls = 1 }), newGate()
	w.newNode("n", serving(reading(g.tool())))
	greedy := w.readOnlyToken()
	ctx, leave := context.WithCancel(t.Context())
	left := async(func() response {
		return w.doContext(ctx, http.MethodPost, "/mcp", toolCall("1", "wait", `{"node_id":"n"}`))
	})
	receive(t, g.started)
	leave()
	receive(t, left)
	first := greedy.callAsync("wait", `{"node_id":"n"}`)
	receive(t, g.started)
	greedy.call("wait", `{"node_id":"n"}`).fails(t, "NODE_BUSY")
	g.release()
	receive(t, first).text(t)
	receive(t, g.finished)
	receive(t, g.finished)
}

func TestUnreadResultsHoldUpNoOtherToken(t *testing.T) {
	t.Parallel()
	w := newWorld(t, smallMemory)
	w.mustInstall(alpha)
	w.newNode("n", serving(reading(sized)))
	w.newNode("other", serving(sized))
	d := w.newDock("dock")
	d.tools["echo"] = func(context.Context, string) any { return agentlink.Text(strings.Repeat("x", 17<<20)) }
	d.connect()
	greedy := w.readOnlyToken()
	for range 4 {
		greedy.leaveUnread("sized", sizedOn("n", 20<<20))
	}
	eventually(t, "its share is used up", func() bool { return len(w.audited("who=greedy")) >= 3 })
	greedy.leaveUnread("echo", `{"node_id":"dock"}`)
	eventually(t, "the AgentDock has its call", func() bool { return d.runs.Load() == 1 })

	for _, node := range []string{"n", "other"} {
		w.call("sized", sizedOn(node, 2<<20)).text(t)
	}
	w.call("sized", sizedOn("n", 32<<20)).text(t)
	w.call("echo", `{"node_id":"dock"}`).text(t)
	w.call("alpha_do", `{"do":"large","count":2097152}`).text(t)
}

func TestASlowNodeHoldsUpNoOtherNodesResults(t *testing.T) {
	t.Parallel()
	w := newWorld(t, smallMemory)
	w.newNode("quick", serving(sized))
	slow := w.openRawLink(w.pair("slow", w.url).Token)
	slow.greet("t")
	var calls []uint64
	for range 4 {
		w.leaveUnread("t", `{"node_id":"slow"}`)
		calls = append(calls, slow.next(wire.KindCall))
	}
	for _, id := range calls {
		slow.announce(wire.KindResult, id, 30<<20)
	}
	for range 3 {
		slow.next(wire.KindHold)
	}
	w.call("sized", sizedOn("quick", 32<<20)).text(t)
}

func TestASlowOrWaitingRequestLeavesRoomForOthers(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, smallMemory), newGate()
	w.newNode("n", serving(reading(sized), reading(g.tool())))
	greedy := w.readOnlyToken()
	check := func() {
		t.Helper()
		eventually(t, "its share is used up", func() bool {
			return greedy.call("sized", withPadding(2<<20)).status == 429
		})
		for _, size := range []int{2 << 20, 15 << 20} {
			w.call("sized", withPadding(size)).text(t)
		}
		withoutLength := io.MultiReader(strings.NewReader(toolCall("1", "sized", withPadding(9<<20))))
		resp, err := w.RoundTrip(value(http.NewRequest(http.MethodPost, w.url+"/mcp", withoutLength)))
		must(err)
		defer resp.Body.Close()
		equal(t, "without a length", resp.StatusCode, http.StatusOK)
	}
	waiting := greedy.callAsync("wait", withPadding(15<<20))
	receive(t, g.started)
	check()
	g.release()
	receive(t, waiting).text(t)

	stop := greedy.sendSlowly("/mcp", 15<<20)
	check()
	stop()
}

// sendSlowly sends all but the last byte of a body, until stop.
func (c client) sendSlowly(path string, size int) (stop func()) {
	body, sender := io.Pipe()
	request := value(http.NewRequest(http.MethodPost, c.url+path, body))
	request.ContentLength = int64(size)
	request.Header.Set("Expect", "100-continue") // so that the broker has made room before the body goes
	sent := async(func() error {
		resp, err := c.RoundTrip(request)
		if err != nil {
			return err
		}
		return resp.Body.Close()
	})
	value(sender.Write(make([]byte, size-1)))
	return func() {
		sender.CloseWithError(io.ErrClosedPipe)
		_ = receive(c.t, sent) // it was cut short
	}
}

func TestStalledDownloadsLeaveANodeOpenToOthers(t *testing.T) {
	t.Parallel()
	for refusal, change := range map[string]func(*broker.Config){
		"NODE_BUSY":    func(*broker.Config) {},
		"RATE_LIMITED": func(c *broker.Config) { c.Limits.DownloadBuffer = 1 << 20 },
	} {
		w := newWorld(t, change)
		_, data := w.nodeWithFile(w.url, "f", stallSize)
		greedy := w.readOnlyToken()
		link := greedy.publish("f").URL
		for status := http.StatusOK; status == http.StatusOK; {
			resp, err := greedy.open(t.Context(), http.MethodGet, link, "")
			must(err)
			defer resp.Body.Close()
			status = resp.StatusCode
			if status != http.StatusOK {
				contains(t, string(value(io.ReadAll(resp.Body))), refusal)
			}
		}
		w.get(w.publish("f").URL).is(t, http.StatusOK, data)
	}
}

func TestFleetCallsEvictOnlyTheirOwnHandles(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, smallMemory), newGate()
	w.newNode("n", serving(g.tool()))
	handle := w.fleet("fleet_call", `{"tool":"wait","nodes":["n"],"wait_seconds":0}`).Handle
	g.release()
	receive(t, g.finished)

	turn := make(chan struct{})
	w.newNode("m", serving(agentlink.Tool{Name: "late", ReadOnly: true,
		Handler: func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
			<-turn
			return sized.Handler(ctx, call)
		}}))
	greedy := w.readOnlyToken()
	var handles []string
	for i := range 275 {
		size := 100
		if i >= 265 {
			size = 7 << 20
		}
		handles = append(handles, greedy.fleet("fleet_call",
			fmt.Sprintf(`{"tool":"late","nodes":["m"],"wait_seconds":0,"arguments":{"size":%d}}`, size)).Handle)
		turn <- struct{}{}
	}
	contains(t, greedy.fleet("fleet_result", `{"handle":"`+handles[274]+`"}`).String(), "m ok")
	greedy.call("fleet_result", `{"handle":"`+handles[0]+`"}`).fails(t, "NOT_FOUND")
	equal(t, "the other's handle", w.fleet("fleet_result", `{"handle":"`+handle+`"}`).String(), "n ok {}")
}

func TestAnAnswerRepeatsLittleOfItsRequest(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n", serving(echo))
	long := strings.Repeat("x", 1<<20)
	for _, body := range []string{
		rpc(encode(long), "ping", "{}"),
		toolCall("1", "fleet_call", `{"tool":"echo","nodes":["n","`+long+`","tag:`+long+`"]}`),
	} {
		if resp := w.post(body); resp.err != nil || len(resp.body) > 8<<10 {
			t.Errorf("%.60s: an answer of %d bytes: %v", body, len(resp.body), resp.err)
		}
	}
	contains(t, w.post(rpc(encode(long), "ping", "{}")).body, "1024 bytes")
}

func TestUnansweredMessagesAreBoundedForEachCredential(t *testing.T) {
	t.Parallel()
	w := newWorld(t, smallMemory)
	w.newNode("n", serving(echo))
	greedy := w.readOnlyToken()
	g := newGate()
	w.newNode("m", serving(reading(g.tool())))
	handle := greedy.fleet("fleet_call", `{"tool":"wait","nodes":"m","wait_seconds":0}`).Handle
	waiting := toolCall("1", "fleet_result", `{"handle":"`+handle+`","wait_seconds":600}`)
	batch := "[" + strings.Repeat(waiting+",", 63) + waiting + "]"
	var batches []<-chan response
	for range 65 {
		batches = append(batches, async(func() response { return greedy.post(batch) }))
	}
	eventually(t, "one batch too many", func() bool {
		return slices.ContainsFunc(batches, func(answer <-chan response) bool { return len(answer) > 0 })
	})
	contains(t, greedy.call("agentdock_context", "{}").body, "RATE_LIMITED", "too many requests open")
	w.call("echo", `{"node_id":"n"}`).text(t)
	g.release()
	statuses := map[int]int{}
	for _, answer := range batches {
		statuses[receive(t, answer).status]++
	}
	equal(t, "statuses", fmt.Sprint(statuses), "map[200:64 429:1]")
	eventually(t, "room again", func() bool { return greedy.call("agentdock_context", "{}").succeeded() })
}

func TestANodeStartsNoMoreCallsForACredentialThatLeavesItsResultsUnread(t *testing.T) {
	t.Parallel()
	w := newWorld(t, leastMemory, func(c *broker.Config) { c.Limits.ResultBytes = 16 << 20 })
	w.newNode("n", serving(reading(sized)))
	greedy := w.readOnlyToken()
	eventually(t, "a refusal", func() bool {
		greedy.leaveUnread("sized", sizedOn("n", 15<<20))
		return strings.Contains(greedy.call("sized", sizedOn("n", 0)).body, "has yet to receive")
	})
	w.call("sized", sizedOn("n", 2<<20)).text(t)
}

func TestADownloadWhoseClientLeftCountsUntilItsReadsHaveCome(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, func(c *broker.Config) {
		c.Limits.NodeDownloads, c.Timing.Heartbeat, c.Timing.Silence = 1, time.Minute, time.Hour
	}), newGate()
	d := w.newDock("n")
	d.operations["artifact.read"] = func(ctx context.Context, arguments string) any {
		if strings.Contains(arguments, `"max_bytes":0`) { // only asks whether the file is there
			return d.readFile(ctx, arguments)
		}
		return held(g, d.readFile)(ctx, arguments)
	}
	d.connect()
	link := decode[published](w.call("file_publish", `{"node_id":"n","path":"10"}`).text(t)).URL
	ctx, leave := context.WithCancel(t.Context())
	left := async(func() response { return w.doContext(ctx, http.MethodGet, link, "") })
	receive(t, g.started)
	leave()
	receive(t, left)
	equal(t, "the next download", w.get(link).status, http.StatusTooManyRequests)
	equal(t, "reads that were cancelled", len(g.cancelled), 0)
	g.release()
	eventually(t, "a free place", func() bool { return w.get(link).status == http.StatusOK })
}
