package longwork

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestARecordedCallOutlivesRestartsAndRunsOnce(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		w := newWork()
		b.NewNode("n", w.config())
		handle := startHandle(b.Client)
		check.Receive(t, w.Started)
		w.steps <- 7
		for range 3 {
			b.Restart()
			b.AwaitOnline("n", true)
			check.Eventually(t, "the latest progress", func() bool {
				return strings.Contains(fetch(b.Client, handle, 0).Text(t),
					`"progress":{"progress":7,"message":"step 7"}`)
			})
		}
		b.Stop()
		w.Release() // it ends while there is no broker
		check.Receive(t, w.Finished)
		for range 2 {
			b.Start()
			check.Contains(t, fetch(b.Client, handle, 60).Text(t), marked, `"done":true`)
			b.Stop()
		}
		b.Start()
		w.ranOnce(t)
		check.Equal(t, "audit records of its end", len(b.AuditRecords("tool=wait")), 1)
		fetch(b.NamedToken("other"), handle, 0).Fails(t, "NOT_FOUND")
	}, recordSoon)
}

// loseCall starts a handle whose call its link swallows, and restarts the broker. The link returns at relay.Cut.
func loseCall(
	t *testing.T, w work, arguments string, prepare ...func(*testbed.Broker),
) (_ *testbed.Broker, _ *testbed.Relay, handle string) {
	b := testbed.NewBroker(t, recordSoon, func(c *broker.Config) { c.Timing.Silence = time.Hour })
	relay := b.NewRelay()
	b.Pair("n", relay.URL).Connect(w.config())
	for _, do := range prepare {
		do(b)
	}
	relay.Freeze()
	handle = handleIn(t, b.Call("fleet_call", `{"tool":"wait","arguments":`+arguments+`,"wait_seconds":0}`).Text(t))
	check.Eventually(t, "the call to be sent", func() bool {
		return strings.Contains(b.Get("/v1/audit?tool=wait", "Authorization", "Bearer "+testbed.APIToken).Body,
			"running")
	})
	b.Restart()
	check.Equal(t, "starts before the link returns", len(w.Started), 0)
	return b, relay, handle
}

func TestACallThatNeverArrivedIsSentByTheNextProcess(t *testing.T) {
	t.Parallel()
	w := newWork()
	b, relay, handle := loseCall(t, w, `{"mark":1}`)
	relay.Cut()
	check.Receive(t, w.Started)
	w.Release()
	check.Contains(t, fetch(b.Client, handle, 60).Text(t), marked)
	w.ranOnce(t)
}

func TestACallThatNeverArrivedIsNotSentToAToolThatIsHiddenNow(t *testing.T) {
	t.Parallel()
	w := newWork()
	w.Release()
	b, relay, handle := loseCall(t, w, `{"mark":1}`)
	b.Manage(http.MethodPatch, "/v1/tools/wait", map[string]bool{"hidden": true}, nil)
	relay.Cut()
	check.Contains(t, fetch(b.Client, handle, 60).Text(t), "UNKNOWN_TOOL")
	w.ranOnce(t)
}

func TestACallOnItsNodeIsNeverSaidNotToHaveRun(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	gate := mock.NewGate()
	nodes := []string{"a", "b", "c"}
	for _, name := range nodes {
		b.NewNode(name, testbed.WithTools(gate.Tool()))
	}
	handle := handleIn(t, b.Call("fleet_call",
		`{"tool":"wait","nodes":"*","wait_seconds":0,"arguments":{"a":"`+strings.Repeat("a", 900<<10)+`"}}`).Text(t))
	for range nodes {
		check.Receive(t, gate.Started)
	}
	b.Config.Limits.Memory = 128 << 20 // now the rows take turns at the memory for their arguments
	b.Restart()
	b.Restart()
	check.Contains(t, fetch(b.Client, handle, 0).Text(t), `"running":3`)
	cancelled := b.Call("fleet_result", fmt.Sprintf(`{"handle":%q,"cancel":true}`, handle)).Text(t)
	check.Equal(t, "rows that may have run", strings.Count(cancelled, "may have run"), len(nodes))
}

func TestTheRowsThatHadNotBegunRunAfterARestart(t *testing.T) {
	t.Parallel()
	const nodes, atOnce = 70, 64
	b := testbed.NewBroker(t, recordSoon)
	gate := mock.NewGate()
	for i := range nodes {
		b.NewNode(fmt.Sprint("n", i), testbed.WithTools(gate.Tool()))
	}
	handle := handleIn(t, b.Call("fleet_call", `{"tool":"wait","nodes":"*","wait_seconds":0}`).Text(t))
	for range atOnce {
		check.Receive(t, gate.Started)
	}
	b.Restart()
	gate.Release()
	check.Contains(t, fetch(b.Client, handle, 60).Text(t), fmt.Sprintf(`{"error":0,"ok":%d,"running":0}`, nodes))
	check.Equal(t, "starts after the restart", len(gate.Started), nodes-atOnce)
}

func TestAnUnrecordedCallOfADeadProcessIsCancelled(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon, func(c *broker.Config) { c.Timing.RecordAfter = time.Hour })
	w := newWork()
	b.NewNode("n", w.config())
	called := b.StartGatedCall(w.Gate)
	b.Restart()
	check.Receive(t, called).Fails(t, "OUTCOME_UNKNOWN")
	check.Receive(t, w.Cancelled)
	check.Equal(t, "jobs", len(list(b.Client)), 0)
}

func TestANodeThatIsAwayBeyondTheGraceStillDelivers(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon, func(c *broker.Config) { c.Timing.Grace = 50 * time.Millisecond })
	w, relay := newWork(), b.NewRelay()
	b.Pair("n", relay.URL).Connect(w.config())
	called := newSession(b.Client).startCall(waitCall)
	check.Receive(t, w.Started)
	w.steps <- 1
	called.Await(t, "step 1") // so the node has read the Keep too, unless it overtook
	b.Call("echo", "{}").Text(t)
	relay.Outage()
	called.Await(t, "Do not repeat it")
	check.Contains(t, called.String(), "OUTCOME_UNKNOWN")
	handle := handleIn(t, called.String())
	check.Contains(t, fetch(b.Client, handle, 0).Text(t), "The node is offline")
	b.Restart()
	check.Eventually(t, "the next process's grace to end", func() bool {
		return strings.Contains(fetch(b.Client, handle, 0).Text(t), "The node is offline")
	})
	w.Release()
	relay.Restore()
	check.Contains(t, fetch(b.Client, handle, 60).Text(t), marked)
	w.ranOnce(t)
}

func TestANodeKeepsACallOnlyAsLongAsItWasAsked(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon, func(c *broker.Config) {
		c.Timing.Grace, c.Timing.Keep = 20*time.Millisecond, 100*time.Millisecond
	})
	w, relay := newWork(), b.NewRelay()
	b.Pair("n", relay.URL).Connect(w.config())
	handle := startHandle(b.Client)
	check.Receive(t, w.Started)
	relay.Outage()
	check.Receive(t, w.Cancelled)
	check.Contains(t, fetch(b.Client, handle, 60).Text(t), "OUTCOME_UNKNOWN")
}

func TestWhatEndsARecordedCall(t *testing.T) {
	t.Parallel()
	cancel := func(b *testbed.Broker, handle string) {
		check.Contains(b.T, b.Call("fleet_result", fmt.Sprintf(`{"handle":%q,"cancel":true}`, handle)).Text(b.T),
			"CANCELLED")
	}
	for name, end := range map[string]func(*testbed.Broker, *testbed.Relay, string){
		"a cancel": func(b *testbed.Broker, _ *testbed.Relay, handle string) { cancel(b, handle) },
		"a cancel while the node is away": func(b *testbed.Broker, relay *testbed.Relay, handle string) {
			relay.Outage()
			cancel(b, handle)
			b.Restart()
			relay.Restore()
		},
		"a revocation": func(b *testbed.Broker, _ *testbed.Relay, _ string) {
			b.Manage(http.MethodDelete, "/v1/tokens/everything", nil, nil)
		},
		"a narrowed scope": func(b *testbed.Broker, _ *testbed.Relay, handle string) {
			b.Manage(http.MethodPatch, "/v1/tokens/everything", map[string]bool{"read_only": true}, nil)
			check.Contains(b.T, fetch(b.Client, handle, 60).Text(b.T), "FORBIDDEN")
		},
		"a disabled node": func(b *testbed.Broker, _ *testbed.Relay, _ string) {
			b.ChangeNode("n", fleet.Change{Enabled: new(false)})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := testbed.NewBroker(t, recordSoon)
			w, relay := newWork(), b.NewRelay()
			n := b.Pair("n", relay.URL).Connect(w.config())
			handle := startHandle(b.Client)
			check.Receive(t, w.Started)
			b.Restart()
			n.AwaitLink("tcp")
			b.Call("echo", "{}").Text(t)
			end(b, relay, handle)
			check.Receive(t, w.Cancelled)
			check.Equal(t, "further starts", len(w.Started), 0)
		})
	}
}

func TestAModernClientsClosingIsACancel(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	b.NewNode("n", w.config())
	ctx, closeResponse := context.WithCancel(t.Context())
	called := testbed.Async(func() testbed.Response { return b.CallModern(ctx, "wait", "{}") })
	awaitListed(b.Client, "running")
	closeResponse()
	check.Receive(t, called)
	check.Receive(t, w.Cancelled)
	check.Eventually(t, "no job", func() bool { return len(list(b.Client)) == 0 })
}

func TestAClientThatCannotResumeIsToldTheHandleAtAStop(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	b.NewNode("n", w.config())
	called := testbed.Async(func() testbed.Response { return b.CallModern(t.Context(), "wait", `{"mark":1}`) })
	check.Receive(t, w.Started)
	handle := awaitListed(b.Client, "running")
	b.Restart()
	check.Contains(t, check.Receive(t, called).Body, "OUTCOME_UNKNOWN", handle)
	w.Release()
	check.Contains(t, fetch(b.Client, handle, 60).Text(t), marked)
}

func TestARestartedAgentlinkLeavesTheOutcomeUnknown(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, recordSoon)
	w := newWork()
	n := b.NewNode("n", w.config())
	handle := startHandle(b.Client)
	check.Receive(t, w.Started)
	b.Stop()
	n.Stop()
	b.Start()
	n.Connect(w.config())
	check.Contains(t, fetch(b.Client, handle, 60).Text(t), "OUTCOME_UNKNOWN", "restarted")
	check.Equal(t, "further starts", len(w.Started), 0)
}
