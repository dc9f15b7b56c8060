// Package agentlink is the broker's end of the agentlink protocol.
package agentlink

import (
	"context"
	"crypto/rand"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/wire"
)

// Options are the settings of all links.
type Options struct {
	Timing wire.Timing
	// Wait is how long a new call waits for a node that is reconnecting.
	Wait                  time.Duration
	MaxCalls              int
	MaxRequest, MaxResult int64
	// Results is shared among credentials, and Manifests among nodes.
	Results, Manifests *memory.Pool
	Log                zerolog.Logger
}

// Hub owns the links of one broker process.
type Hub struct {
	opts  Options
	epoch string
	ctx   context.Context
	stop  context.CancelCauseFunc
	// nodes counts those that were paired at the start or since.
	nodes, quicLinks atomic.Int64
	draining         atomic.Bool
	linkedQUIC       sync.Map // has each *quic.Conn that is a node's link

	notices noticeBudget
	workers group.Group
}

// NewHub starts a new epoch.
func NewHub(opts Options) *Hub {
	h := &Hub{opts: opts, epoch: rand.Text()}
	h.ctx, h.stop = context.WithCancelCause(opts.Log.WithContext(context.Background()))
	return h
}

// NewLink returns the link to a node that has not connected yet.
func (h *Hub) NewLink(node *fleet.Node) fleet.Link {
	h.nodes.Add(1)
	p := &peer{hub: h, node: node}
	if node.Expected() {
		p.reconnectBy = time.Now().Add(h.opts.Timing.Grace)
	}
	return p
}

// advice has the fleet return at about 500 nodes a second, and probe UDP a
// thousand times a second at most.
func (h *Hub) hints() wire.FleetHints {
	const step = 100 * time.Millisecond // so that it seldom changes
	return wire.FleetHints{
		Spread: (time.Duration(h.nodes.Load()) * 2 * time.Millisecond).Round(step),
		Probe:  max((time.Duration(h.quicLinks.Load()) * time.Millisecond).Round(step), wire.MinProbe),
	}
}

// Drain is for a broker that accepts no more TCP connections. Nothing waits any longer for a node that would need one.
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

// Close says goodbye to the nodes, fails their calls and waits for every link.
func (h *Hub) Close(nodes []*fleet.Node) {
	h.workers.Close()
	h.stop(fleet.ErrStopping)
	for _, node := range nodes {
		node.Link.Drop(fleet.ErrStopping)
	}
	h.workers.Wait()
}
