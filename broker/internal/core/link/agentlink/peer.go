package agentlink

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// maxConnections bounds one node's link, its lanes and its attempts at another.
	maxConnections = 8 + 2*wire.MaxLanes
	// duplicateWarningTTL is how long a second process stays reported after its last try.
	duplicateWarningTTL = time.Minute
)

var (
	errReplaced = errors.New("the node opened a newer link")
	errStale    = errors.New("the node has already opened a newer link")
)

// peer is the fleet.Link to one agentlink node.
type peer struct {
	hub  *Hub
	node *fleet.Node

	helloMu sync.Mutex // one hello or goodbye at a time; held across I/O
	// mismatch is why its last hello was refused, until one is accepted.
	mismatch atomic.Pointer[fault.Error]

	mu          sync.Mutex      // never held across I/O
	authCtx     context.Context // ends when Drop does; nil until a connection needs it
	cancelAuth  context.CancelCauseFunc
	connections int
	current     *connection // nil between links
	boot        string
	generation  uint64
	lastID      uint64
	calls       map[uint64]*call
	// running and listeners count the calls without an outcome, and the mcp.Listen calls, by credential.
	running, listeners fair.Usage
	inbound            *memory.Pool // see inboundPool
	// Without a link, the node counts as reconnecting until reconnectBy.
	reconnectBy time.Time
	grace       clock.Timer
	changed     signal.Signal // a link has come, or none is expected any more
	lastSeen    time.Time
	transport   string
	term        link.Term // that of the latest link
	duplicateAt time.Time
}

// admit counts a new connection, whose context Drop will end.
func (p *peer) admit() (*connection, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := link.Admit(p.node, p.connections, maxConnections); err != nil {
		return nil, err
	}
	if p.authCtx == nil {
		p.authCtx, p.cancelAuth = context.WithCancelCause(p.hub.Context)
	}
	p.connections++
	return &connection{peer: p, authCtx: p.authCtx}, nil
}

func (p *peer) release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.connections--
}

// Drop implements fleet.Link.
func (p *peer) Drop(reason *fault.Error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.authCtx != nil {
		p.cancelAuth(reason)
		p.authCtx = nil
	}
	p.unlink()
	if reason.Code == fault.Unavailable {
		p.suspendCalls("the broker stopped")
	} else {
		p.failCalls("the broker disconnected it")
	}
}

// checkHello refuses a hello that a later one of its process has overtaken. For a
// hello from another process, it returns the link that the first may still hold.
func (p *peer) checkHello(hello wire.Hello) (existing *connection, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case hello.Boot != p.boot:
		return p.current, nil
	case hello.Generation <= p.generation:
		return nil, errStale
	}
	return nil, nil
}

// linkOf returns the link that a lane belongs to, if it is still the current one.
func (p *peer) linkOf(boot string, generation uint64) *connection {
	p.mu.Lock()
	defer p.mu.Unlock()
	if boot != p.boot || generation != p.generation {
		return nil
	}
	return p.current
}

// recordDuplicate reports whether the problem is new.
func (p *peer) recordDuplicate() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	isNew := time.Since(p.duplicateAt) > duplicateWarningTTL
	p.duplicateAt = time.Now()
	return isNew
}

// recordMismatch reports whether the problem is new. No call should wait for a node that cannot link.
func (p *peer) recordMismatch(mismatch *fault.Error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := p.mismatch.Swap(mismatch)
	if p.current == nil {
		p.failCalls("its agentlink came back with another link version")
	}
	return last == nil || *last != *mismatch
}

// expect has new calls wait for c. The tools of its hello are listed before it is attached.
func (p *peer) expect(c *connection) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current == nil && c.authCtx.Err() == nil {
		p.reconnectBy = time.Now().Add(p.hub.Timing.Grace)
	}
}

// attach makes c the node's link, and settles what became of each open call.
func (p *peer) attach(c *connection, hello wire.Hello, welcome wire.Welcome) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.authCtx.Err() != nil {
		return context.Cause(c.authCtx)
	}
	if p.current != nil {
		p.current.Close(errReplaced)
	}
	p.unlink()
	p.mismatch.Store(nil)
	if hello.Epoch != p.hub.epoch {
		hello.Held = nil // those ids were another broker process's
	}
	slices.Sort(hello.Held)
	var unsent []*call
	for _, id := range slices.Sorted(maps.Keys(p.calls)) {
		call := p.calls[id]
		call.away = false
		_, held := slices.BinarySearch(hello.Held, id)
		switch {
		case call.claim.Boot != "" && call.claim.Boot != hello.Boot, call.done && !held:
			p.fail(call, p.lost(call, "its agentlink restarted"))
		case call.sent && held:
			welcome.Wanted = append(welcome.Wanted, id)
		case call.sent && call.reclaimed():
			c.Send(wire.Frame{Kind: wire.KindClaim, ID: id, Payload: mcp.Encode(call.claim.Origin)})
		case call.sent:
			unsent = append(unsent, call)
		default:
			clock.Wake(call.wake)
		}
	}
	p.current = c
	p.boot, p.generation = hello.Boot, hello.Generation
	p.transport = c.Session.Transport()
	p.term = p.hub.Directory.Take(p.node.ID, p, p.status())
	c.Send(wire.Frame{Kind: wire.KindWelcome, Payload: mcp.Encode(welcome)})
	for id, call := range p.calls {
		if call.kept { // the first Keep may have been lost
			c.Send(wire.Frame{Kind: wire.KindKeep, ID: id})
		}
	}
	for _, call := range unsent {
		c.SendFor(call.credential, call.frame)
	}
	c.Ping()
	p.changed.Broadcast()
	return nil
}

// detach reports whether c was the node's link. After a goodbye nothing waits for it.
func (p *peer) detach(c *connection, goodbye bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current != c {
		return false
	}
	p.unlink()
	if goodbye {
		p.failCalls("its agentlink was stopped")
		return true
	}
	p.reconnectBy = time.Now().Add(p.hub.Timing.Grace)
	p.startGrace()
	p.failCallsIfDraining()
	return true
}

func (p *peer) failCallsIfDraining() {
	if p.hub.draining.Load() && p.current == nil && p.transport != wire.TransportQUIC {
		p.suspendCalls("its link was lost, and the broker is stopping")
	}
}

func (p *peer) unlink() {
	if p.current != nil {
		p.lastSeen = time.Now().Add(-p.current.Session.Silence())
		p.current = nil
		p.hub.Directory.GiveUp(p.node.ID, p.status())
	}
	for _, call := range p.calls {
		if call.listener && call.sent { // its caller must learn that notices may be missing
			p.fail(call, p.offline())
		}
	}
	p.grace.Stop()
}

// failCalls fails every call, and makes new ones fail at once.
func (p *peer) failCalls(why string) {
	p.stopWaiting()
	for _, call := range p.calls {
		p.fail(call, p.lost(call, why))
	}
}

// stopWaiting makes new calls fail at once.
func (p *peer) stopWaiting() {
	p.reconnectBy = time.Time{}
	p.changed.Broadcast()
}

// lost is the failure of a call whose outcome will not come.
func (p *peer) lost(c *call, why string) error {
	if c.sent {
		return link.OutcomeUnknown(p.node, why)
	}
	return p.offline()
}

func (p *peer) reconnecting() bool { return time.Now().Before(p.reconnectBy) }

func (p *peer) offline() error {
	if mismatch := p.mismatch.Load(); mismatch != nil {
		return fault.New(fault.NodeOffline,
			"The node %q cannot link, so the request did not reach it. %s", p.node.Record().Name, mismatch.Message)
	}
	return link.Offline(p.node, "agentlink")
}

// Status implements fleet.Link.
func (p *peer) Status() fleet.Status {
	if status, elsewhere := p.hub.Directory.Status(p.node.ID); elsewhere {
		return status
	}
	return p.LocalStatus()
}

// Displace implements link.Local.
func (p *peer) Displace(term link.Term) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current != nil && p.term == term {
		p.current.Close(errReplaced)
	}
}

// LocalStatus implements link.Local.
func (p *peer) LocalStatus() fleet.Status {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.status()
}

func (p *peer) status() fleet.Status {
	status := link.NewStatus(cmp.Or(p.transport, wire.TransportTCP), p.lastSeen, 0)
	if c := p.current; c != nil {
		// A link that has missed a heartbeat is kept, but not shown as online.
		silence := c.Session.Silence()
		status = link.NewStatus(p.transport, time.Now().Add(-silence), c.RoundTrip())
		status.Online = silence < p.hub.Timing.Heartbeat*5/4 && c.Context().Err() == nil
	}
	if time.Since(p.duplicateAt) < duplicateWarningTTL {
		status.Warning = errDuplicate.Error()
	} else if mismatch := p.mismatch.Load(); mismatch != nil && p.current == nil {
		status.Warning = mismatch.Error()
	}
	return status
}
