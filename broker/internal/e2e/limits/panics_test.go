package limits

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// The broker's logger stands in for a bug: it panics once, at a chosen message, on whichever goroutine logs that.
func TestAPanicEndsOnlyTheLinkOrRequestThatRaisedIt(t *testing.T) {
	t.Parallel()
	var fatal atomic.Value
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.Log = c.Log.Hook(zerolog.HookFunc(func(_ *zerolog.Event, _ zerolog.Level, message string) {
			if fatal.CompareAndSwap(message, "") {
				panic("a bug")
			}
		}))
	})
	g := mock.NewGate()
	b.NewNode("bystander", testbed.WithTools(g.Tool()))
	bystander := b.CallAsync("wait", `{"node_id":"bystander"}`)
	check.Receive(t, g.Started)
	panics := 0
	crashing := func(message string, work func()) {
		t.Helper()
		fatal.Store(message)
		work()
		panics++
		check.Eventually(t, "a panic at "+message, func() bool {
			return strings.Count(b.Log.String(), `"panic":"string"`) == panics
		})
	}

	n := b.Pair("n", b.URL)
	crashing("node linked", func() { n.Start(testbed.WithTools(mock.Echo)) })
	check.Eventually(t, "its next link", func() bool { return b.Call("echo", `{"node_id":"n"}`).Succeeded() })

	conn := must.Get(b.OpenLink(b.Pair("fake", b.URL).Token, 1, "t"))
	crashing("tool set aside", func() {
		conn.Send(wire.Frame{
			Kind:    wire.KindManifest,
			Payload: mcp.Raw(`{"servers":[{"name":"fake","tools":[` + mock.Definition("t") + `,1]}]}`),
		})
	})
	b.AwaitOnline("fake", false)

	ad := b.NewAgentDock("dock")
	ad.Tools[""] = ad.Tools["echo"]
	crashing("tool set aside", func() { _, _ = ad.Dial() })
	ad.Connect()
	b.Call("echo", `{"node_id":"dock"}`).Text(t)

	crashing("node paired", func() {
		body := must.Encode(
			wire.PairRequest{Code: b.NewPairingCode().Code, DeviceID: "device_0123456789", Name: "late"})
		resp := b.WithToken("").Do(http.MethodPost, wire.PairPath, body)
		check.Equal(t, "status", resp.Status, http.StatusInternalServerError)
		check.Contains(t, b.Log.String(), `"error_id":"`+errorID.FindString(resp.Body)+`"`)
	})

	// An answer that does not decode is logged while its call is answered, here on a batch's own goroutine.
	conn = must.Get(b.OpenLink(b.Pair("garbled", b.URL).Token, 1, "u"))
	crashing("internal error", func() {
		batch := testbed.Async(func() testbed.Response {
			return b.PostMCP("[" + testbed.ToolCall("1", "u", `{"node_id":"garbled"}`) +
				"," + testbed.ToolCall("2", "echo", `{"node_id":"n","a":1}`) + "]")
		})
		conn.Send(wire.Frame{Kind: wire.KindFailure, ID: testbed.NextCall(conn), Payload: mcp.Raw("[")})
		check.Contains(t, check.Receive(t, batch).Body,
			"INTERNAL: Something crashed", string(agentlink.Text(`{"a":1}`)))
	})

	g.Release()
	check.Receive(t, bystander).Text(t)
	check.Lacks(t, b.Log.String(), "a bug")
}
