package agentlink

import (
	"bytes"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxForeign is far more calls than a node can hold for other brokers, unless its hello lies.
const maxForeign = 4 * wire.MaxCalls

// inbound is the hop on which another broker reaches the nodes that are linked here.
//
// Each of that broker's calls is a foreign call in the node's table, under the node's limits, from its Route or the
// hello that holds it until its Ack or Cancel, or the end of the link. So when the hop breaks, the table says exactly
// which calls the node has, as a hello would.
type inbound struct{ *hop }

// Accepted implements link.Relay.
func (h *Hub) Accepted(from cluster.ID, conn *wire.Conn) link.Receiver {
	in := inbound{newHop(h, from, conn)}
	h.changeAudience(func(all []*hop) []*hop { return append(all, in.hop) })
	for _, p := range h.allPeers() {
		p.mu.Lock()
		if p.local() != nil {
			p.announce(in.hop)
		}
		p.mu.Unlock()
	}
	return in
}

// End implements link.Receiver.
func (in inbound) End() {
	in.hub.changeAudience(func(all []*hop) []*hop {
		return slices.DeleteFunc(all, func(h *hop) bool { return h == in.hop })
	})
	for _, c := range in.all() {
		p := c.peer
		p.mu.Lock()
		if c.hop == in.hop && !c.sent {
			p.fail(c, nil)
		}
		c.bind(nil)
		p.mu.Unlock()
	}
}

// announce tells another broker of the link, which is this broker's. The caller holds p.mu.
func (p *peer) announce(to *hop) {
	c := p.current
	news := linkNews{
		Event: linkBegan, Node: p.node.ID, Term: c.term, Boot: p.boot, Generation: p.generation,
		Features: slices.DeleteFunc(wire.Features(), func(f wire.Feature) bool { return !c.Supports(f) }),
	}
	for id, call := range p.calls {
		if call.sent && makerOf(id) == markOf(to.broker) {
			news.Held = append(news.Held, id)
		}
	}
	to.tell(news)
}

// holdForeign enters a call of another broker that the node has. The caller holds p.mu.
func (p *peer) holdForeign(id uint64) {
	if p.calls[id] == nil {
		p.enter(&call{peer: p, foreign: true, sent: true}, id)
	}
}

// Receive implements link.Receiver.
func (in inbound) Receive(frame wire.Frame) error {
	switch frame.Kind {
	case wire.KindRoute:
		r, err := decodeRoute(frame)
		if p := in.hub.peer(r.node); p != nil {
			p.acceptRoute(in.hop, frame.ID, r)
		}
		return err
	case wire.KindLink:
		news, err := wire.Decode[linkNews](frame)
		if p := in.hub.peer(news.Node); p != nil && news.Event == linkAgain {
			p.Displace(news.Term)
		}
		return err
	}
	c := in.find(frame.ID)
	if c == nil { // it was refused, or its link has ended
		return nil
	}
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	if c.hop != in.hop {
		return nil
	}
	return c.relayToNode(frame)
}

func (p *peer) acceptRoute(from *hop, id uint64, r route) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.local() == nil || p.current.term.Clock != r.term {
		return // the other broker is about to hear that
	}
	c, listener := p.calls[id], r.flags&routeListener != 0
	switch {
	case c == nil && r.flags&routeHeld != 0, c != nil && !c.foreign:
		return
	case c == nil:
		c = &call{peer: p, foreign: true, credential: r.share, listener: listener, counted: r.flags&routeCounted != 0}
		if err := p.checkLimits(c); err != nil {
			from.Send(wire.FailureFrame(id, fault.Public(p.hub.Context, err)))
			return
		}
		p.enter(c, id)
	case r.flags&routeUnwanted != 0:
		p.abandon(c)
		return
	case !c.done: // it was nobody's until now
		p.usageOf(c).Release(c.credential, 1)
		c.credential, c.listener = r.share, listener
		p.usageOf(c).Add(c.credential, 1)
	}
	if c.gone = r.flags&routeGone != 0; c.hop == from {
		return
	}
	c.bind(from)
	if r.flags&routeKept != 0 {
		c.keepForeign()
	}
	if c.waiting.Kind != 0 {
		from.SendFor(r.share, c.waiting)
	}
}

// relayToNode takes a frame from the broker that made the call. The caller holds p.mu.
func (c *call) relayToNode(frame wire.Frame) error {
	p := c.peer
	switch frame.Kind {
	case wire.KindCall:
		if c.sent {
			return nil
		}
		if err := p.checkSize(frame); err != nil { // the other broker has a higher limit
			c.hop.Send(wire.FailureFrame(frame.ID, fault.Public(p.hub.Context, err)))
			p.fail(c, nil)
			return nil //nolint:nilerr // only the call has failed
		}
		if c.sent = true; c.counted {
			p.node.Calls.Add(1)
		}
		p.current.SendFor(c.credential, frame)
	case wire.KindAck:
		if c.waiting.Large() {
			p.current.Send(frame)
		} else {
			p.current.SendLater(frame)
		}
		p.fail(c, nil)
	case wire.KindCancel:
		p.cancel(c, nil)
	case wire.KindKeep:
		c.keepForeign()
	case wire.KindHold:
		c.hop.Abort(frame.ID)
	case wire.KindResend:
		if c.done {
			c.hop.Abort(frame.ID)
			c.hop.SendFor(c.credential, c.waiting)
		}
	default:
		return unexpected(frame)
	}
	return nil
}

// keepForeign needs p.mu.
func (c *call) keepForeign() {
	if to := c.peer.current; to.Supports(wire.FeatureKeptCalls) {
		c.kept = true
		to.Send(wire.Frame{Kind: wire.KindKeep, ID: c.frame.ID})
	}
}

// abandon cancels a foreign call without an order from its caller. There may be a record of it, and the Keep makes sure
// that the node will not tell one who claims it that it never arrived. The caller holds p.mu.
func (p *peer) abandon(c *call) {
	c.keepForeign()
	p.cancel(c, nil)
}

// relayFromNode takes a notice, a timing or the outcome of a foreign call.
func (p *peer) relayFromNode(from *connection, frame wire.Frame) error {
	if frame.Kind == wire.KindTiming { // or the other broker would end the hop for it
		if _, err := wire.DecodeTiming(frame); err != nil {
			return err
		}
	}
	isOutcome := frame.Kind != wire.KindNotice && frame.Kind != wire.KindTiming
	p.mu.Lock()
	defer p.mu.Unlock()
	switch c := p.calls[frame.ID]; {
	case p.current != from:
	case c == nil:
		if isOutcome {
			from.Offer(wire.Frame{Kind: wire.KindAck, ID: frame.ID})
		}
	case c.done, !c.sent:
	case isOutcome:
		c.waiting = frame
		p.settle(c, nil, nil)
		if c.hop != nil {
			c.hop.SendFor(c.credential, frame)
		}
	case c.hop == nil:
		if frame.Kind == wire.KindNotice { // such as the progress with which a node answers a claim
			c.waiting = frame
		}
	case !c.toldStart && frame.Kind == wire.KindNotice && isStart(frame.Payload):
		c.toldStart = true
		c.hop.Send(frame)
	default:
		c.hop.OfferFor(c.credential, frame)
	}
	return nil
}

// isStart reports whether a notice is one of those that come once, and are waited for.
func isStart(notice []byte) bool {
	method, _, _ := bytes.Cut(notice, []byte{' '})
	return string(method) == mcp.Acknowledged || string(method) == wire.TaskStarted
}

// awaitMemory does for a foreign call what a caller does for its own, once Admit has found no memory for its outcome.
// The caller holds p.mu.
func (p *peer) awaitMemory(link *connection, c *call) {
	if c.awaitsMemory {
		return
	}
	c.awaitsMemory = p.hub.Workers.Go(func() {
		for again := true; again; {
			p.requestHeldOutcome(link.Context(), c)
			p.mu.Lock()
			again = c.heldSize > 0 && !c.done && link.Context().Err() == nil
			c.awaitsMemory = again
			p.mu.Unlock()
		}
	})
}
