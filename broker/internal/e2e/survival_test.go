package e2e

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
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// quickToNotice shortens the heartbeat, and waits for ever for a node's return.
func quickToNotice(c *broker.Config) {
	c.Timing.Heartbeat, c.Timing.Silence = 200*time.Millisecond, 1500*time.Millisecond
	c.Timing.Grace, c.Timing.ReconnectWait = time.Hour, time.Hour
}

// behindRelay returns a node with a gate and echo, on a network that can be broken.
func (w *world) behindRelay() (*node, *relay, *gate) {
	r, g := w.newRelay(), newGate()
	return w.pair("n", r.url).serve(serving(g.tool(), echo)), r, g
}

func (w *world) startWait(g *gate) <-chan outcome {
	called := w.callAsync("wait", `{"node_id":"n","mark":1}`)
	receive(w.t, g.started)
	return called
}

func (w *world) awaitLoss(r *relay) {
	losses := strings.Count(w.log.String(), "link was lost")
	r.outage()
	eventually(w.t, "the broker to notice", func() bool {
		return strings.Count(w.log.String(), "link was lost") > losses
	})
}

func TestACallOutlivesItsLink(t *testing.T) {
	for name, fault := range map[string]func(*world, *relay, *gate){
		"still running on the new link": func(w *world, r *relay, g *gate) {
			r.cut()
			w.call("echo", `{"node_id":"n"}`).text(w.t)
			g.release()
		},
		"finished during the outage": func(w *world, r *relay, g *gate) {
			w.awaitLoss(r)
			g.release()
			receive(w.t, g.finished)
			r.restore()
		},
		"result lost on the way": func(_ *world, r *relay, g *gate) {
			r.muteNode()
			g.release()
		},
		"link dies silently": func(_ *world, r *relay, g *gate) {
			r.freeze()
			g.release()
		},
	} {
		t.Run(name, func(t *testing.T) {
			overEachTransport(t, func(t *testing.T, w *world) {
				_, r, g := w.behindRelay()
				called := w.startWait(g)
				fault(w, r, g)
				equal(t, "result", receive(t, called).text(t), `{"mark":1}`)
				equal(t, "further runs", len(g.started), 0)
			}, quickToNotice)
		})
	}
}

func TestACallThatNeverArrivedIsSentOnReturn(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		_, r, g := w.behindRelay()
		g.release()
		r.down.Store(true)
		r.freeze()
		swallowed := w.callAsync("wait", `{"node_id":"n","pad":"`+strings.Repeat("x", 100_000)+`"}`)
		w.awaitOnline("n", false) // online is not claimed for a link that has gone quiet
		w.log.await(t, "link was lost")
		queued := w.callAsync("wait", `{"node_id":"n"}`)
		r.restore()
		equal(t, "swallowed", len(receive(t, swallowed).text(t)), 100_010)
		equal(t, "queued", receive(t, queued).text(t), "{}")
		equal(t, "runs", len(g.started), 2)
	}, quickToNotice)
}

func TestACancelDuringAnOutageIsDeliveredOnReturn(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		_, r, g := w.behindRelay()
		ctx, cancel := context.WithCancel(t.Context())
		called := async(func() response { return w.callModern(ctx, "wait", `{"node_id":"n"}`) })
		receive(t, g.started)
		w.awaitLoss(r)
		cancel()
		receive(t, called)
		eventually(t, "the broker to cancel", func() bool { return len(w.audited("tool=wait")) == 1 })
		equal(t, "cancelled before the return", len(g.cancelled), 0)
		r.restore()
		receive(t, g.cancelled)
	}, quickToNotice)
}

func TestPastTheGraceTheCallerLearnsWhetherItMayHaveRun(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		_, r, g := w.behindRelay()
		called := w.startWait(g)
		w.awaitLoss(r)
		w.call("echo", `{"node_id":"n"}`).fails(t, "NODE_OFFLINE", "did not reach it")
		receive(t, called).fails(t, "OUTCOME_UNKNOWN", "may have run")
		receive(t, g.cancelled) // the node gives up by itself
		r.restore()
		w.awaitOnline("n", true)
		w.call("echo", `{"node_id":"n"}`).text(t)
		equal(t, "further runs", len(g.started), 0)
	}, quickToNotice, func(c *broker.Config) {
		c.Timing.Grace, c.Timing.ReconnectWait = time.Second, 50*time.Millisecond
	})
}

// The node's grace can end while the broker has not even noticed the loss.
func TestACallThatTheNodeGaveUpIsNotRunAgain(t *testing.T) {
	t.Parallel()
	w := newWorld(t, func(c *broker.Config) { c.Timing.Grace = 100 * time.Millisecond })
	_, r, g := w.behindRelay()
	called := w.startWait(g)
	r.down.Store(true)
	r.freeze()
	r.each(func(p *path) { _ = p.conns[0].Close() }) // only the node's side
	receive(t, g.cancelled)
	r.restore()
	receive(t, called).fails(t, "OUTCOME_UNKNOWN", "stopped the call")
	equal(t, "further runs", len(g.started), 0)
}

func TestAfterTheNodeRestartedTheOutcomeIsUnknown(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		n, r, g := w.behindRelay()
		called := w.startWait(g)
		w.awaitLoss(r)
		n.log.await(t, map[string]string{"tcp": "no link to the broker", "quic": "linked"}[w.transport])
		n.stop()
		r.restore()
		n.launch(n.config)
		receive(t, called).fails(t, "OUTCOME_UNKNOWN", "restarted", "may have run")
		equal(t, "further runs", len(g.started), 0)
	}, quickToNotice)
}

func TestKeptResultsAreBounded(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		_, r, g := w.behindRelay()
		var calls []<-chan outcome
		for range 5 {
			calls = append(calls, w.callAsync("wait", `{"node_id":"n","pad":"`+strings.Repeat("x", 90_000)+`"}`))
			receive(t, g.started)
		}
		w.awaitLoss(r)
		g.release()
		for range calls {
			receive(t, g.finished)
		}
		r.restore()
		kept := 0
		for _, call := range calls {
			if o := receive(t, call); o.succeeded() {
				kept++
			} else {
				o.fails(t, "RESULT_LOST", "The call ran")
			}
		}
		equal(t, "kept", kept, 2)
		equal(t, "further runs", len(g.started), 0)
	}, quickToNotice, func(c *broker.Config) { c.Limits.ResultBytes = 100_000 })
}

func TestADownloadContinuesOnTheNextLink(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		r := w.newRelay()
		_, data := w.nodeWithFile(r.url, "f", stallSize)
		link := w.publish("f").URL
		resp := w.stall(link)
		w.awaitLoss(r)
		rest := async(func() string { return string(value(io.ReadAll(resp.Body))) })
		equal(t, "a new download meanwhile", w.get(link).status, 503)
		time.Sleep(5 * w.config.Timing.ReconnectWait) // that limit is for new requests only
		r.restore()
		equal(t, "the rest", receive(t, rest) == data[1:], true)
	}, quickToNotice, func(c *broker.Config) { c.Timing.ReconnectWait = 200 * time.Millisecond })
}

func TestALargeFileUsesLanesAndOutlivesThem(t *testing.T) {
	t.Parallel()
	w := newWorld(t, quickToNotice, func(c *broker.Config) { c.Timing.Silence = 5 * time.Second })
	r := w.newRelay()
	n, data := w.nodeWithFile(r.url, "f", stallSize)
	link := w.publish("f").URL
	w.get(link).is(t, 200, data)
	eventually(t, "the lanes", func() bool { return len(r.live()) == 1+wire.MaxLanes })
	lanes := r.live()[1:]
	lanes[0].close()
	lanes[1].dead.Store(true)
	w.get(link).is(t, 200, data)
	equal(t, "links", strings.Count(w.log.String(), "node linked"), 1)

	stray := value(w.dial(n.Token))
	stray.Send(wire.Frame{
		Kind: wire.KindHello, Payload: []byte(`{"version":1,"boot":"another","generation":1,"lane":true}`),
	})
	_, err := stray.Receive()
	equal(t, "a lane of another process is closed", err != nil, true)
	n.stop()
	eventually(t, "the lanes to close with their link", func() bool { return len(r.live()) == 0 })
}

func TestABrokerRestartCancelsOrphansAndTheNodeReturns(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		_, _, g := w.behindRelay()
		called := w.startWait(g)
		w.stop()
		receive(t, called).fails(t, "OUTCOME_UNKNOWN", "the broker stopped")
		w.start()
		// This call waits for the node, and reuses the orphan's id.
		equal(t, "result", w.call("echo", `{"node_id":"n"}`).text(t), "{}")
		receive(t, g.cancelled)
	}, quickToNotice)
}

func TestAStoppingNodeFinishesItsCallsAndIsOfflineAtOnce(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		n, _, g := w.behindRelay()
		called := w.startWait(g)
		stopped := async(func() bool { n.stop(); return true })
		eventually(t, "new calls to be refused", func() bool {
			return strings.Contains(w.call("echo", `{"node_id":"n"}`).body, "shutting down")
		})
		g.release()
		receive(t, called).text(t)
		receive(t, stopped)
		// Had it not said goodbye, each of these would wait for an hour.
		w.log.await(t, "said goodbye")
		w.call("echo", `{"node_id":"n"}`).fails(t, "NODE_OFFLINE")
		w.stop()
		w.start()
		w.call("echo", `{"node_id":"n"}`).fails(t, "NODE_OFFLINE")
	}, quickToNotice)
}

func TestTwoProcessesWithOneIdentityAreReported(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		first := w.newNode("n", serving(echo))
		second := *first
		second.log = newTranscript(t, "copy")
		second.launch(serving(mirror))
		second.log.await(t, "DUPLICATE_IDENTITY")
		contains(t, w.info("n").Warning, "share this node's identity")
		contains(t, w.log.String(), "DUPLICATE_IDENTITY")
		w.call("echo", `{"node_id":"n"}`).text(t)
		equal(t, "links", strings.Count(w.log.String(), "node linked"), 1)
		equal(t, "tools", w.names(), "agentdock_context echo")
	})
}

func TestQUICFallsBackToTCPAndComesBack(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.transport = "quic"
	r, g := w.newRelay(), newGate()
	r.udpDown.Store(true)
	n := w.pair("n", r.url).launch(serving(g.tool()))
	n.awaitLink("tcp")
	called := w.startWait(g)
	r.udpDown.Store(false)
	n.awaitLink("quic")
	r.udpDown.Store(true)
	n.awaitLink("tcp")
	lacks(t, w.log.String(), "went silent", "timeout") // it did not wait for the heartbeat
	g.release()
	receive(t, called).text(t)
	equal(t, "further runs", len(g.started), 0)
}

func TestAFirewallThatPassesOnlyQUICsHandshakeLeadsToTCP(t *testing.T) {
	t.Parallel()
	for _, packets := range []int32{5, 7, 12} {
		w := newWorld(t)
		w.transport = "quic"
		r := w.newRelay()
		r.udpAllowance.Store(packets)
		w.pair("n", r.url).launch(serving(echo))
		eventually(t, "a call over TCP", func() bool {
			return w.info("n").Transport == "tcp" && w.call("echo", `{"node_id":"n"}`).succeeded()
		})
	}
}

func TestDisablingOrRemovingClosesTheLinkAtOnce(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		n, _, g := w.behindRelay()
		called := w.startWait(g)
		w.change("n", fleet.Change{Enabled: new(false)})
		equal(t, "online", w.info("n").Online, false)
		equal(t, "tools", w.names(), "agentdock_context")
		receive(t, called).fails(t, "OUTCOME_UNKNOWN", "disconnected")
		receive(t, g.cancelled)
		n.log.await(t, "NODE_DISABLED")

		w.change("n", fleet.Change{Enabled: new(true)})
		w.awaitOnline("n", true)
		w.manage(http.MethodDelete, "/v1/nodes/n", nil, nil)
		n.log.await(t, "Pair it again")
		_, err := w.link(n.Token, 1)
		equal(t, "its token", fault.Is(err, fault.Unauthorized), true)
	})
}

func TestDisablingClosesALinkDuringItsHandshake(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		conn := value(w.dial(w.pair("n", w.url).Token))
		ended := async(func() error {
			_, err := conn.Receive()
			return err
		})
		equal(t, "authenticated, with no hello yet", conn.RespondsWithin(timeout), true)
		w.change("n", fleet.Change{Enabled: new(false)})
		equal(t, "goodbye", fault.Is(receive(t, ended), fault.NodeDisabled), true)
	})
}

func TestBadHellosAreRefused(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		token := w.pair("n", w.url).Token
		contains(t, fmt.Sprint(hello(value(w.dial(token)), wire.Version+1, 1)), "VERSION_MISMATCH", "Upgrade nexusd")
		w.log.await(t, "VERSION_MISMATCH")

		current := value(w.link(token, 2, "t"))
		_, err := w.link(token, 1, "stale")
		equal(t, "a delayed hello is fenced", err != nil, true)
		equal(t, "tools", w.names(), "agentdock_context t")

		current.Send(wire.Frame{Kind: wire.KindWelcome})
		_, err = current.Receive()
		equal(t, "a wrong frame ends the link", err != nil && !errors.Is(err, wire.ErrSilent), true)
		w.log.await(t, "protocol violation")
	})
}
