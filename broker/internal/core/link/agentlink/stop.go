package agentlink

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/internal/clock"
)

const (
	// handOverPace is the time between two nodes that are sent to other brokers, as far as there is time.
	handOverPace = 2 * time.Millisecond
	relayedPoll  = 10 * time.Millisecond
)

// Drain is for a broker that accepts no more TCP connections, and has no other to turn to. Nothing waits any longer for
// a node that would need one.
func (h *Hub) Drain(nodes []*fleet.Node) {
	h.draining.Store(true)
	for _, node := range nodes {
		if p, ours := node.Link.(*peer); ours {
			p.mu.Lock()
			p.failCallsIfDraining()
			p.mu.Unlock()
		}
	}
}

// HandOver refuses new links, and has the nodes link to other brokers, one after another, within about limit. Their
// calls go on, also those that have entered here. It stops early if ctx ends.
func (h *Hub) HandOver(ctx context.Context, limit time.Duration) {
	h.stopAccepting()
	pace := min(handOverPace, limit/time.Duration(max(h.Directory.Links(), 1)))
	next := time.Now()
	for _, p := range h.allPeers() {
		if ctx.Err() != nil {
			return
		}
		p.mu.Lock()
		c := p.local()
		p.mu.Unlock()
		if c != nil {
			c.sendAway()
			next = next.Add(pace)
			clock.Sleep(ctx, time.Until(next))
		}
	}
}

// AwaitRelayed returns once no other broker waits for a call through this one, or ctx ends. A recorded call can wait
// for the node's next link.
func (h *Hub) AwaitRelayed(ctx context.Context) {
	for ctx.Err() == nil && h.relays() {
		clock.Sleep(ctx, relayedPoll)
	}
}

func (h *Hub) relays() bool {
	for _, hop := range h.audience() {
		for _, c := range hop.all() {
			c.peer.mu.Lock()
			awaited := c.hop != nil && !c.listener && !c.kept
			c.peer.mu.Unlock()
			if awaited {
				return true
			}
		}
	}
	return false
}

// Close is the Host's.
func (h *Hub) Close(nodes []*fleet.Node) {
	h.closing.Store(true)
	for _, p := range h.allPeers() { // while the other brokers can still be told
		p.Drop(link.ErrStopping)
	}
	h.Host.Close(nodes)
}
