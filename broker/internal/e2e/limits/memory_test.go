package limits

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
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

// With the least memory, a credential may hold one medium and one large message each way.
func leastMemory(c *broker.Config) { c.Limits.Memory = 1 << 20 }

const (
	medium = 70 << 10
	large  = memory.Medium + 1<<10
)

func TestRequestsPastTheMemoryAreRefused(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, leastMemory)
	g := mock.NewGate()
	b.NewNode("n", testbed.WithTools(g.Tool(), sized))
	b.Install(testbed.Alpha)
	unannounced := func(size int) (status int) {
		body := io.MultiReader(strings.NewReader(testbed.ToolCall("1", "sized", withPadding(size))))
		resp, err := b.RoundTrip(must.Get(http.NewRequest(http.MethodPost, b.URL+"/mcp", body)))
		must.Do(err)
		defer resp.Body.Close()
		return resp.StatusCode
	}
	endpoints := map[string]func() int{
		"/mcp":             func() int { return b.Call("sized", withPadding(medium)).Status },
		"without a length": func() int { return unannounced(medium) },
		"/v1": func() int {
			return b.WithToken(testbed.APIToken).Do(http.MethodPost, "/v1/tools/sized/call", withPadding(medium)).Status
		},
		"a plugin's route": func() int { return b.Do(http.MethodPost, "/alpha/copy", withPadding(medium)).Status },
	}
	holder := b.CallAsync("wait", withPadding(medium))
	check.Receive(t, g.Started)
	b.WithToken(testbed.APIToken).Do(http.MethodPost, "/v1/tools/sized/call", withPadding(medium)).Equals(t,
		http.StatusOK, `{"content":[{"type":"text","text":"71690"}],"pad":""}`+"\n")
	stop := sendSlowly(separateConnection(b, ""), "/alpha/copy", medium) // a second holder takes the rest
	for name, try := range endpoints {
		check.Equal(t, name, try(), http.StatusTooManyRequests)
	}
	check.Contains(t, b.Call("sized", withPadding(medium)).Body, "RATE_LIMITED", "Nothing was run")
	check.Equal(t, "a small one", unannounced(100), http.StatusOK)
	b.Call("sized", withPadding(large)).Text(t)

	g.Release()
	stop()
	check.Receive(t, holder).Text(t)
	for name, try := range endpoints {
		check.Eventually(t, name, func() bool { return try() == http.StatusOK })
	}
	check.Eventually(t, "a large one without a length", func() bool { return unannounced(large) == http.StatusOK })
}

func TestAPluginsBodyWithoutALengthReservesMemoryAsItGrows(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, leastMemory)
	b.Install(testbed.Alpha)
	copied := func(size int) bool {
		body := io.MultiReader(strings.NewReader(strings.Repeat("x", size)))
		resp, err := b.RoundTrip(must.Get(http.NewRequest(http.MethodPost, b.URL+"/alpha/copy", body)))
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		answer, err := io.ReadAll(resp.Body)
		if err == nil && resp.StatusCode != http.StatusOK { // or its answer had begun, and was cut off
			check.Contains(t, string(answer), "RATE_LIMITED")
		}
		return err == nil && len(answer) == size
	}
	stop := sendSlowly(separateConnection(b, ""), "/alpha/copy", large)
	check.Equal(t, "a small one", copied(100), true)
	check.Equal(t, "a medium one", copied(medium), true)
	check.Equal(t, "a large one", copied(large), false)
	stop()
	check.Eventually(t, "a large one, once there is memory", func() bool { return copied(large) })
}

// exhaustMemory has a client leave a large result unread, until release.
func exhaustMemory(b *testbed.Broker) (release func()) {
	b.NewNode("hog", testbed.WithTools(sized))
	c := separateConnection(b, b.Token)
	c.URL = b.DirectURL() // a balancer's buffers would take the result off the broker
	call := testbed.ToolCall("1", "sized", fmt.Sprintf(`{"size":%d,"node_id":"hog"}`, large))
	resp := must.Get(c.Open(b.T.Context(), http.MethodPost, "/mcp", call)) //nolint:bodyclose // release does
	// more than any signs of life before it
	must.Get(io.ReadFull(resp.Body, make([]byte, 1<<10)))
	return func() { must.Do(resp.Body.Close()) }
}

func TestAResultWaitsOnItsNodeForMemory(t *testing.T) {
	testbed.NeedsOneBroker(t, "it reads the frames of a broker that has both the link and the caller")
	t.Parallel()
	b := testbed.NewBroker(t, leastMemory)
	release := exhaustMemory(b)
	conn := must.Get(b.OpenLink(b.Pair("n", b.URL).Token, 1, "t"))
	text := strings.Repeat("x", large)
	offer := func(ctx context.Context) (<-chan testbed.Response, wire.Frame) {
		called := testbed.Async(func() testbed.Response { return b.CallModern(ctx, "t", `{"node_id":"n"}`) })
		result := wire.Frame{Kind: wire.KindResult, ID: testbed.NextCall(conn), Payload: agentlink.Text(text)}
		conn.Send(result)
		check.Equal(t, "the broker's answer", must.Get(conn.Receive()).Kind, wire.KindHold)
		conn.Abort(result.ID)
		return called, result
	}
	ctx, cancel := context.WithCancel(t.Context())
	offer(ctx)
	cancel()
	check.Equal(t, "after a cancel", must.Get(conn.Receive()).Kind, wire.KindCancel)

	called, result := offer(t.Context())
	b.Call("sized", fmt.Sprintf(`{"size":%d,"node_id":"hog"}`, medium)).Text(t)
	release()
	check.Equal(t, "once there is memory", must.Get(conn.Receive()).Kind, wire.KindResend)
	conn.Send(result)
	check.Equal(t, "the result", strings.Contains(check.Receive(t, called).Body, text), true)
}

func TestANodeThatOnlyPingsLosesItsReservation(t *testing.T) {
	testbed.NeedsOneBroker(t, "it reads the frames of a broker that has both the link and the caller")
	t.Parallel()
	b := testbed.NewBroker(t, leastMemory, testbed.FastHeartbeat)
	release := exhaustMemory(b)
	conn := must.Get(b.OpenLink(b.Pair("n", b.URL).Token, 1, "t"))
	ctx, cancel := context.WithCancel(t.Context())
	called := testbed.Async(func() testbed.Response { return b.CallModern(ctx, "t", `{"node_id":"n"}`) })
	conn.Send(wire.Frame{
		Kind: wire.KindResult, ID: testbed.NextCall(conn), Payload: agentlink.Text(strings.Repeat("x", large)),
	})
	check.Equal(t, "the broker's answer", must.Get(conn.Receive()).Kind, wire.KindHold)
	release()
	check.Equal(t, "once there is memory", must.Get(conn.Receive()).Kind, wire.KindResend)
	ended := testbed.Async(func() error {
		_, err := conn.Receive()
		return err
	}) // it answers pings meanwhile

	check.Receive(t, b.CallAsync("sized", fmt.Sprintf(`{"size":%d,"node_id":"hog"}`, large))).Text(t)
	check.Equal(t, "its link has ended", check.Receive(t, ended) != nil, true)
	b.Log.Await(t, "stopped sending a large result")
	cancel()
	check.Receive(t, called)
}

func TestResultsTakeTurnsThroughLostLinks(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		var runs atomic.Int32
		repeat := agentlink.Tool{Name: "repeat",
			Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
				runs.Add(1)
				return agentlink.Text(strings.Repeat(string(call.Arguments[5:7]), medium)), nil
			}}
		r := b.NewRelay()
		b.Pair("n", r.URL).Connect(testbed.WithTools(repeat))
		var callers sync.WaitGroup
		for caller := range 6 {
			callers.Go(func() {
				for i, random := 0, rand.New(rand.NewPCG(1, uint64(caller))); i < 4; i++ {
					id := fmt.Sprint(10 + 10*caller + i)
					o := b.Call("repeat", `{"i":`+id+`,"node_id":"n"}`)
					if !o.Succeeded() || o.Result.Content[0].Text != strings.Repeat(id, medium) {
						t.Errorf("call %s: %v %.200s", id, o.Err, o.Body)
					}
					if random.IntN(6) == 0 {
						r.Cut()
					}
				}
			})
		}
		callers.Wait()
		check.Equal(t, "runs", runs.Load(), 24)
	}, leastMemory, testbed.FastHeartbeat)
}

func TestABatchNeedsMemoryForOneResultAtATime(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, leastMemory)
	b.NewNode("n", testbed.WithTools(sized))
	var calls []string
	for i, size := range []int{medium, 0, medium, medium, 0} {
		calls = append(calls, testbed.ToolCall(fmt.Sprint(i), "sized", fmt.Sprintf(`{"size":%d,"node_id":"n"}`, size)))
	}
	batch := "[" + strings.Join(calls, ",") + "]"
	answers := must.Decode[[]struct {
		ID     int
		Result json.RawMessage
	}](b.PostMCP(batch).Body)
	sizes := map[int]bool{}
	for _, answer := range answers {
		sizes[answer.ID] = len(answer.Result) == medium
	}
	check.Equal(t, "which are large", fmt.Sprint(len(answers), sizes), "5 map[0:true 1:false 2:true 3:true 4:false]")
	check.Equal(t, "as events", strings.Count(b.PostMCP(batch, "Accept", "text/event-stream").Body, "data: {"), 5)
}

func TestAFleetCallWithLargeArgumentsGoesNodeByNode(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, leastMemory)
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
		b.NewNode(name, testbed.WithTools(alone))
	}
	check.Contains(t, b.Call("fleet_call",
		`{"tool":"alone","nodes":"*","arguments":{"pad":"`+strings.Repeat("x", medium)+`"}}`).Text(t), `"ok":3`)
}

func TestAResultThatCannotWaitIsReportedLost(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, leastMemory, func(c *broker.Config) {
		c.Timing.Heartbeat = time.Second
		c.Timing.Silence = 8 * time.Second
	})
	b.Install(testbed.Alpha)
	ad := b.NewAgentDock("dock")
	ad.Tools["echo"] = func(context.Context, string) any { return agentlink.Text(strings.Repeat("x", large)) }
	ad.Connect()
	calls := []func() testbed.CallResult{
		func() testbed.CallResult {
			return b.Call("alpha_do", must.Encode(fixture.Request{Do: "large", Count: large}))
		},
		func() testbed.CallResult { return b.Call("echo", `{"node_id":"dock"}`) },
	}
	release := exhaustMemory(b)
	for _, call := range calls {
		call().Fails(t, "RESULT_LOST", "The call ran")
	}
	release()
	for _, call := range calls {
		check.Eventually(t, "free memory", func() bool {
			o := call()
			return o.Succeeded() && len(o.Result.Content[0].Text) == large
		})
	}
}
