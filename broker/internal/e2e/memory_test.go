package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/e2e/fixture"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/wire"
)

// With the least memory, a credential has room for one medium and one large message each way.
func leastMemory(c *broker.Config) { c.Limits.Memory = 1 << 20 }

const medium, large = 70 << 10, memory.Medium + 1<<10

func TestRequestsPastTheMemoryAreRefused(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, leastMemory), newGate()
	w.newNode("n", serving(g.tool(), sized))
	w.mustInstall(alpha)
	unannounced := func(size int) (status int) {
		body := io.MultiReader(strings.NewReader(toolCall("1", "sized", withPadding(size))))
		resp, err := w.RoundTrip(value(http.NewRequest(http.MethodPost, w.url+"/mcp", body)))
		must(err)
		defer resp.Body.Close()
		return resp.StatusCode
	}
	doors := map[string]func() int{
		"/mcp":             func() int { return w.call("sized", withPadding(medium)).status },
		"without a length": func() int { return unannounced(medium) },
		"/v1": func() int {
			return w.as(apiToken).do(http.MethodPost, "/v1/tools/sized/call", withPadding(medium)).status
		},
		"a plugin's route": func() int { return w.do(http.MethodPost, "/alpha/copy", withPadding(medium)).status },
	}
	holder := w.callAsync("wait", withPadding(medium))
	receive(t, g.started)
	w.as(apiToken).do(http.MethodPost, "/v1/tools/sized/call", withPadding(medium)).is(t, http.StatusOK,
		`{"content":[{"type":"text","text":"71690"}],"pad":""}`+"\n")
	stop := w.apart("").sendSlowly("/alpha/copy", medium) // a second holder takes the rest
	for name, try := range doors {
		equal(t, name, try(), http.StatusTooManyRequests)
	}
	contains(t, w.call("sized", withPadding(medium)).body, "RATE_LIMITED", "Nothing was run")
	equal(t, "a small one", unannounced(100), http.StatusOK)
	w.call("sized", withPadding(large)).text(t)

	g.release()
	stop()
	receive(t, holder).text(t)
	for name, try := range doors {
		eventually(t, name, func() bool { return try() == http.StatusOK })
	}
	eventually(t, "a large one without a length", func() bool { return unannounced(large) == http.StatusOK })
}

func TestAPluginsBodyWithoutALengthTakesRoomAsItGrows(t *testing.T) {
	t.Parallel()
	w := newWorld(t, leastMemory)
	w.mustInstall(alpha)
	copied := func(size int) bool {
		body := io.MultiReader(strings.NewReader(strings.Repeat("x", size)))
		resp, err := w.RoundTrip(value(http.NewRequest(http.MethodPost, w.url+"/alpha/copy", body)))
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		answer, err := io.ReadAll(resp.Body)
		if err == nil && resp.StatusCode != http.StatusOK { // or its answer had begun, and was cut off
			contains(t, string(answer), "RATE_LIMITED")
		}
		return err == nil && len(answer) == size
	}
	stop := w.apart("").sendSlowly("/alpha/copy", large)
	equal(t, "a small one", copied(100), true)
	equal(t, "a medium one", copied(medium), true)
	equal(t, "a large one", copied(large), false)
	stop()
	eventually(t, "a large one, once there is room", func() bool { return copied(large) })
}

// takeTheRoom has a client leave a large result unread, until release.
func (w *world) takeTheRoom() (release func()) {
	w.newNode("hog", serving(sized))
	c := w.apart(w.token)
	resp := value(c.open(w.t.Context(), http.MethodPost, "/mcp",
		toolCall("1", "sized", fmt.Sprintf(`{"size":%d,"node_id":"hog"}`, large)))) //nolint:bodyclose // release does
	// more than any signs of life before it
	value(io.ReadFull(resp.Body, make([]byte, 1<<10)))
	return func() { must(resp.Body.Close()) }
}

func TestAResultWaitsOnItsNodeForRoom(t *testing.T) {
	t.Parallel()
	w := newWorld(t, leastMemory)
	release := w.takeTheRoom()
	conn := value(w.link(w.pair("n", w.url).Token, 1, "t"))
	text := strings.Repeat("x", large)
	offer := func(ctx context.Context) (<-chan response, wire.Frame) {
		called := async(func() response { return w.callModern(ctx, "t", `{"node_id":"n"}`) })
		result := wire.Frame{Kind: wire.KindResult, ID: nextCall(conn), Payload: agentlink.Text(text)}
		conn.Send(result)
		equal(t, "the broker's answer", value(conn.Receive()).Kind, wire.KindHold)
		conn.Abort(result.ID)
		return called, result
	}
	ctx, cancel := context.WithCancel(t.Context())
	offer(ctx)
	cancel()
	equal(t, "after a cancel", value(conn.Receive()).Kind, wire.KindCancel)

	called, result := offer(t.Context())
	w.call("sized", fmt.Sprintf(`{"size":%d,"node_id":"hog"}`, medium)).text(t)
	release()
	equal(t, "once there is room", value(conn.Receive()).Kind, wire.KindResend)
	conn.Send(result)
	equal(t, "the result", strings.Contains(receive(t, called).body, text), true)
}

func TestANodeThatOnlyPingsLosesItsRoom(t *testing.T) {
	t.Parallel()
	w := newWorld(t, leastMemory, quickToNotice)
	release := w.takeTheRoom()
	conn := value(w.link(w.pair("n", w.url).Token, 1, "t"))
	ctx, cancel := context.WithCancel(t.Context())
	called := async(func() response { return w.callModern(ctx, "t", `{"node_id":"n"}`) })
	conn.Send(wire.Frame{
		Kind: wire.KindResult, ID: nextCall(conn), Payload: agentlink.Text(strings.Repeat("x", large)),
	})
	equal(t, "the broker's answer", value(conn.Receive()).Kind, wire.KindHold)
	release()
	equal(t, "once there is room", value(conn.Receive()).Kind, wire.KindResend)
	ended := async(func() error { _, err := conn.Receive(); return err }) // it answers pings meanwhile

	receive(t, w.callAsync("sized", fmt.Sprintf(`{"size":%d,"node_id":"hog"}`, large))).text(t)
	equal(t, "its link has ended", receive(t, ended) != nil, true)
	w.log.await(t, "stopped sending a large result")
	cancel()
	receive(t, called)
}

func TestResultsTakeTurnsThroughLostLinks(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		var runs atomic.Int32
		repeat := agentlink.Tool{Name: "repeat",
			Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
				runs.Add(1)
				return agentlink.Text(strings.Repeat(string(call.Arguments[5:7]), medium)), nil
			}}
		r := w.newRelay()
		w.pair("n", r.url).serve(serving(repeat))
		var callers sync.WaitGroup
		for caller := range 6 {
			callers.Go(func() {
				for i, random := 0, rand.New(rand.NewPCG(1, uint64(caller))); i < 4; i++ {
					id := fmt.Sprint(10 + 10*caller + i)
					if o := w.call("repeat", `{"i":`+id+`,"node_id":"n"}`); !o.succeeded() || o.Result.Content[0].Text != strings.Repeat(id, medium) {
						t.Errorf("call %s: %v %.200s", id, o.err, o.body)
					}
					if random.IntN(6) == 0 {
						r.cut()
					}
				}
			})
		}
		callers.Wait()
		equal(t, "runs", runs.Load(), 24)
	}, leastMemory, quickToNotice)
}

func TestABatchNeedsRoomForOneResultAtATime(t *testing.T) {
	t.Parallel()
	w := newWorld(t, leastMemory)
	w.newNode("n", serving(sized))
	var calls []string
	for i, size := range []int{medium, 0, medium, medium, 0} {
		calls = append(calls, toolCall(fmt.Sprint(i), "sized", fmt.Sprintf(`{"size":%d,"node_id":"n"}`, size)))
	}
	batch := "[" + strings.Join(calls, ",") + "]"
	answers := decode[[]struct {
		ID     int
		Result json.RawMessage
	}](w.post(batch).body)
	sizes := map[int]bool{}
	for _, answer := range answers {
		sizes[answer.ID] = len(answer.Result) == medium
	}
	equal(t, "which are large", fmt.Sprint(len(answers), sizes), "5 map[0:true 1:false 2:true 3:true 4:false]")
	equal(t, "as events", strings.Count(w.post(batch, "Accept", "text/event-stream").body, "data: {"), 5)
}

func TestAFleetCallWithLargeArgumentsGoesNodeByNode(t *testing.T) {
	t.Parallel()
	w := newWorld(t, leastMemory)
	var running atomic.Int32
	alone := agentlink.Tool{Name: "alone", Handler: func(context.Context, *agentlink.Call) (json.RawMessage, error) {
		defer running.Add(-1)
		if running.Add(1) > 1 {
			t.Error("the broker holds the arguments of two calls")
		}
		time.Sleep(20 * time.Millisecond)
		return agentlink.Text(strings.Repeat("x", medium)), nil
	}}
	for _, name := range []string{"a", "b", "c"} {
		w.newNode(name, serving(alone))
	}
	contains(t, w.call("fleet_call",
		`{"tool":"alone","nodes":"*","arguments":{"pad":"`+strings.Repeat("x", medium)+`"}}`).text(t), `"ok":3`)
}

func TestAResultThatCannotWaitIsReportedLost(t *testing.T) {
	t.Parallel()
	w := newWorld(t, leastMemory, func(c *broker.Config) {
		c.Timing.Heartbeat, c.Timing.Silence = time.Second, 8*time.Second
	})
	w.mustInstall(alpha)
	d := w.newDock("dock")
	d.tools["echo"] = func(context.Context, string) any { return agentlink.Text(strings.Repeat("x", large)) }
	d.connect()
	calls := []func() outcome{
		func() outcome { return w.call("alpha_do", encode(fixture.Request{Do: "large", Count: large})) },
		func() outcome { return w.call("echo", `{"node_id":"dock"}`) },
	}
	release := w.takeTheRoom()
	for _, call := range calls {
		call().fails(t, "RESULT_LOST", "The call ran")
	}
	release()
	for _, call := range calls {
		eventually(t, "room", func() bool {
			o := call()
			return o.succeeded() && len(o.Result.Content[0].Text) == large
		})
	}
}
