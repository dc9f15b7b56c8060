package e2e

import (
	"context"
	"encoding/json"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestAnAgentDockThatFakesAParkedCallFailsOnlyThatCall(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	d := w.newDock("dock")
	d.tools["task_manage"] = func(context.Context, string) any {
		return json.RawMessage(`{"resultType":"input_required","requestState":"agentlink-parked-x"}`)
	}
	d.connect()
	w.call("task_manage", `{"node_id":"dock"}`).fails(t, "INVALID_RESULT")
	w.call("echo", `{"node_id":"dock"}`).text(t)
	lacks(t, w.log.String(), "panic")
}

func liveHeap() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// This test measures the process's heap, so it runs alone.
func TestFramesThatANodeOnlyAnnouncesTakeNoMoreThanItsShare(t *testing.T) {
	w := newWorld(t, smallMemory)
	token, before := w.pair("n", w.url).Token, liveHeap()
	const kindPing, kindPong wire.Kind = 15, 16
	for i := range 4 {
		l := w.openRawLink(token)
		if i == 0 {
			l.greet("t")
		}
		for id, kind := range []wire.Kind{wire.KindResult, wire.KindNotice, wire.KindGoodbye} {
			l.announce(kind, uint64(id+1), 32<<20)
		}
		if i > 0 {
			l.announce(wire.KindHello, 0, 16<<20)
			l.next(wire.KindGoodbye)
			continue
		}
		l.announce(wire.KindManifest, 0, 16<<20)
		l.send(kindPing, 1, nil)
		l.next(kindPong)
	}
	if grown := liveHeap() - before; grown > 24<<20 {
		t.Fatalf("the heap has grown by %d MiB", grown>>20)
	}
	long := renamed(echo, "long", true)
	long.Description = strings.Repeat("x", 400<<10)
	w.newNode("other", serving(long, renamed(long, "longer", true), renamed(long, "longest", true)))
	w.call("long", `{"node_id":"other"}`).text(t)
}

func TestAResultThatOutlastsItsCallKeepsItsRoomUntilItIsWithdrawn(t *testing.T) {
	t.Parallel()
	w := newWorld(t, smallMemory)
	l := w.openRawLink(w.pair("n", w.url).Token)
	l.greet("t")
	ctx, cancel := context.WithCancel(t.Context())
	called := async(func() response { return w.callModern(ctx, "t", `{"node_id":"n"}`) })
	first := l.next(wire.KindCall)
	l.announce(wire.KindResult, first, 20<<20)
	w.leaveUnread("t", `{"node_id":"n"}`)
	second := l.next(wire.KindCall)
	l.announce(wire.KindResult, second, 20<<20)
	equal(t, "held", l.next(wire.KindHold), second)
	cancel()
	receive(t, called)
	equal(t, "cancelled", l.next(wire.KindCancel), first)

	w.leaveUnread("t", `{"node_id":"n"}`)
	third := l.next(wire.KindCall)
	l.announce(wire.KindResult, third, 2<<20)
	equal(t, "held behind the second, which still waits", l.next(wire.KindHold), third)
	l.send(kindAbort, first, nil)
	equal(t, "asked for again", l.next(wire.KindResend)+l.next(wire.KindResend), second+third)
}

func TestListsOfTinyValuesAreRefusedBeforeTheyAreDecoded(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	many := func(value string) string { return "[" + strings.Repeat(value+",", 300_000) + value + "]" }
	token := w.pair("n", w.url).Token
	for _, hello := range []string{
		`"held":` + many("1"), `"manifest":{"Servers":` + many("{}") + `}`,
		`"manifest":{"servers":[{"tools":` + many("1") + `}]}`,
	} {
		conn := value(w.dial(token))
		conn.Send(wire.Frame{
			Kind: wire.KindHello, Payload: []byte(`{"version":1,"boot":"b","manifest":{},` + hello + `}`),
		})
		if frame, err := conn.Receive(); err == nil {
			t.Errorf("%.40s: got a frame of kind %d", hello, frame.Kind)
		}
	}
	d := w.newDock("dock")
	d.hello["ui_resources"] = json.RawMessage(many("{}"))
	if _, err := d.dial(); err == nil {
		t.Error("an AgentDock with 300,000 views was linked")
	}

	w.newNode("m", serving(mirror))
	w.call("mirror", `{"node_id":"m","result":`+encode(`{"content":`+many("1")+`}`)+`}`).fails(t, "RESULT_TOO_LARGE",
		"262144 items")
	w.call("fleet_call", `{"tool":"mirror","nodes":`+many(`""`)+`}`).fails(t, "INVALID_ARGUMENT", "10000")
}

var errorID = regexp.MustCompile(`err_[0-9a-f]{12}`)

func TestAnInternalErrorsIDLeadsToItsCause(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.newNode("n", serving(agentlink.Tool{Name: "boom",
		Handler: func(context.Context, *agentlink.Call) (json.RawMessage, error) {
			panic("boom")
		}}))
	logged := func(failed string, logs ...*transcript) {
		t.Helper()
		id := errorID.FindString(failed)
		contains(t, failed, "INTERNAL", "err_")
		for _, log := range logs {
			log.await(t, id)
		}
	}
	logged(w.call("boom", `{"node_id":"n"}`).body, w.log, n.log)
	logged(w.call("fleet_call", `{"tool":"boom","nodes":"n"}`).body, w.log, n.log)
	w.mustInstall(alpha)
	logged(w.call("alpha_do", `{"do":"panic"}`).body, w.log)

	// A failure that does not decode is an uncoded error in the broker.
	conn := value(w.link(w.pair("fake", w.url).Token, 1, "t"))
	for _, call := range []func() string{
		func() string { return w.call("t", `{"node_id":"fake"}`).body },
		func() string { return w.callModern(t.Context(), "t", `{"node_id":"fake"}`).body },
		func() string { return w.call("fleet_call", `{"tool":"t","nodes":"fake"}`).body },
		func() string { return w.as(apiToken).do("POST", "/v1/tools/t/call", `{"node_id":"fake"}`).body },
	} {
		called := async(call)
		conn.Send(wire.Frame{Kind: wire.KindFailure, ID: nextCall(conn), Payload: mcp.Raw("[")})
		failed := receive(t, called)
		logged(failed, w.log)
		contains(t, w.log.String(), `unexpected end of JSON input","error_id":"`+errorID.FindString(failed))
	}
}
