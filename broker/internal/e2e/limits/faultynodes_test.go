package limits

import (
	"context"
	"encoding/json"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestAnAgentDockThatFakesAParkedCallFailsOnlyThatCall(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	ad := b.NewAgentDock("dock")
	ad.Tools["task_manage"] = func(context.Context, string) any {
		return json.RawMessage(`{"resultType":"input_required","requestState":"agentlink-parked-x"}`)
	}
	ad.Connect()
	b.Call("task_manage", `{"node_id":"dock"}`).Fails(t, "INVALID_RESULT")
	b.Call("echo", `{"node_id":"dock"}`).Text(t)
	check.Lacks(t, b.Log.String(), "panic")
}

func liveHeap() int64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// This test measures the process's heap, so it runs alone.
func TestFramesThatANodeOnlyAnnouncesTakeNoMoreThanItsShare(t *testing.T) {
	b := testbed.NewBroker(t, smallMemory)
	token := b.Pair("n", b.URL).Token
	before := liveHeap()
	const (
		kindPing wire.Kind = 15
		kindPong wire.Kind = 16
	)
	for i := range 4 {
		l := openRawLink(b, token)
		if i == 0 {
			l.handshake("t")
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
	long := mock.Renamed(mock.Echo, "long", true)
	long.Description = strings.Repeat("x", 400<<10)
	b.NewNode("other", testbed.WithTools(long, mock.Renamed(long, "longer", true), mock.Renamed(long, "longest", true)))
	b.Call("long", `{"node_id":"other"}`).Text(t)
}

func TestAResultThatOutlastsItsCallKeepsItsReservationUntilItIsAborted(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, smallMemory)
	l := openRawLink(b, b.Pair("n", b.URL).Token)
	l.handshake("t")
	ctx, cancel := context.WithCancel(t.Context())
	called := testbed.Async(func() testbed.Response { return b.CallModern(ctx, "t", `{"node_id":"n"}`) })
	first := l.next(wire.KindCall)
	l.announce(wire.KindResult, first, 20<<20)
	leaveUnread(b.Client, "t", `{"node_id":"n"}`)
	second := l.next(wire.KindCall)
	l.announce(wire.KindResult, second, 20<<20)
	check.Equal(t, "held", l.next(wire.KindHold), second)
	cancel()
	check.Receive(t, called)
	check.Equal(t, "cancelled", l.next(wire.KindCancel), first)

	leaveUnread(b.Client, "t", `{"node_id":"n"}`)
	third := l.next(wire.KindCall)
	l.announce(wire.KindResult, third, 2<<20)
	check.Equal(t, "held behind the second, which still waits", l.next(wire.KindHold), third)
	l.send(kindAbort, first, nil)
	check.Equal(t, "asked for again", l.next(wire.KindResend)+l.next(wire.KindResend), second+third)
}

func TestListsOfTinyValuesAreRefusedBeforeTheyAreDecoded(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	many := func(value string) string { return "[" + strings.Repeat(value+",", 300_000) + value + "]" }
	token := b.Pair("n", b.URL).Token
	for _, hello := range []string{
		`"held":` + many("1"), `"manifest":{"Servers":` + many("{}") + `}`,
		`"manifest":{"servers":[{"tools":` + many("1") + `}]}`,
	} {
		conn := must.Get(b.DialLink(token))
		conn.Send(wire.Frame{
			Kind: wire.KindHello, Payload: []byte(`{"version":1,"boot":"b","manifest":{},` + hello + `}`),
		})
		frame, err := conn.Receive()
		if err == nil {
			t.Errorf("%.40s: got a frame of kind %d", hello, frame.Kind)
		}
	}
	ad := b.NewAgentDock("dock")
	ad.Hello["ui_resources"] = json.RawMessage(many("{}"))
	if _, err := ad.Dial(); err == nil {
		t.Error("an AgentDock with 300,000 views was linked")
	}

	b.NewNode("m", testbed.WithTools(mock.Mirror))
	b.Call("mirror", `{"node_id":"m","result":`+must.Encode(`{"content":`+many("1")+`}`)+`}`).Fails(t,
		"RESULT_TOO_LARGE", "262144 items")
	b.Call("fleet_call", `{"tool":"mirror","nodes":`+many(`""`)+`}`).Fails(t, "INVALID_ARGUMENT", "10000")
}

var errorID = regexp.MustCompile(`err_[0-9a-f]{12}`)

func TestAnInternalErrorsIDLeadsToItsCause(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewNode("n", testbed.WithTools(agentlink.Tool{Name: "boom",
		Handler: func(context.Context, *agentlink.Call) (json.RawMessage, error) {
			panic("boom")
		}}))
	logged := func(failed string, logs ...*check.Transcript) {
		t.Helper()
		id := errorID.FindString(failed)
		check.Contains(t, failed, "INTERNAL", "err_")
		for _, log := range logs {
			log.Await(t, id)
		}
	}
	logged(b.Call("boom", `{"node_id":"n"}`).Body, b.Log, n.Log)
	logged(b.Call("fleet_call", `{"tool":"boom","nodes":"n"}`).Body, b.Log, n.Log)
	b.Install(testbed.Alpha)
	logged(b.Call("alpha_do", `{"do":"panic"}`).Body, b.Log)

	// A failure that does not decode is an uncoded error in the broker.
	conn := must.Get(b.OpenLink(b.Pair("fake", b.URL).Token, 1, "t"))
	for _, call := range []func() string{
		func() string { return b.Call("t", `{"node_id":"fake"}`).Body },
		func() string { return b.CallModern(t.Context(), "t", `{"node_id":"fake"}`).Body },
		func() string { return b.Call("fleet_call", `{"tool":"t","nodes":"fake"}`).Body },
		func() string {
			return b.WithToken(testbed.APIToken).Do("POST", "/v1/tools/t/call", `{"node_id":"fake"}`).Body
		},
	} {
		called := testbed.Async(call)
		conn.Send(wire.Frame{Kind: wire.KindFailure, ID: testbed.NextCall(conn), Payload: mcp.Raw("[")})
		failed := check.Receive(t, called)
		logged(failed, b.Log)
		check.Contains(t, b.Log.String(), `unexpected end of JSON input","error_id":"`+errorID.FindString(failed))
	}
}
