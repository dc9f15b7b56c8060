package limits

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

// These tests use the default limits. In each, a call that was already running
// must come through unharmed.
func withBystander(t *testing.T, test func(b *testbed.Broker), config agentlink.Config) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	config.Tools = append(config.Tools, g.Tool())
	b.NewNode("n", config)
	bystander := b.CallAsync("wait", `{"node_id":"n"}`)
	check.Receive(t, g.Started)
	test(b)
	g.Release()
	check.Receive(t, bystander).Text(t)
	check.Equal(t, "links", strings.Count(b.Log.String(), "node linked"), 1)
}

// sized answers with a result of exactly "size" bytes, and with the size of its arguments.
var sized = agentlink.Tool{Name: "sized",
	Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
		var size int
		_, _ = fmt.Sscanf(string(call.Arguments[:min(len(call.Arguments), 30)]), `{"size":%d`, &size)
		head := fmt.Sprintf(`{"content":[{"type":"text","text":"%d"}],"pad":"`, len(call.Arguments))
		return json.RawMessage(head + strings.Repeat("x", max(size-len(head)-2, 0)) + `"}`), nil
	}}

func TestRequestLimit(t *testing.T) {
	withBystander(t, func(b *testbed.Broker) {
		request := func(size int) string {
			body := testbed.ToolCall("1", "sized", `{"node_id":"n","pad":"%s"}`)
			return fmt.Sprintf(body, strings.Repeat("x", size-len(body)+2))
		}
		check.Contains(t, b.PostMCP(request(16<<20)).Body, `"text":"1677`)
		over := b.PostMCP(request(16<<20 + 1))
		check.Equal(t, "status", over.Status, 413)
		check.Contains(t, over.Body, "REQUEST_TOO_LARGE", "16777216")

		undeclared := must.Get(http.NewRequest(http.MethodPost, b.URL+"/mcp",
			io.MultiReader(strings.NewReader(request(16<<20+1)))))
		resp, err := b.RoundTrip(undeclared)
		must.Do(err)
		defer resp.Body.Close()
		check.Equal(t, "without a length", resp.StatusCode, 413)
	}, testbed.WithTools(sized))
}

func TestResultLimit(t *testing.T) {
	config := testbed.WithServers(mock.LegacyServer("s", mock.Definition("t")))
	config.Tools = []agentlink.Tool{sized}
	withBystander(t, func(b *testbed.Broker) {
		resp := b.PostMCP(testbed.ToolCall("1", "sized", fmt.Sprintf(`{"size":%d,"node_id":"n"}`, 32<<20)))
		check.Equal(t, "at the limit",
			len(strings.TrimSpace(resp.Body)), 32<<20+len(`{"jsonrpc":"2.0","id":1,"result":}`))
		b.Call("sized", fmt.Sprintf(`{"size":%d,"node_id":"n"}`, 32<<20+1)).Fails(t, "RESULT_TOO_LARGE", "The call ran",
			"33554432")

		b.AwaitTools("agentdock_context sized t wait")
		pid := b.Call("t", `{"node_id":"n","do":"pid"}`).Text(t)
		b.Call("t", fmt.Sprintf(`{"node_id":"n","do":"flood","with":"%d"}`, 33<<20)).Fails(t, "RESULT_TOO_LARGE")
		check.Equal(t, "the server lives on", b.Call("t", `{"node_id":"n","do":"pid"}`).Text(t), pid)
	}, config)
}

func TestTheBrokerHoldsANodeToTheResultLimit(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.ResultBytes = 1 << 10 })
	conn := must.Get(b.OpenLink(b.Pair("n", b.URL).Token, 1, "t"))
	called := b.CallAsync("t", `{"node_id":"n"}`)
	conn.Send(wire.Frame{
		Kind: wire.KindResult, ID: testbed.NextCall(conn), Payload: agentlink.Text(strings.Repeat("x", 1<<10)),
	})
	check.Receive(t, called).Fails(t, "RESULT_TOO_LARGE")
}

func nested(levels int) string { return strings.Repeat("[", levels) + strings.Repeat("]", levels) }

func TestNestingLimit(t *testing.T) {
	withBystander(t, func(b *testbed.Broker) {
		const envelope = 3 // the message, its params and its arguments
		b.Call("echo", `{"node_id":"n","a":`+nested(256-envelope)+`,"text":"`+nested(500)+`"}`).Text(t)
		for _, levels := range []int{257 - envelope, 1_000_000} {
			over := b.Call("echo", `{"node_id":"n","a":`+nested(levels)+`}`)
			check.Equal(t, "status", over.Status, 400)
			check.Contains(t, over.Body, "256 levels")
		}
		result := func(levels int) testbed.CallResult {
			return b.Call("mirror",
				`{"node_id":"n","result":`+must.Encode(`{"content":[{"text":"deep"}],"a":`+nested(levels-1)+`}`)+`}`)
		}
		result(256).Text(t)
		result(257).Fails(t, "256 levels")
	}, testbed.WithTools(mock.Echo, mock.Mirror))
}

func TestToolLimit(t *testing.T) {
	var config agentlink.Config
	for i := range 2_001 {
		config.Tools = append(config.Tools, mock.Renamed(mock.Echo, fmt.Sprintf("t%04d", i), true))
	}
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.ListedTools = 5000 })
	b.NewNode("n", config)
	check.Equal(t, "listed", len(b.ToolDefinitions()), 2_000+4)
	check.Contains(t, must.Encode(b.NodeInfo("n").Rejected), `"tool":"t2000"`, "more than 2000 tools")
	b.Call("t1999", `{"node_id":"n"}`).Text(t)
	check.Contains(t, b.Call("agentdock_context", "{}").Text(t), `"capabilities_omitted":1900`)
}

func TestCallLimit(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		g := mock.NewGate()
		b.NewNode("n", testbed.WithTools(g.Tool(), mock.Echo))
		b.NewNode("other", testbed.WithTools(mock.Echo))
		var calls []<-chan testbed.CallResult
		for i := range 256 {
			calls = append(calls, b.CallAsync("wait", fmt.Sprintf(`{"node_id":"n","i":%d}`, i)))
			check.Receive(t, g.Started)
		}
		b.Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_BUSY", "256", "did not run")
		b.Call("echo", `{"node_id":"other"}`).Text(t)
		g.Release()
		for i, call := range calls {
			check.Equal(t, "its own answer", check.Receive(t, call).Text(t), fmt.Sprintf(`{"i":%d}`, i))
		}
		b.Call("echo", `{"node_id":"n"}`).Text(t)
	})
}

func TestDownloadLimit(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, data := b.NewNodeWithFile(b.URL, "f", 3*testbed.StallSize) // a balancer's sockets buffer too
	link := b.Publish("f").URL
	var last *http.Response
	for range 16 {
		last = b.StallDownload(link) //nolint:bodyclose // at cleanup
	}
	over := b.Get(link)
	check.Equal(t, "status", over.Status, 429)
	check.Equal(t, "retry", over.Header.Get("Retry-After"), "5")
	check.Contains(t, over.Body, "16 downloads")
	check.Equal(t, "a running one", string(must.Get(io.ReadAll(last.Body))) == data[1:], true)
	check.Eventually(t, "a free slot", func() bool { return b.Get(link, "Range", "bytes=0-9").Status == 206 })
}
