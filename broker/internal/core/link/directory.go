package link

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// refreshBeats is after how many heartbeats the others get a link's round trip again.
const refreshBeats = 6

// Local is this broker's end of a node's link. The Directory calls it with no lock held.
type Local interface {
	// LocalStatus is the link's Status, without a look at the Directory.
	LocalStatus() fleet.Status
	// Displace ends the link of this term, if it is still there: the node has linked to another broker since.
	Displace(Term)
}

// Term orders the links that one node has had, on all brokers.
type Term struct {
	// Clock is the time, but always after that of any term that its broker had heard of.
	Clock  int64      `json:"clock"`
	Broker cluster.ID `json:"broker"`
}

// After reports whether t is the later one.
func (t Term) After(other Term) bool {
	return cmp.Or(cmp.Compare(t.Clock, other.Clock), cmp.Compare(t.Broker, other.Broker)) > 0
}

// place is what one broker says of a node. Without a Node, it ends the list with which a connection begins.
type place struct {
	Node    string       `json:"node"`
	Term    Term         `json:"term"`
	Linked  bool         `json:"linked"`
	Status  fleet.Status `json:"status"`
	Removed bool         `json:"removed,omitempty"`
}

// ownPlace is a place that this broker has published.
type ownPlace struct {
	place
	local  Local
	toldAt time.Time
}

// Directory knows which broker has each node's link. The brokers tell each other, so it needs no database. A nil
// Directory is that of a single broker. No method but Start waits or calls a Local, so any lock may be held.
type Directory struct {
	host    *Host
	changed signal.Signal
	mesh

	mu  sync.RWMutex
	own map[string]*ownPlace
	// links has those of each broker that this one is connected to, and ended the latest that has ended elsewhere.
	links map[cluster.ID]map[string]place
	ended map[string]place
	clock int64
	count int // of the own places that are Linked
}

func newDirectory(host *Host) *Directory {
	d := &Directory{
		host: host, own: map[string]*ownPlace{}, links: map[cluster.ID]map[string]place{}, ended: map[string]place{},
	}
	d.sources, d.listeners = map[cluster.ID]*source{}, map[cluster.ID]*listener{}
	return d
}

// Take tells the others that the node has linked here. A broker that had its link before displaces that.
func (d *Directory) Take(node string, local Local, status fleet.Status) Term {
	return d.begin(node, local, status, true)
}

// Report tells the others why a node that has no link has failed to get one here.
func (d *Directory) Report(node string, local Local, status fleet.Status) {
	d.begin(node, local, status, false)
}

func (d *Directory) begin(node string, local Local, status fleet.Status, linked bool) Term {
	if d == nil {
		return Term{}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.clock = max(d.clock+1, time.Now().UnixMicro())
	term := Term{d.clock, d.host.Cluster.Self()}
	d.publish(local, place{Node: node, Term: term, Linked: linked, Status: status})
	return term
}

// Update tells the others at once of a change that they would otherwise learn within a second.
func (d *Directory) Update(node string, status fleet.Status) { d.amend(node, status, true) }

// GiveUp tells the others that the link of the last Take has ended.
func (d *Directory) GiveUp(node string, status fleet.Status) { d.amend(node, status, false) }

func (d *Directory) amend(node string, status fleet.Status, stays bool) {
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if own := d.own[node]; own != nil {
		d.publish(own.local, place{Node: node, Term: own.Term, Linked: own.Linked && stays, Status: status})
	}
}

// publish needs d.mu.
func (d *Directory) publish(local Local, p place) {
	if was := d.own[p.Node]; was != nil && was.Linked {
		d.count--
	}
	if p.Linked {
		d.count++
	}
	d.own[p.Node] = &ownPlace{p, local, time.Now()}
	frame := p.frame()
	for _, l := range d.listeners {
		l.conn.Send(frame)
	}
	d.changed.Broadcast()
}

func (p place) frame() wire.Frame { return wire.Frame{Kind: wire.KindPlace, Payload: mcp.Encode(p)} }

// Forget is for a node that was removed.
func (d *Directory) Forget(node string) {
	if d == nil {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.ended, node)
	if own := d.own[node]; own != nil {
		d.publish(own.local, place{Node: node, Term: own.Term, Removed: true})
		delete(d.own, node)
	}
}

// Elsewhere returns the other broker that has the node's link, if one has it and is in touch.
func (d *Directory) Elsewhere(node string) (_ cluster.ID, found bool) {
	if d == nil {
		return 0, false
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	latest, found := d.latest(node)
	return latest.Term.Broker, found && latest.Linked
}

// Mark returns a function that reports whether the node's latest link is one that another broker has taken since.
func (d *Directory) Mark(node string) (movedOn func() bool) {
	if d == nil {
		return func() bool { return false }
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	known, _ := d.latest(node)
	return func() bool {
		d.mu.RLock()
		defer d.mu.RUnlock()
		latest, elsewhere := d.latest(node)
		return elsewhere && latest.Term.After(known.Term)
	}
}

// Status returns the node's, if another broker has its link or had the last one.
func (d *Directory) Status(node string) (_ fleet.Status, found bool) {
	if d == nil {
		return fleet.Status{}, false
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	latest, found := d.latest(node)
	if latest.Status.Online { // its broker would have said otherwise
		latest.Status.LastSeen = time.Now().UTC().Truncate(time.Second)
	}
	return latest.Status, found
}

// latest prefers a link that is up to any that has ended, and reports whether it is another broker's. It needs d.mu.
func (d *Directory) latest(node string) (best place, elsewhere bool) {
	best, elsewhere = d.ended[node]
	consider := func(p place, other bool) {
		if p.Linked && !best.Linked || p.Linked == best.Linked && p.Term.After(best.Term) {
			best, elsewhere = p, other
		}
	}
	for _, links := range d.links {
		if p, has := links[node]; has {
			consider(p, true)
		}
	}
	if own := d.own[node]; own != nil {
		consider(own.place, false)
	}
	return best, elsewhere
}

// Changed returns a channel that the next change for any node closes. A single broker's never closes.
func (d *Directory) Changed() <-chan struct{} {
	if d == nil {
		return nil
	}
	return d.changed.Next()
}

// Links counts the nodes that are linked to this broker.
func (d *Directory) Links() int {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.count
}

// learn takes what another broker says.
func (d *Directory) learn(from cluster.ID, p place) {
	d.mu.Lock()
	d.clock = max(d.clock, p.Term.Clock)
	if p.Linked {
		d.links[from][p.Node] = p
	} else {
		delete(d.links[from], p.Node)
		d.noteEnded(p)
	}
	own := d.own[p.Node]
	d.mu.Unlock()
	if own != nil && own.Linked && p.Linked && p.Term.After(own.Term) {
		own.local.Displace(own.Term)
	}
	d.changed.Broadcast()
}

// noteEnded needs d.mu.
func (d *Directory) noteEnded(p place) {
	if p.Removed {
		delete(d.ended, p.Node)
	} else if !d.ended[p.Node].Term.After(p.Term) {
		d.ended[p.Node] = p
	}
}

// loseTouch counts the links of a broker as ended, until it lists them again. It needs d.mu.
func (d *Directory) loseTouch(broker cluster.ID, lastSeen time.Time) {
	for _, p := range d.links[broker] {
		if p.Linked = false; p.Status.Online {
			p.Status = NewStatus(p.Status.Transport, lastSeen, 0)
		}
		d.noteEnded(p)
	}
	delete(d.links, broker)
	d.changed.Broadcast()
}

// keepFresh publishes what changes with time alone, such as a link that has missed a heartbeat.
func (d *Directory) keepFresh(ctx context.Context) {
	heartbeat := d.host.Timing.Heartbeat
	for clock.Sleep(ctx, min(heartbeat/4, time.Second)) {
		d.mu.RLock()
		places := maps.Clone(d.own)
		// A broker that is out of touch may have removed this one, and then cannot reach its nodes.
		cutOff := d.host.Cluster.Err() != nil &&
			slices.ContainsFunc(d.host.Cluster.Peers(), func(m cluster.Member) bool { return d.sources[m.ID] == nil })
		d.mu.RUnlock()
		for node, own := range places {
			if cutOff && own.Linked {
				own.local.Displace(own.Term)
			}
			was, now := own.Status, own.local.LocalStatus()
			due := own.Linked && time.Since(own.toldAt) > refreshBeats*heartbeat
			if !due && was.Online == now.Online && was.Warning == now.Warning &&
				(was.RoundTripMS == 0) == (now.RoundTripMS == 0) {
				continue
			}
			d.mu.Lock()
			if d.own[node] == own {
				d.publish(own.local, place{Node: node, Term: own.Term, Linked: own.Linked, Status: now})
			}
			d.mu.Unlock()
		}
	}
}
