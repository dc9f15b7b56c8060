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
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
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
	// mismatch is why its last hello was refused, until one is taken.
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
	// running and listeners count the calls, and the endless ones, by credential.
	running, listeners fair.Usage
	inbound            *memory.Pool // see arriving
	// Without a link, the node counts as reconnecting until reconnectBy.
	reconnectBy time.Time
	grace       *time.Timer
	changed     chan struct{} // closed when a link comes or hope ends; nil if nobody waits
	lastSeen    time.Time
	transport   string
	duplicateAt time.Time
}

// admit counts a new connection, and returns the context that Drop will end.
// Checking under the lock leaves no moment in which a disabled node slips in.
func (p *peer) admit() (context.Context, *fault.Error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if refusal := p.node.Refusal(); refusal != nil {
		return nil, refusal
	}
	if p.connections == maxConnections {
		return nil, fault.New(fault.RateLimited, "This node has too many connections open.")
	}
	if p.authCtx == nil {
		p.authCtx, p.cancelAuth = context.WithCancelCause(p.hub.ctx)
	}
	p.connections++
	return p.authCtx, nil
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
		p.failCalls("the broker stopped")
	} else {
		p.failCalls("the owner disconnected it")
	}
}

// judge refuses a hello that a later one of its process has overtaken. For a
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

// recordDuplicate reports whether this is news.
func (p *peer) recordDuplicate() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	isNew := time.Since(p.duplicateAt) > duplicateWarningTTL
	p.duplicateAt = time.Now()
	return isNew
}

// recordMismatch reports whether this is news. No call should wait for a node that cannot link.
func (p *peer) recordMismatch(mismatch *fault.Error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := p.mismatch.Swap(mismatch)
	if p.current == nil {
		p.failCalls("its agentlink came back with another link version")
	}
	return last == nil || *last != *mismatch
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
		_, held := slices.BinarySearch(hello.Held, id)
		switch {
		case call.sent && hello.Boot != p.boot:
			p.settle(id, nil, p.node.OutcomeUnknown("its agentlink restarted"))
		case call.sent && held:
			welcome.Wanted = append(welcome.Wanted, id)
		default:
			unsent = append(unsent, call)
		}
	}
	p.current, p.boot, p.generation, p.transport = c, hello.Boot, hello.Generation, c.Session.Transport()
	c.Send(wire.Frame{Kind: wire.KindWelcome, Payload: mcp.Encode(welcome)})
	for _, call := range unsent {
		call.sendOn(c)
	}
	c.Ping()
	p.wakeWaiters()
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
	p.reconnectBy = time.Now().Add(p.hub.opts.Timing.Grace)
	var timer *time.Timer
	timer = time.AfterFunc(p.hub.opts.Timing.Grace, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.grace == timer {
			p.failCalls("its link was lost and did not return in time")
		}
	})
	p.grace = timer
	p.failCallsIfDraining()
	return true
}

func (p *peer) failCallsIfDraining() {
	if p.hub.draining.Load() && p.current == nil && p.transport != wire.TransportQUIC {
		p.failCalls("its link was lost, and the broker is stopping")
	}
}

func (p *peer) unlink() {
	if p.current != nil {
		p.lastSeen = time.Now().Add(-p.current.Session.Silence())
		p.current = nil
	}
	for id, call := range p.calls {
		if call.listener && call.sent { // its caller must learn that notices may be missing
			p.settle(id, nil, p.offline())
		}
	}
	if p.grace != nil {
		p.grace.Stop()
		p.grace = nil
	}
}

// failCalls fails every call, and makes new ones fail at once.
func (p *peer) failCalls(why string) {
	p.reconnectBy = time.Time{}
	for id, call := range p.calls {
		if call.sent {
			p.settle(id, nil, p.node.OutcomeUnknown(why))
		} else {
			p.settle(id, nil, p.offline())
		}
	}
	p.wakeWaiters()
}

func (p *peer) wakeWaiters() {
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

func (p *peer) reconnecting() bool { return time.Now().Before(p.reconnectBy) }

func (p *peer) offline() error {
	if mismatch := p.mismatch.Load(); mismatch != nil {
		return fault.New(fault.NodeOffline,
			"The node %q cannot link, so the request did not reach it. %s", p.node.Record().Name, mismatch.Message)
	}
	return p.node.Offline("agentlink")
}

// Status implements fleet.Link.
func (p *peer) Status() fleet.Status {
	p.mu.Lock()
	defer p.mu.Unlock()
	status := fleet.Status{Transport: cmp.Or(p.transport, wire.TransportTCP), LastSeen: p.lastSeen}
	if c := p.current; c != nil {
		// A link that has missed a heartbeat is kept, but no longer vouched for.
		silence := c.Session.Silence()
		status.Online = silence < p.hub.opts.Timing.Heartbeat*5/4 && c.Context().Err() == nil
		status.LastSeen, status.RoundTripMS = time.Now().Add(-silence), float64(c.RoundTrip().Microseconds())/1000
	}
	status.LastSeen = status.LastSeen.UTC().Truncate(time.Second)
	if time.Since(p.duplicateAt) < duplicateWarningTTL {
		status.Warning = errDuplicate.Error()
	} else if mismatch := p.mismatch.Load(); mismatch != nil && p.current == nil {
		status.Warning = mismatch.Error()
	}
	return status
}
