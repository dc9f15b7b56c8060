package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// newNodeBehindRelay returns a node with a gate and echo, on a network that can be broken.
func newNodeBehindRelay(b *testbed.Broker) (*testbed.Node, *testbed.Relay, *mock.Gate) {
	r := b.NewRelay()
	g := mock.NewGate()
	return b.Pair("n", r.URL).Connect(testbed.WithTools(g.Tool(), mock.Echo)), r, g
}

func awaitLoss(b *testbed.Broker, r *testbed.Relay) {
	losses := strings.Count(b.Log.String(), "link was lost")
	r.Outage()
	check.Eventually(b.T, "the broker to notice", func() bool {
		return strings.Count(b.Log.String(), "link was lost") > losses
	})
}

func TestACallOutlivesItsLink(t *testing.T) {
	for name, fault := range map[string]func(*testbed.Broker, *testbed.Relay, *mock.Gate){
		"still running on the new link": func(b *testbed.Broker, r *testbed.Relay, g *mock.Gate) {
			r.Cut()
			b.Call("echo", `{"node_id":"n"}`).Text(b.T)
			g.Release()
		},
		"finished during the outage": func(b *testbed.Broker, r *testbed.Relay, g *mock.Gate) {
			awaitLoss(b, r)
			g.Release()
			check.Receive(b.T, g.Finished)
			r.Restore()
		},
		"result lost on the way": func(_ *testbed.Broker, r *testbed.Relay, g *mock.Gate) {
			r.MuteNode()
			g.Release()
		},
		"link dies silently": func(_ *testbed.Broker, r *testbed.Relay, g *mock.Gate) {
			r.Freeze()
			g.Release()
		},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
				_, r, g := newNodeBehindRelay(b)
				called := b.StartGatedCall(g)
				fault(b, r, g)
				check.Equal(t, "result", check.Receive(t, called).Text(t), `{"mark":1}`)
				check.Equal(t, "further runs", len(g.Started), 0)
			}, testbed.FastHeartbeat)
		})
	}
}

func TestACallThatNeverArrivedIsSentOnReturn(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		_, r, g := newNodeBehindRelay(b)
		g.Release()
		r.Down.Store(true)
		r.Freeze()
		swallowed := b.CallAsync("wait", `{"node_id":"n","pad":"`+strings.Repeat("x", 100_000)+`"}`)
		b.AwaitOnline("n", false) // online is not claimed for a link that has gone quiet
		b.Log.Await(t, "link was lost")
		queued := b.CallAsync("wait", `{"node_id":"n"}`)
		r.Restore()
		check.Equal(t, "swallowed", len(check.Receive(t, swallowed).Text(t)), 100_010)
		check.Equal(t, "queued", check.Receive(t, queued).Text(t), "{}")
		check.Equal(t, "runs", len(g.Started), 2)
	}, testbed.FastHeartbeat)
}

func TestACancelDuringAnOutageIsDeliveredOnReturn(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		_, r, g := newNodeBehindRelay(b)
		ctx, cancel := context.WithCancel(t.Context())
		called := testbed.Async(func() testbed.Response { return b.CallModern(ctx, "wait", `{"node_id":"n"}`) })
		check.Receive(t, g.Started)
		awaitLoss(b, r)
		cancel()
		check.Receive(t, called)
		check.Eventually(t, "the broker to cancel", func() bool { return len(b.AuditRecords("tool=wait")) == 1 })
		check.Equal(t, "cancelled before the return", len(g.Cancelled), 0)
		r.Restore()
		check.Receive(t, g.Cancelled)
	}, testbed.FastHeartbeat)
}

func TestPastTheGraceTheCallerLearnsWhetherItMayHaveRun(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		_, r, g := newNodeBehindRelay(b)
		called := b.StartGatedCall(g)
		awaitLoss(b, r)
		b.Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_OFFLINE", "did not reach it")
		check.Receive(t, called).Fails(t, "OUTCOME_UNKNOWN", "may have run")
		check.Receive(t, g.Cancelled) // the node gives up by itself
		r.Restore()
		b.AwaitOnline("n", true)
		b.Call("echo", `{"node_id":"n"}`).Text(t)
		check.Equal(t, "further runs", len(g.Started), 0)
	}, testbed.FastHeartbeat, func(c *broker.Config) {
		c.Timing.Grace = time.Second
		c.Timing.ReconnectWait = 50 * time.Millisecond
	})
}

// The node's grace can end while the broker has not even noticed the loss.
func TestACallThatTheNodeGaveUpIsNotRunAgain(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.Grace = 100 * time.Millisecond })
	_, r, g := newNodeBehindRelay(b)
	called := b.StartGatedCall(g)
	r.Down.Store(true)
	r.Freeze()
	r.Each(func(f *testbed.Flow) { _ = f.Conns[0].Close() }) // only the node's side
	check.Receive(t, g.Cancelled)
	r.Restore()
	check.Receive(t, called).Fails(t, "OUTCOME_UNKNOWN", "stopped the call")
	check.Equal(t, "further runs", len(g.Started), 0)
}

func TestAfterTheNodeRestartedTheOutcomeIsUnknown(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		n, r, g := newNodeBehindRelay(b)
		called := b.StartGatedCall(g)
		awaitLoss(b, r)
		n.Log.Await(t, map[string]string{"tcp": "no link to the broker", "quic": "linked"}[b.Transport])
		n.Stop()
		r.Restore()
		n.Start(n.Config)
		check.Receive(t, called).Fails(t, "OUTCOME_UNKNOWN", "restarted", "may have run")
		check.Equal(t, "further runs", len(g.Started), 0)
	}, testbed.FastHeartbeat)
}

func TestUndeliveredResultsAreBounded(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		_, r, g := newNodeBehindRelay(b)
		var calls []<-chan testbed.CallResult
		for range 5 {
			calls = append(calls, b.CallAsync("wait", `{"node_id":"n","pad":"`+strings.Repeat("x", 90_000)+`"}`))
			check.Receive(t, g.Started)
		}
		awaitLoss(b, r)
		g.Release()
		for range calls {
			check.Receive(t, g.Finished)
		}
		r.Restore()
		kept := 0
		for _, call := range calls {
			if o := check.Receive(t, call); o.Succeeded() {
				kept++
			} else {
				o.Fails(t, "RESULT_LOST", "The call ran")
			}
		}
		check.Equal(t, "kept", kept, 2)
		check.Equal(t, "further runs", len(g.Started), 0)
	}, testbed.FastHeartbeat, func(c *broker.Config) { c.Limits.ResultBytes = 100_000 })
}

func TestADownloadContinuesOnTheNextLink(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		r := b.NewRelay()
		_, data := b.NewNodeWithFile(r.URL, "f", testbed.StallSize)
		link := b.Publish("f").URL
		resp := b.StallDownload(link)
		awaitLoss(b, r)
		rest := testbed.Async(func() string {
			received, _ := io.ReadAll(resp.Body) // a panic here would hide why the test has ended
			return string(received)
		})
		check.Equal(t, "a new download meanwhile", b.Get(link).Status, 503)
		time.Sleep(5 * b.Config.Timing.ReconnectWait) // that limit is for new requests only
		r.Restore()
		check.Equal(t, "the rest", check.Receive(t, rest) == data[1:], true)
	}, testbed.FastHeartbeat, func(c *broker.Config) { c.Timing.ReconnectWait = 200 * time.Millisecond })
}

func TestALargeFileUsesLanesAndOutlivesThem(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, testbed.FastHeartbeat, func(c *broker.Config) { c.Timing.Silence = 5 * time.Second })
	r := b.NewRelay()
	n, data := b.NewNodeWithFile(r.URL, "f", testbed.StallSize)
	link := b.Publish("f").URL
	b.Get(link).Equals(t, 200, data)
	check.Eventually(t, "the lanes", func() bool { return len(r.LiveFlows()) == 1+wire.MaxLanes })
	lanes := r.LiveFlows()[1:]
	lanes[0].Close()
	lanes[1].Dead.Store(true)
	b.Get(link).Equals(t, 200, data)
	check.Equal(t, "links", strings.Count(b.Log.String(), "node linked"), 1)

	stray := must.Get(b.DialLink(n.Token))
	stray.Send(wire.Frame{
		Kind: wire.KindHello, Payload: []byte(`{"version":1,"boot":"another","generation":1,"lane":true}`),
	})
	_, err := stray.Receive()
	check.Equal(t, "a lane of another process is closed", err != nil, true)
	n.Stop()
	check.Eventually(t, "the lanes to close with their link", func() bool { return len(r.LiveFlows()) == 0 })
}

func TestABrokerRestartCancelsOrphansAndTheNodeReturns(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		_, _, g := newNodeBehindRelay(b)
		called := b.StartGatedCall(g)
		b.Stop()
		check.Receive(t, called).Fails(t, "OUTCOME_UNKNOWN", "the broker stopped")
		b.Start()
		// This call waits for the node, and reuses the orphan's id.
		check.Equal(t, "result", b.Call("echo", `{"node_id":"n"}`).Text(t), "{}")
		check.Receive(t, g.Cancelled)
	}, testbed.FastHeartbeat)
}

func TestAStoppingNodeFinishesItsCallsAndIsOfflineAtOnce(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		n, _, g := newNodeBehindRelay(b)
		called := b.StartGatedCall(g)
		stopped := testbed.Async(func() bool {
			n.Stop()
			return true
		})
		check.Eventually(t, "new calls to be refused", func() bool {
			return strings.Contains(b.Call("echo", `{"node_id":"n"}`).Body, "shutting down")
		})
		g.Release()
		check.Receive(t, called).Text(t)
		check.Receive(t, stopped)
		// Had it not said goodbye, each of these would wait for an hour.
		b.Log.Await(t, "said goodbye")
		b.Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_OFFLINE")
		b.Restart()
		b.Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_OFFLINE")
	}, testbed.FastHeartbeat)
}

func TestTwoProcessesWithOneIdentityAreReported(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		first := b.NewNode("n", testbed.WithTools(mock.Echo))
		second := *first
		second.Log = check.NewTranscript(t, "copy")
		second.Start(testbed.WithTools(mock.Mirror))
		second.Log.Await(t, "DUPLICATE_IDENTITY")
		check.Contains(t, b.NodeInfo("n").Warning, "share this node's identity")
		check.Contains(t, b.Log.String(), "DUPLICATE_IDENTITY")
		b.Call("echo", `{"node_id":"n"}`).Text(t)
		check.Equal(t, "links", strings.Count(b.Log.String(), "node linked"), 1)
		check.Equal(t, "tools", b.ToolNames(), "agentdock_context echo")
	})
}

func TestQUICFallsBackToTCPAndComesBack(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Transport = "quic"
	r := b.NewRelay()
	g := mock.NewGate()
	r.UDPDown.Store(true)
	n := b.Pair("n", r.URL).Start(testbed.WithTools(g.Tool()))
	n.AwaitLink("tcp")
	called := b.StartGatedCall(g)
	r.UDPDown.Store(false)
	n.AwaitLink("quic")
	r.UDPDown.Store(true)
	n.AwaitLink("tcp")
	check.Lacks(t, b.Log.String(), "went silent", "timeout") // it did not wait for the heartbeat
	g.Release()
	check.Receive(t, called).Text(t)
	check.Equal(t, "further runs", len(g.Started), 0)
}

func TestAFirewallThatPassesOnlyQUICsHandshakeLeadsToTCP(t *testing.T) {
	t.Parallel()
	for _, packets := range []int32{5, 7, 12} {
		b := testbed.NewBroker(t)
		b.Transport = "quic"
		r := b.NewRelay()
		r.UDPAllowance.Store(packets)
		b.Pair("n", r.URL).Start(testbed.WithTools(mock.Echo))
		check.Eventually(t, "a call over TCP", func() bool {
			return b.NodeInfo("n").Transport == "tcp" && b.Call("echo", `{"node_id":"n"}`).Succeeded()
		})
	}
}

func TestDisablingOrRemovingClosesTheLinkAtOnce(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		n, _, g := newNodeBehindRelay(b)
		called := b.StartGatedCall(g)
		b.ChangeNode("n", fleet.Change{Enabled: new(false)})
		check.Equal(t, "online", b.NodeInfo("n").Online, false)
		check.Equal(t, "tools", b.ToolNames(), "agentdock_context")
		check.Receive(t, called).Fails(t, "OUTCOME_UNKNOWN", "disconnected")
		check.Receive(t, g.Cancelled)
		n.Log.Await(t, "NODE_DISABLED")

		b.ChangeNode("n", fleet.Change{Enabled: new(true)})
		b.AwaitOnline("n", true)
		b.Manage(http.MethodDelete, "/v1/nodes/n", nil, nil)
		n.Log.Await(t, "Pair it again")
		_, err := b.OpenLink(n.Token, 1)
		check.Equal(t, "its token", fault.Is(err, fault.Unauthorized), true)
	})
}

func TestDisablingClosesALinkDuringItsHandshake(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		conn := must.Get(b.DialLink(b.Pair("n", b.URL).Token))
		ended := testbed.Async(func() error {
			_, err := conn.Receive()
			return err
		})
		check.Equal(t, "authenticated, with no hello yet", conn.RespondsWithin(check.Timeout), true)
		b.ChangeNode("n", fleet.Change{Enabled: new(false)})
		check.Equal(t, "goodbye", fault.Is(check.Receive(t, ended), fault.NodeDisabled), true)
	})
}

func TestBadHellosAreRefused(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		token := b.Pair("n", b.URL).Token
		check.Contains(t, fmt.Sprint(testbed.SendHello(must.Get(b.DialLink(token)), wire.Version+1, 1)),
			"VERSION_MISMATCH", "Upgrade nexusd")
		b.Log.Await(t, "VERSION_MISMATCH")

		current := must.Get(b.OpenLink(token, 2, "t"))
		_, err := b.OpenLink(token, 1, "stale")
		check.Equal(t, "a delayed hello is fenced", err != nil, true)
		check.Equal(t, "tools", b.ToolNames(), "agentdock_context t")

		current.Send(wire.Frame{Kind: wire.KindWelcome})
		_, err = current.Receive()
		check.Equal(t, "a wrong frame ends the link", err != nil && !errors.Is(err, wire.ErrSilent), true)
		b.Log.Await(t, "protocol violation")
	})
}
