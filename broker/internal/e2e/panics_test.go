package e2e

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// The broker's logger stands in for a bug: it panics once, at a chosen message, on whichever goroutine logs that.
func TestAPanicEndsOnlyTheLinkOrRequestThatRaisedIt(t *testing.T) {
	t.Parallel()
	var fatal atomic.Value
	w, g := newWorld(t, func(c *broker.Config) {
		c.Log = c.Log.Hook(zerolog.HookFunc(func(_ *zerolog.Event, _ zerolog.Level, message string) {
			if fatal.CompareAndSwap(message, "") {
				panic("a bug")
			}
		}))
	}), newGate()
	w.newNode("bystander", serving(g.tool()))
	bystander := w.callAsync("wait", `{"node_id":"bystander"}`)
	receive(t, g.started)
	panics := 0
	crashing := func(message string, work func()) {
		t.Helper()
		fatal.Store(message)
		work()
		panics++
		eventually(t, "a panic at "+message, func() bool {
			return strings.Count(w.log.String(), `"panic":"string"`) == panics
		})
	}

	n := w.pair("n", w.url)
	crashing("node linked", func() { n.launch(serving(echo)) })
	eventually(t, "its next link", func() bool { return w.call("echo", `{"node_id":"n"}`).succeeded() })

	conn := value(w.link(w.pair("fake", w.url).Token, 1, "t"))
	crashing("tool set aside", func() {
		conn.Send(wire.Frame{
			Kind:    wire.KindManifest,
			Payload: mcp.Raw(`{"servers":[{"name":"fake","tools":[` + definition("t") + `,1]}]}`),
		})
	})
	w.awaitOnline("fake", false)

	d := w.newDock("dock")
	d.tools[""] = d.tools["echo"]
	crashing("tool set aside", func() { _, _ = d.dial() })
	d.connect()
	w.call("echo", `{"node_id":"dock"}`).text(t)

	crashing("node paired", func() {
		body := encode(wire.PairRequest{Code: w.newCode().Code, DeviceID: "device_0123456789", Name: "late"})
		resp := w.as("").do(http.MethodPost, wire.PairPath, body)
		equal(t, "status", resp.status, http.StatusInternalServerError)
		contains(t, w.log.String(), `"error_id":"`+errorID.FindString(resp.body)+`"`)
	})

	// An answer that does not decode is logged while its call is answered, here on a batch's own goroutine.
	conn = value(w.link(w.pair("garbled", w.url).Token, 1, "u"))
	crashing("internal error", func() {
		batch := async(func() response {
			return w.post("[" + toolCall("1", "u", `{"node_id":"garbled"}`) + "," + toolCall("2", "echo",
				`{"node_id":"n","a":1}`) + "]")
		})
		conn.Send(wire.Frame{Kind: wire.KindFailure, ID: nextCall(conn), Payload: mcp.Raw("[")})
		contains(t, receive(t, batch).body, "INTERNAL: Something crashed", string(agentlink.Text(`{"a":1}`)))
	})

	g.release()
	receive(t, bystander).text(t)
	lacks(t, w.log.String(), "a bug")
}
