package limits

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

// In each of these tests a token uses up a limit, and the broker's own token must still be served.

func smallMemory(c *broker.Config) { c.Limits.Memory = 512 << 20 }

func readOnlyToken(b *testbed.Broker) testbed.Client {
	var token admin.NewToken
	b.Manage(http.MethodPost, "/v1/tokens", json.RawMessage(`{"name":"greedy","read_only":true}`), &token)
	return separateConnection(b, token.Secret)
}

// separateConnection returns a client with a connection of its own, which takes little that it does not read.
func separateConnection(b *testbed.Broker, token string) testbed.Client {
	c := b.WithToken(token)
	c.HTTP = b.NewHTTPClient()
	c.HTTP.Transport.(*http.Transport).HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: 64 << 10}
	c.HTTP.Transport.(*http.Transport).ExpectContinueTimeout = check.Timeout
	return c
}

func readOnly(tool agentlink.Tool) agentlink.Tool { return mock.Renamed(tool, tool.Name, true) }

func sizedOn(node string, size int) string {
	return fmt.Sprintf(`{"size":%d,"node_id":%q}`, size, node)
}

func withPadding(size int) string { return `{"node_id":"n","pad":"` + strings.Repeat("x", size) + `"}` }

// leaveUnread starts a call whose answer nobody reads, until the test ends.
func leaveUnread(c testbed.Client, tool, arguments string) {
	body := testbed.RPC("1",
		"tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s,%s}`, tool, arguments, testbed.ModernMeta))
	done := testbed.Async(func() error {
		resp, err := c.Open(c.T.Context(), http.MethodPost, "/mcp", body, testbed.ModernHeaders("tools/call", tool)...)
		if err != nil {
			return err
		}
		<-c.T.Context().Done()
		return resp.Body.Close()
	})
	c.T.Cleanup(func() { <-done })
}

func TestOneTokensSlowCallsLeaveANodeOpenToOthers(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"agentlink", "agentdock"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			b := testbed.NewBroker(t)
			g := mock.NewGate()
			if kind == "agentlink" {
				b.NewNode("n", testbed.WithTools(mock.Renamed(g.Tool(), "echo", true),
					mock.Renamed(mock.Echo, "task_manage", false)))
			} else {
				ad := b.NewAgentDock("n")
				ad.Tools["echo"] = testbed.Gated(g, ad.Tools["echo"])
				ad.Connect()
			}
			greedy := readOnlyToken(b)
			var calls []<-chan testbed.CallResult
			for range 256 {
				calls = append(calls, greedy.CallAsync("echo", `{"node_id":"n"}`))
				check.Receive(t, g.Started)
			}
			greedy.Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_BUSY", "256")
			b.Call("task_manage", `{"node_id":"n"}`).Text(t)
			g.Release()
			for _, call := range calls {
				check.Receive(t, call).Text(t)
			}
		})
	}
}

func TestACallWhoseClientLeftGivesWayToItsOwnCredentialOnly(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.NodeCalls = 1 })
	g := mock.NewGate()
	b.NewNode("n", testbed.WithTools(readOnly(g.Tool())))
	greedy := readOnlyToken(b)
	ctx, leave := context.WithCancel(t.Context())
	left := testbed.Async(func() testbed.Response {
		return b.DoContext(ctx, http.MethodPost, "/mcp", testbed.ToolCall("1", "wait", `{"node_id":"n"}`))
	})
	check.Receive(t, g.Started)
	leave()
	check.Receive(t, left)
	first := greedy.CallAsync("wait", `{"node_id":"n"}`)
	check.Receive(t, g.Started)
	greedy.Call("wait", `{"node_id":"n"}`).Fails(t, "NODE_BUSY")
	g.Release()
	check.Receive(t, first).Text(t)
	check.Receive(t, g.Finished)
	check.Receive(t, g.Finished)
}

func TestUnreadResultsHoldUpNoOtherToken(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, smallMemory)
	b.Install(testbed.Alpha)
	b.NewNode("n", testbed.WithTools(readOnly(sized)))
	b.NewNode("other", testbed.WithTools(sized))
	ad := b.NewAgentDock("dock")
	ad.Tools["echo"] = func(context.Context, string) any { return agentlink.Text(strings.Repeat("x", 17<<20)) }
	ad.Connect()
	greedy := readOnlyToken(b)
	for range 4 {
		leaveUnread(greedy, "sized", sizedOn("n", 20<<20))
	}
	check.Eventually(t, "its share is used up", func() bool { return len(b.AuditRecords("who=greedy")) >= 3 })
	leaveUnread(greedy, "echo", `{"node_id":"dock"}`)
	check.Eventually(t, "the AgentDock has its call", func() bool { return ad.Runs.Load() == 1 })

	for _, node := range []string{"n", "other"} {
		b.Call("sized", sizedOn(node, 2<<20)).Text(t)
	}
	b.Call("sized", sizedOn("n", 32<<20)).Text(t)
	b.Call("echo", `{"node_id":"dock"}`).Text(t)
	b.Call("alpha_do", `{"do":"large","count":2097152}`).Text(t)
}

func TestASlowNodeHoldsUpNoOtherNodesResults(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, smallMemory)
	b.NewNode("quick", testbed.WithTools(sized))
	slow := openRawLink(b, b.Pair("slow", b.URL).Token)
	slow.handshake("t")
	var calls []uint64
	for range 4 {
		leaveUnread(b.Client, "t", `{"node_id":"slow"}`)
		calls = append(calls, slow.next(wire.KindCall))
	}
	for _, id := range calls {
		slow.announce(wire.KindResult, id, 30<<20)
	}
	for range 3 {
		slow.next(wire.KindHold)
	}
	b.Call("sized", sizedOn("quick", 32<<20)).Text(t)
}

func TestASlowOrWaitingRequestLeavesMemoryForOthers(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, smallMemory)
	g := mock.NewGate()
	b.NewNode("n", testbed.WithTools(readOnly(sized), readOnly(g.Tool())))
	greedy := readOnlyToken(b)
	checkShares := func() {
		t.Helper()
		check.Eventually(t, "its share is used up", func() bool {
			return greedy.Call("sized", withPadding(2<<20)).Status == 429
		})
		for _, size := range []int{2 << 20, 15 << 20} {
			b.Call("sized", withPadding(size)).Text(t)
		}
		withoutLength := io.MultiReader(strings.NewReader(testbed.ToolCall("1", "sized", withPadding(9<<20))))
		resp, err := b.RoundTrip(must.Get(http.NewRequest(http.MethodPost, b.URL+"/mcp", withoutLength)))
		must.Do(err)
		defer resp.Body.Close()
		check.Equal(t, "without a length", resp.StatusCode, http.StatusOK)
	}
	waiting := greedy.CallAsync("wait", withPadding(15<<20))
	check.Receive(t, g.Started)
	checkShares()
	g.Release()
	check.Receive(t, waiting).Text(t)

	stop := sendSlowly(greedy, "/mcp", 15<<20)
	checkShares()
	stop()
}

// sendSlowly sends all but the last byte of a body, until stop.
func sendSlowly(c testbed.Client, path string, size int) (stop func()) {
	body, sender := io.Pipe()
	request := must.Get(http.NewRequest(http.MethodPost, c.URL+path, body))
	request.ContentLength = int64(size)
	request.Header.Set("Expect", "100-continue") // so that the broker has reserved memory before the body goes
	sent := testbed.Async(func() error {
		resp, err := c.RoundTrip(request)
		if err != nil {
			return err
		}
		return resp.Body.Close()
	})
	must.Get(sender.Write(make([]byte, size-1)))
	return func() {
		sender.CloseWithError(io.ErrClosedPipe)
		_ = check.Receive(c.T, sent) // it was cut short
	}
}

func TestStalledDownloadsLeaveANodeOpenToOthers(t *testing.T) {
	t.Parallel()
	for refusal, change := range map[string]func(*broker.Config){
		"NODE_BUSY":    func(*broker.Config) {},
		"RATE_LIMITED": func(c *broker.Config) { c.Limits.DownloadBuffer = 1 << 20 },
	} {
		b := testbed.NewBroker(t, change)
		_, data := b.NewNodeWithFile(b.URL, "f", testbed.StallSize)
		greedy := readOnlyToken(b)
		link := greedy.Publish("f").URL
		for status := http.StatusOK; status == http.StatusOK; {
			resp, err := greedy.Open(t.Context(), http.MethodGet, link, "")
			must.Do(err)
			defer resp.Body.Close()
			status = resp.StatusCode
			if status != http.StatusOK {
				check.Contains(t, string(must.Get(io.ReadAll(resp.Body))), refusal)
			}
		}
		b.Get(b.Publish("f").URL).Equals(t, http.StatusOK, data)
	}
}

func TestFleetCallsEvictOnlyTheirOwnHandles(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, smallMemory)
	g := mock.NewGate()
	b.NewNode("n", testbed.WithTools(g.Tool()))
	handle := b.Fleet("fleet_call", `{"tool":"wait","nodes":["n"],"wait_seconds":0}`).Handle
	g.Release()
	check.Receive(t, g.Finished)

	turn := make(chan struct{})
	b.NewNode("m", testbed.WithTools(agentlink.Tool{Name: "late", ReadOnly: true,
		Handler: func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
			<-turn
			return sized.Handler(ctx, call)
		}}))
	greedy := readOnlyToken(b)
	var handles []string
	for i := range 275 {
		size := 100
		if i >= 265 {
			size = 7 << 20
		}
		handles = append(handles, greedy.Fleet("fleet_call",
			fmt.Sprintf(`{"tool":"late","nodes":["m"],"wait_seconds":0,"arguments":{"size":%d}}`, size)).Handle)
		turn <- struct{}{}
		if size == 100 { // or 32 results could still be on their way, and no further job would start
			greedy.Fleet("fleet_result", `{"handle":"`+handles[i]+`"}`)
		}
	}
	check.Contains(t, greedy.Fleet("fleet_result", `{"handle":"`+handles[274]+`"}`).String(), "m ok")
	greedy.Call("fleet_result", `{"handle":"`+handles[0]+`"}`).Fails(t, "NOT_FOUND")
	check.Equal(t, "the other's handle", b.Fleet("fleet_result", `{"handle":"`+handle+`"}`).String(), "n ok {}")
}

func TestAnAnswerRepeatsLittleOfItsRequest(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo))
	long := strings.Repeat("x", 1<<20)
	for _, body := range []string{
		testbed.RPC(must.Encode(long), "ping", "{}"),
		testbed.ToolCall("1", "fleet_call", `{"tool":"echo","nodes":["n","`+long+`","tag:`+long+`"]}`),
	} {
		resp := b.PostMCP(body)
		if resp.Err != nil || len(resp.Body) > 8<<10 {
			t.Errorf("%.60s: an answer of %d bytes: %v", body, len(resp.Body), resp.Err)
		}
	}
	check.Contains(t, b.PostMCP(testbed.RPC(must.Encode(long), "ping", "{}")).Body, "1024 bytes")
}

func TestUnansweredMessagesAreBoundedForEachCredential(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, smallMemory)
	b.NewNode("n", testbed.WithTools(mock.Echo))
	greedy := readOnlyToken(b)
	g := mock.NewGate()
	b.NewNode("m", testbed.WithTools(readOnly(g.Tool())))
	handle := greedy.Fleet("fleet_call", `{"tool":"wait","nodes":"m","wait_seconds":0}`).Handle
	waiting := testbed.ToolCall("1", "fleet_result", `{"handle":"`+handle+`","wait_seconds":600}`)
	batch := "[" + strings.Repeat(waiting+",", 63) + waiting + "]"
	var batches []<-chan testbed.Response
	for range 65 {
		batches = append(batches, testbed.Async(func() testbed.Response { return greedy.PostMCP(batch) }))
	}
	check.Eventually(t, "one batch too many", func() bool {
		return slices.ContainsFunc(batches, func(answer <-chan testbed.Response) bool { return len(answer) > 0 })
	})
	check.Contains(t, greedy.Call("agentdock_context", "{}").Body, "RATE_LIMITED", "too many requests open")
	b.Call("echo", `{"node_id":"n"}`).Text(t)
	g.Release()
	statuses := map[int]int{}
	for _, answer := range batches {
		statuses[check.Receive(t, answer).Status]++
	}
	check.Equal(t, "statuses", fmt.Sprint(statuses), "map[200:64 429:1]")
	check.Eventually(t, "a free slot again", func() bool { return greedy.Call("agentdock_context", "{}").Succeeded() })
}

func TestANodeStartsNoMoreCallsForACredentialThatLeavesItsResultsUnread(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, leastMemory, func(c *broker.Config) { c.Limits.ResultBytes = 16 << 20 })
	b.NewNode("n", testbed.WithTools(readOnly(sized)))
	greedy := readOnlyToken(b)
	check.Eventually(t, "a refusal", func() bool {
		leaveUnread(greedy, "sized", sizedOn("n", 15<<20))
		return strings.Contains(greedy.Call("sized", sizedOn("n", 0)).Body, "has yet to receive")
	})
	b.Call("sized", sizedOn("n", 2<<20)).Text(t)
}

func TestADownloadWhoseClientLeftCountsUntilItsReadsHaveCome(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.Limits.NodeDownloads = 1
		c.Timing.Heartbeat = time.Minute
		c.Timing.Silence = time.Hour
	})
	g := mock.NewGate()
	ad := b.NewAgentDock("n")
	ad.Operations["artifact.read"] = func(ctx context.Context, arguments string) any {
		if strings.Contains(arguments, `"max_bytes":0`) { // only asks whether the file is there
			return ad.ReadFile(ctx, arguments)
		}
		return testbed.Gated(g, ad.ReadFile)(ctx, arguments)
	}
	ad.Connect()
	link := must.Decode[testbed.PublishedFile](b.Call("file_publish", `{"node_id":"n","path":"10"}`).Text(t)).URL
	ctx, leave := context.WithCancel(t.Context())
	left := testbed.Async(func() testbed.Response { return b.DoContext(ctx, http.MethodGet, link, "") })
	check.Receive(t, g.Started)
	leave()
	check.Receive(t, left)
	check.Equal(t, "the next download", b.Get(link).Status, http.StatusTooManyRequests)
	check.Equal(t, "reads that were cancelled", len(g.Cancelled), 0)
	g.Release()
	check.Eventually(t, "a free slot", func() bool { return b.Get(link).Status == http.StatusOK })
}
