package agentlink

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/clock"
)

// markBits of a call's id say which broker has made it.
const markBits = 20

func markOf(broker cluster.ID) uint64 { return makerOf(uint64(broker)) }
func makerOf(id uint64) uint64        { return id & (1<<markBits - 1) }

// clustered is the part of a Hub that a single broker leaves empty.
type clustered struct {
	lastNumber atomic.Uint64
	// relayed is for the large outcomes that wait for another broker. If they took from Results, two brokers could each
	// wait for memory that the other has filled with outcomes for it.
	relayed *memory.Pool

	peersMu sync.RWMutex // taken before peer.mu
	peers   map[string]*peer
	// early has the links of nodes whose pairing this broker has yet to hear of.
	early map[string]earlyLink

	audienceMu sync.Mutex // taken after peer.mu
	hops       []*hop     // those that other brokers have dialled; never changed in place
}

type earlyLink struct {
	hop  *hop
	news linkNews
}

// Start connects the hub to the other brokers, if there are any.
func (h *Hub) Start() {
	if h.Cluster != nil {
		greet.Handle(h.Cluster, h.answerGreeting)
		h.Workers.Go(func() { h.keepSweeping(h.Context) })
		h.Directory.Start(h)
	}
}

// nextID is unique in the cluster. Its number keeps up with the clock, since a node can prove that a call never arrived
// only if its id is above those that it has forgotten, whoever made them.
func (h *Hub) nextID() uint64 {
	number := h.lastNumber.Add(1)
	if now := uint64(time.Now().UnixMilli()); now > number && h.lastNumber.CompareAndSwap(number, now) {
		number = now
	}
	return number<<markBits | markOf(h.Cluster.Self())
}

// isForeign reports whether an id is that of another broker's call.
func (h *Hub) isForeign(id uint64) bool {
	return h.Cluster != nil && makerOf(id) != markOf(h.Cluster.Self())
}

func (h *Hub) addPeer(p *peer) {
	h.peersMu.Lock()
	defer h.peersMu.Unlock()
	h.peers[p.node.ID] = p
	if early, found := h.early[p.node.ID]; found {
		delete(h.early, p.node.ID)
		p.attachRemote(early.hop, early.news)
	}
}

func (h *Hub) removePeer(p *peer) {
	h.peersMu.Lock()
	defer h.peersMu.Unlock()
	if h.peers[p.node.ID] == p {
		delete(h.peers, p.node.ID)
	}
	h.Directory.Forget(p.node.ID)
}

func (h *Hub) peer(node string) *peer {
	h.peersMu.RLock()
	defer h.peersMu.RUnlock()
	return h.peers[node]
}

func (h *Hub) allPeers() []*peer {
	h.peersMu.RLock()
	defer h.peersMu.RUnlock()
	return slices.Collect(maps.Values(h.peers))
}

// peerFor returns the peer that news is about. If there is none yet, it keeps the news for it.
func (h *Hub) peerFor(from *hop, news linkNews) *peer {
	h.peersMu.Lock()
	defer h.peersMu.Unlock()
	p := h.peers[news.Node]
	if p == nil && news.Event == linkBegan {
		h.early[news.Node] = earlyLink{from, news}
	} else if h.early[news.Node].hop == from {
		delete(h.early, news.Node)
	}
	return p
}

// forgetEarly drops what a hop that has ended has said, and returns the peers that may have heard it.
func (h *Hub) forgetEarly(from *hop) []*peer {
	h.peersMu.Lock()
	defer h.peersMu.Unlock()
	maps.DeleteFunc(h.early, func(_ string, early earlyLink) bool { return early.hop == from })
	return slices.Collect(maps.Values(h.peers))
}

// audience returns the hops to the brokers that must hear of this one's links.
func (h *Hub) audience() []*hop {
	h.audienceMu.Lock()
	defer h.audienceMu.Unlock()
	return h.hops
}

func (h *Hub) changeAudience(change func([]*hop) []*hop) {
	h.audienceMu.Lock()
	defer h.audienceMu.Unlock()
	h.hops = change(slices.Clone(h.hops))
}

// keepSweeping cancels the calls of brokers that have been no members for the link's grace, in which another could have
// claimed them. Time without the database does not count, since nobody can adopt a job then.
func (h *Hub) keepSweeping(ctx context.Context) {
	const rounds = 4
	period := h.Timing.Grace / rounds
	for clock.Sleep(ctx, max(period, proofRetry)) {
		began := time.Now()
		if h.Cluster.CatchUp(ctx) != nil || h.Cluster.Context().Err() != nil || time.Since(began) > time.Second+period {
			continue
		}
		members := map[uint64]bool{}
		for _, m := range h.Cluster.Members() {
			members[markOf(m.ID)] = true
		}
		for _, p := range h.allPeers() {
			p.mu.Lock()
			for id, c := range p.calls {
				if !c.foreign || members[makerOf(id)] {
					continue
				}
				if c.sweeps++; c.sweeps > rounds {
					p.abandon(c)
				}
			}
			p.mu.Unlock()
		}
	}
}
