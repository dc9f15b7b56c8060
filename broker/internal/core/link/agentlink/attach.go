package agentlink

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const restarted = "its agentlink restarted"

// attach makes c the node's link. claimed has the claims of the other brokers.
func (p *peer) attach(c *connection, hello wire.Hello, claimed claims, welcome wire.Welcome) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case c.authCtx.Err() != nil:
		return context.Cause(c.authCtx)
	case p.hub.accepting.Err() != nil:
		return link.ErrStopping
	case hello.Boot == p.boot && hello.Generation <= p.generation: // another broker has welcomed one meanwhile
		return errStale
	}
	if hello.Epoch != p.hub.epoch {
		hello.Held = nil // those ids were another broker process's
	}
	held, unclaimed, unsent := p.replaceLink(c, hello.Boot, hello.Generation, hello.Held)
	for _, call := range held {
		welcome.Wanted = append(welcome.Wanted, call.frame.ID)
	}
	for _, id := range claimed.merge(slices.Concat(held, unclaimed), hello.Held) {
		if delete(claimed, id); p.hub.isForeign(id) && len(welcome.Wanted) < maxForeign {
			welcome.Wanted = append(welcome.Wanted, id)
			p.holdForeign(id)
		}
	}
	for id, origin := range claimed {
		c.Send(wire.Frame{Kind: wire.KindClaim, ID: id, Payload: mcp.Encode(origin)})
		if old := p.calls[origin.ID]; old != nil && old.foreign && origin.Epoch == p.hub.epoch {
			p.fail(old, nil) // the node moves it
		}
		if p.hub.isForeign(id) {
			p.holdForeign(id)
		}
	}
	p.transport = c.Session.Transport()
	c.SendWhole(wire.Frame{Kind: wire.KindWelcome, Payload: mcp.Encode(welcome)})
	for id, call := range p.calls {
		if call.kept { // the first Keep may have been lost
			c.Send(wire.Frame{Kind: wire.KindKeep, ID: id})
		}
	}
	p.cancelUnwanted()
	p.resend(unsent)
	c.Ping()
	c.term = p.hub.Directory.Take(p.node.ID, p, p.status())
	for _, hop := range p.hub.audience() {
		p.announce(hop)
	}
	p.changed.Broadcast()
	return nil
}

// replaceLink makes c the link, and settles what became of each of this broker's calls. It returns those that the node
// holds, those that it must be sent a claim for, and those that never arrived. The caller holds p.mu.
func (p *peer) replaceLink(
	c *connection, boot string, generation uint64, heldIDs []uint64,
) (held, unclaimed, unsent []*call) {
	if old := p.local(); old != nil {
		old.Close(errReplaced)
	}
	p.unlink("")
	p.mismatch.Store(nil)
	slices.Sort(heldIDs)
	for _, id := range slices.Sorted(maps.Keys(p.calls)) {
		call := p.calls[id]
		call.away, call.unclaimed = false, false
		_, isHeld := slices.BinarySearch(heldIDs, id)
		switch {
		case call.claim.Boot != "" && call.claim.Boot != boot, call.done && !isHeld:
			p.fail(call, p.lost(call, restarted))
		case call.sent && isHeld:
			held = append(held, call)
		case call.reclaimed:
			unclaimed = append(unclaimed, call)
		case call.sent:
			unsent = append(unsent, call)
		default:
			clock.Wake(call.wake)
		}
	}
	p.current, p.boot, p.generation, p.noticedBy = c, boot, generation, time.Time{}
	return held, unclaimed, unsent
}

// detach reports whether c was the node's link. After a goodbye nothing waits for it.
func (p *peer) detach(c *connection, goodbye bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.current != c:
		return false
	case goodbye:
		p.lose("its agentlink was stopped")
	default:
		p.lose("")
	}
	return true
}

// lose is for a link that has ended. Calls wait for the next, unless there is a reason why none will come.
func (p *peer) lose(why string) {
	if p.unlink(why); why != "" {
		p.failCalls(why)
		return
	}
	p.reconnectBy = time.Now().Add(p.hub.Timing.Grace)
	p.startGrace()
	p.failCallsIfDraining()
	p.changed.Broadcast()
}

func (p *peer) failCallsIfDraining() {
	if p.hub.draining.Load() && p.current == nil && p.transport != wire.TransportQUIC {
		p.suspendCalls("its link was lost, and the broker is stopping")
	}
}

// unlink leaves the node without a link. If this broker had it, the others are told, with lose's reason.
func (p *peer) unlink(why string) {
	c := p.current
	p.current = nil
	for id, call := range p.calls {
		if call.hop != nil && !call.foreign {
			call.hop.Abort(id)
			call.bind(nil)
		}
		if call.foreign {
			p.fail(call, nil)
		} else if call.listener && call.sent { // its caller must learn that notices may be missing
			p.fail(call, p.offline())
		}
	}
	p.grace.Stop()
	switch {
	case c == nil:
	case c.hop != nil:
		c.dropAllInbound()
	default:
		p.lastSeen = time.Now().Add(-c.Session.Silence())
		p.hub.Directory.GiveUp(p.node.ID, p.status())
		for _, hop := range p.hub.audience() {
			hop.tell(linkNews{Event: linkEnded, Node: p.node.ID, Term: c.term, Why: why})
		}
	}
}
