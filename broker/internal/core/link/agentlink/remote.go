package agentlink

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// proofRetry is the pause between attempts to reach the database, for calls that wait to be sent again.
	proofRetry  = 100 * time.Millisecond
	goneRecheck = time.Second
)

// outbound is the hop on which this broker reaches the nodes that are linked to another.
type outbound struct {
	*hop
	// Only the receiving goroutine uses these.
	held     map[string][]uint64    // by node, until its linkBegan
	admitted map[uint64]*connection // the outcomes that are coming in pieces
}

// Dialled implements link.Relay.
func (h *Hub) Dialled(to cluster.ID, conn *wire.Conn) link.Receiver {
	o := &outbound{newHop(h, to, conn), map[string][]uint64{}, map[uint64]*connection{}}
	conn.SetAdmitter(o)
	return o
}

// linkOf returns the link on which a call was routed, or nil if that, or the call, has ended.
func (o *outbound) linkOf(id uint64) *connection {
	c := o.find(id)
	if c == nil {
		return nil
	}
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	if c.hop != o.hop {
		return nil
	}
	return c.peer.current
}

// Receive implements link.Receiver.
func (o *outbound) Receive(frame wire.Frame) error {
	if frame.Kind == wire.KindLink {
		news, err := wire.Decode[linkNews](frame)
		if err == nil {
			o.hear(news)
		}
		return err
	}
	switch c := o.linkOf(frame.ID); {
	case c == nil:
	case frame.Kind == wire.KindCancel:
		c.peer.giveWay(frame.ID)
	default:
		return c.handleAnswer(frame)
	}
	return nil
}

func (p *peer) cancelOpen(id uint64, reason error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.open(id); c != nil {
		p.cancel(c, reason)
	}
}

// giveWay cancels a call whose place the node's broker has asked for, unless its client has come back meanwhile.
func (p *peer) giveWay(id uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.open(id); c != nil {
		if c.gone = false; c.caller.Gone() {
			p.cancel(c, errEvicted)
		}
	}
}

// reportGone tells the node's broker whether the call's client has left, and returns when to look again, since a client
// can come back.
func (c *call) reportGone() <-chan time.Time {
	c.peer.mu.Lock()
	defer c.peer.mu.Unlock()
	if gone := c.caller.Gone(); gone != c.gone {
		if c.gone = gone; c.hop != nil && !c.done {
			c.route(routeHeld)
		}
	}
	return time.After(goneRecheck)
}

// Admit implements wire.Admitter.
func (o *outbound) Admit(kind wire.Kind, id uint64, size int64) bool {
	c := o.linkOf(id)
	if c == nil {
		return false
	}
	if size > o.hub.maxFrame() { // the other broker has a higher limit
		c.peer.cancelOpen(id, wire.ResultTooLarge(o.hub.MaxResult))
		return false
	}
	admitted := c.Admit(kind, id, size)
	if admitted {
		o.admitted[id] = c
	}
	return admitted
}

// Ended implements wire.Admitter.
func (o *outbound) Ended(id uint64) {
	o.admitted[id].Ended(id)
	delete(o.admitted, id)
}

// End implements link.Receiver.
func (o *outbound) End() {
	silent := errors.Is(context.Cause(o.Context()), wire.ErrSilent)
	for _, p := range o.hub.forgetEarly(o.hop) {
		p.mu.Lock()
		if p.current != nil && p.current.hop == o.hop {
			if p.lose(""); silent && p.hub.ReconnectWait > 0 {
				p.noticedBy = time.Now().Add(p.hub.Timing.Silence)
			}
		}
		p.mu.Unlock()
	}
}

func (o *outbound) hear(news linkNews) {
	news.Held = append(o.held[news.Node], news.Held...)
	if news.Event == linkHolds {
		o.held[news.Node] = news.Held
		return
	}
	delete(o.held, news.Node)
	switch p := o.hub.peerFor(o.hop, news); {
	case p == nil:
	case news.Event == linkBegan:
		p.attachRemote(o.hop, news)
	case news.Event == linkEnded:
		p.detachRemote(o.hop, news)
	}
}

// attachRemote makes a link that another broker has the node's, unless a later one is known.
func (p *peer) attachRemote(h *hop, news linkNews) {
	p.mu.Lock()
	defer p.mu.Unlock()
	current, sameBoot := p.current, news.Boot == p.boot
	switch {
	case p.hub.closing.Load(), sameBoot && news.Generation < p.generation:
		return
	case current != nil && current.hop == h && current.term == news.Term:
		return // told twice, and only the first Held is exact
	case current != nil && !sameBoot && current.term.After(news.Term):
		h.tell(linkNews{Event: linkAgain, Node: p.node.ID, Term: news.Term}) // two processes: let the hello decide
		return
	}
	c := &connection{Conn: h.Conn, peer: p, hop: h, term: news.Term, features: news.Features}
	held, unclaimed, unsent := p.replaceLink(c, news.Boot, news.Generation, news.Held)
	for _, id := range news.Held {
		if p.calls[id] == nil {
			p.disown(id)
		}
	}
	for _, call := range held {
		call.route(routeHeld)
	}
	for _, call := range unclaimed {
		call.unclaimed = true
	}
	p.cancelUnwanted()
	p.claimSoon()
	p.resend(unsent)
	p.changed.Broadcast()
}

func (p *peer) detachRemote(h *hop, news linkNews) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch c := p.current; {
	case c != nil && c.hop == h && c.term == news.Term:
		p.lose(news.Why)
	case c == nil && news.Mismatch != nil:
		p.mismatch.Store(news.Mismatch)
		p.failCalls(news.Why)
	}
}

// disown cancels a call that the node may hold, and for which nobody waits. The caller holds p.mu.
func (p *peer) disown(id uint64) {
	if to := p.current; to.hop != nil {
		to.Send(route{flags: routeHeld | routeUnwanted, term: to.term.Clock, node: p.node.ID}.frame(id))
	} else if c := p.calls[id]; c != nil && c.foreign {
		p.abandon(c)
	}
}

// route ties a call to the link, which is another broker's. The caller holds p.mu.
func (c *call) route(flags routeFlags) {
	to := c.peer.current
	if c.listener {
		flags |= routeListener
	}
	if c.kept {
		flags |= routeKept
	}
	if c.gone {
		flags |= routeGone
	}
	if c.counted {
		flags |= routeCounted
	}
	c.bind(to.hop)
	to.Send(route{flags, to.term.Clock, c.peer.node.ID, c.credential}.frame(c.frame.ID))
}

// resend sends the calls that a new link does not hold. The caller holds p.mu.
//
// In a cluster, that they are not held shows that they never arrived only if this broker is still a member. Otherwise
// the others may have cancelled or claimed them. A claim that comes later needs another link, on which these are void.
func (p *peer) resend(calls []*call) {
	c, members := p.current, p.hub.Cluster
	deliver := func() {
		for _, call := range calls {
			if !call.done {
				call.deliver()
			}
		}
	}
	if members == nil || len(calls) == 0 {
		deliver()
		return
	}
	p.hub.Workers.Go(func() {
		for waiting := true; waiting; waiting = waiting && clock.Sleep(p.hub.Context, proofRetry) {
			proven := members.CatchUp(p.hub.Context) == nil && members.Context().Err() == nil
			p.mu.Lock()
			if proven && p.current == c {
				deliver()
			}
			waiting = !proven && p.current == c
			p.mu.Unlock()
		}
	})
}

// Supports reports whether the node and its broker both have a feature.
func (c *connection) Supports(f wire.Feature) bool {
	if c.hop != nil {
		return slices.Contains(c.features, f)
	}
	return c.Conn.Supports(f)
}
