package agentlink

import (
	"context"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Reclaim implements fleet.Keeping.
func (p *peer) Reclaim(claim fleet.Claim, credential string) fleet.SentCall {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.reclaim(claim, credential)
	switch {
	case p.current == nil:
		p.startGrace()
	case claim.Boot != p.boot:
		p.fail(c, p.lost(c, restarted))
	default:
		p.claimSoon()
	}
	return c
}

// reclaim enters a call that the next welcome claims. The caller holds p.mu.
func (p *peer) reclaim(claim fleet.Claim, credential string) *call {
	c := &call{
		peer: p, credential: credential, wake: make(chan struct{}, 1), claim: claim,
		kept: true, sent: true, reclaimed: true, unclaimed: true,
	}
	p.add(c)
	return c
}

// cancelUnwanted follows a welcome. The caller holds p.mu.
func (p *peer) cancelUnwanted() {
	for _, c := range p.calls {
		if c.unwanted && !c.unclaimed {
			p.cancel(c, nil)
		}
	}
}

// Keep implements fleet.SentCall.
func (c *call) Keep() (fleet.Claim, bool) {
	p := c.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.keepable && !c.kept && !c.done {
		c.kept = true
		if p.current != nil {
			p.current.Send(wire.Frame{Kind: wire.KindKeep, ID: c.frame.ID})
		}
	}
	return c.claim, c.kept
}

// Wait implements fleet.SentCall.
func (c *call) Wait(ctx context.Context, caller fleet.Caller) (mcp.Raw, error) {
	c.peer.mu.Lock()
	c.caller = caller
	c.peer.mu.Unlock()
	clock.Wake(c.wake)
	return c.await(ctx, caller)
}

// Release implements fleet.SentCall.
func (c *call) Release() {
	p := c.peer
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.calls[c.frame.ID] == c {
		p.cancel(c, context.Canceled) // to a node, a Cancel and an Ack are the same
	}
	c.dropNotices()
	c.reservation.Release()
}

// startGrace ends the calls in time, unless a link returns. The caller holds p.mu.
func (p *peer) startGrace() {
	const why = "its link was lost and did not return in time"
	timing := p.hub.Timing
	p.grace.Start(timing.Grace, &p.mu, func() {
		if p.suspendCalls(why); len(p.calls) > 0 {
			p.grace.Start(timing.Keep-timing.Grace, &p.mu, func() { p.failCalls(why) })
		}
	})
}

// suspendCalls is failCalls, except that a kept call which was sent only returns fleet.ErrAway.
func (p *peer) suspendCalls(why string) {
	p.stopWaiting()
	for _, c := range p.calls {
		if c.kept && c.sent {
			c.away = true
			clock.Wake(c.wake)
		} else {
			p.fail(c, p.lost(c, why))
		}
	}
}
