package e2e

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
	"github.com/nexusd/nexusd/internal/wire"
)

// These tests use the default limits. In each, a call that was already running
// must come through unharmed.
func withBystander(t *testing.T, test func(w *world), config agentlink.Config) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	config.Tools = append(config.Tools, g.tool())
	w.newNode("n", config)
	bystander := w.callAsync("wait", `{"node_id":"n"}`)
	receive(t, g.started)
	test(w)
	g.release()
	receive(t, bystander).text(t)
	equal(t, "links", strings.Count(w.log.String(), "node linked"), 1)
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
	withBystander(t, func(w *world) {
		request := func(size int) string {
			body := toolCall("1", "sized", `{"node_id":"n","pad":"%s"}`)
			return fmt.Sprintf(body, strings.Repeat("x", size-len(body)+2))
		}
		contains(t, w.post(request(16<<20)).body, `"text":"1677`)
		over := w.post(request(16<<20 + 1))
		equal(t, "status", over.status, 413)
		contains(t, over.body, "REQUEST_TOO_LARGE", "16777216")

		undeclared := value(http.NewRequest(http.MethodPost, w.url+"/mcp",
			io.MultiReader(strings.NewReader(request(16<<20+1)))))
		resp, err := w.RoundTrip(undeclared)
		must(err)
		defer resp.Body.Close()
		equal(t, "without a length", resp.StatusCode, 413)
	}, serving(sized))
}

func TestResultLimit(t *testing.T) {
	config := attaching(legacy("s", definition("t")))
	config.Tools = []agentlink.Tool{sized}
	withBystander(t, func(w *world) {
		resp := w.post(toolCall("1", "sized", fmt.Sprintf(`{"size":%d,"node_id":"n"}`, 32<<20)))
		equal(t, "at the limit", len(strings.TrimSpace(resp.body)), 32<<20+len(`{"jsonrpc":"2.0","id":1,"result":}`))
		w.call("sized", fmt.Sprintf(`{"size":%d,"node_id":"n"}`, 32<<20+1)).fails(t, "RESULT_TOO_LARGE", "The call ran",
			"33554432")

		w.awaitNames("agentdock_context sized t wait")
		pid := w.call("t", `{"node_id":"n","do":"pid"}`).text(t)
		w.call("t", fmt.Sprintf(`{"node_id":"n","do":"flood","with":"%d"}`, 33<<20)).fails(t, "RESULT_TOO_LARGE")
		equal(t, "the server lives on", w.call("t", `{"node_id":"n","do":"pid"}`).text(t), pid)
	}, config)
}

func TestTheBrokerHoldsANodeToTheResultLimit(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Limits.ResultBytes = 1 << 10 })
	conn := value(w.link(w.pair("n", w.url).Token, 1, "t"))
	called := w.callAsync("t", `{"node_id":"n"}`)
	conn.Send(wire.Frame{
		Kind: wire.KindResult, ID: nextCall(conn), Payload: agentlink.Text(strings.Repeat("x", 1<<10)),
	})
	receive(t, called).fails(t, "RESULT_TOO_LARGE")
}

func nested(levels int) string { return strings.Repeat("[", levels) + strings.Repeat("]", levels) }

func TestNestingLimit(t *testing.T) {
	withBystander(t, func(w *world) {
		const envelope = 3 // the message, its params and its arguments
		w.call("echo", `{"node_id":"n","a":`+nested(256-envelope)+`,"text":"`+nested(500)+`"}`).text(t)
		for _, levels := range []int{257 - envelope, 1_000_000} {
			over := w.call("echo", `{"node_id":"n","a":`+nested(levels)+`}`)
			equal(t, "status", over.status, 400)
			contains(t, over.body, "256 levels")
		}
		result := func(levels int) outcome {
			return w.call("mirror",
				`{"node_id":"n","result":`+encode(`{"content":[{"text":"deep"}],"a":`+nested(levels-1)+`}`)+`}`)
		}
		result(256).text(t)
		result(257).fails(t, "256 levels")
	}, serving(echo, mirror))
}

func TestToolLimit(t *testing.T) {
	var config agentlink.Config
	for i := range 2_001 {
		config.Tools = append(config.Tools, renamed(echo, fmt.Sprintf("t%04d", i), true))
	}
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Limits.ListedTools = 5000 })
	w.newNode("n", config)
	equal(t, "listed", len(w.definitions()), 2_000+4)
	contains(t, encode(w.info("n").Rejected), `"tool":"t2000"`, "more than 2000 tools")
	w.call("t1999", `{"node_id":"n"}`).text(t)
	contains(t, w.call("agentdock_context", "{}").text(t), `"capabilities_omitted":1900`)
}

func TestCallLimit(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		g := newGate()
		w.newNode("n", serving(g.tool(), echo))
		w.newNode("other", serving(echo))
		var calls []<-chan outcome
		for i := range 256 {
			calls = append(calls, w.callAsync("wait", fmt.Sprintf(`{"node_id":"n","i":%d}`, i)))
			receive(t, g.started)
		}
		w.call("echo", `{"node_id":"n"}`).fails(t, "NODE_BUSY", "256", "did not run")
		w.call("echo", `{"node_id":"other"}`).text(t)
		g.release()
		for i, call := range calls {
			equal(t, "its own answer", receive(t, call).text(t), fmt.Sprintf(`{"i":%d}`, i))
		}
		w.call("echo", `{"node_id":"n"}`).text(t)
	})
}

func TestDownloadLimit(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	_, data := w.nodeWithFile(w.url, "f", stallSize)
	link := w.publish("f").URL
	var last *http.Response
	for range 16 {
		last = w.stall(link) //nolint:bodyclose // stall closes it
	}
	over := w.get(link)
	equal(t, "status", over.status, 429)
	equal(t, "retry", over.header.Get("Retry-After"), "5")
	contains(t, over.body, "16 downloads")
	equal(t, "a running one", string(value(io.ReadAll(last.Body))) == data[1:], true)
	eventually(t, "a free slot", func() bool { return w.get(link, "Range", "bytes=0-9").status == 206 })
}
