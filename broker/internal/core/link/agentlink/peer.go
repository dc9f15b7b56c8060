package agentlink

import (
	"cmp"
	"context"
	"errors"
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
	// errLinkAgain has a code after which a node dials again at once.
	errLinkAgain = fault.New(fault.Cancelled, "The brokers ask this node to link again. Its calls go on.")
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
	current     *connection // nil between links; it may be another broker's
	boot        string
	generation  uint64
	lastID      uint64
	calls       map[uint64]*call
	// running and listeners count the calls without an outcome, and the mcp.Listen calls, by credential.
	running, listeners fair.Usage
	inbound            *memory.Pool // see inboundPool
	// Without a link, the node counts as reconnecting until reconnectBy.
	reconnectBy time.Time
	// noticedBy is when the node must have given up a link whose broker has gone silent.
	noticedBy   time.Time
	grace       clock.Timer
	changed     signal.Signal // a link has come, or none is expected any more
	lastSeen    time.Time
	transport   string
	duplicateAt time.Time
	// See claimSoon.
	claiming   bool
	claimDelay time.Duration
	claimTimer clock.Timer
}

// local returns the node's link if this broker has it. The caller holds p.mu.
func (p *peer) local() *connection {
	if p.current == nil || p.current.hop != nil {
		return nil
	}
	return p.current
}

// admit counts a new connection, whose context Drop will end.
func (p *peer) admit() (*connection, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := link.Admit(p.node, p.connections, maxConnections); err != nil {
		return nil, err
	}
	if p.hub.accepting.Err() != nil {
		return nil, link.ErrStopping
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
	if reason.Code == fault.Unauthorized {
		defer p.hub.removePeer(p)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	stopping, remote := reason.Code == fault.Unavailable, p.current != nil && p.current.hop != nil
	why := "the broker disconnected it"
	if stopping {
		why = "the broker stopped"
	}
	// In a cluster the next welcome wants them all, since it cannot tell which will be claimed.
	cancels := remote || stopping && p.hub.Cluster != nil
	for _, c := range p.calls {
		if outlives := c.foreign || stopping && c.kept && c.sent; cancels && !outlives {
			p.cancel(c, p.lost(c, why))
		}
	}
	if p.authCtx != nil {
		p.cancelAuth(reason)
		p.authCtx = nil
	}
	switch {
	case stopping:
		p.unlink("")
		p.suspendCalls(why)
	case !remote: // the broker that has the link ends it
		p.unlink(why)
		p.failCalls(why)
	}
}

// checkHello refuses a hello that a later one of its process has overtaken, and one from a second process.
func (p *peer) checkHello(boot string, generation uint64) error {
	p.mu.Lock()
	sameBoot, overtaken, existing := boot == p.boot, generation <= p.generation, p.local()
	p.mu.Unlock()
	switch {
	case sameBoot && overtaken:
		return errStale
	case sameBoot || existing == nil:
		return nil
	// A restart and a copy look alike, except that a copy's original still answers.
	case !existing.RespondsWithin(livenessTimeout + 2*min(existing.RoundTrip(), livenessTimeout)):
		return nil
	}
	if p.recordDuplicate() {
		p.hub.Log.Warn().Str("node", p.node.Record().Name).Msg(errDuplicate.Error())
	}
	return errDuplicate
}

// linkOf returns the link that a lane belongs to, if it is still the current one.
func (p *peer) linkOf(boot string, generation uint64) *connection {
	p.mu.Lock()
	defer p.mu.Unlock()
	if boot != p.boot || generation != p.generation {
		return nil
	}
	return p.local()
}

// recordDuplicate reports whether the problem is new.
func (p *peer) recordDuplicate() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	isNew := time.Since(p.duplicateAt) > duplicateWarningTTL
	p.duplicateAt = time.Now()
	p.hub.Directory.Update(p.node.ID, p.status())
	return isNew
}

// recordMismatch reports whether the problem is new. No call should wait for a node that cannot link.
func (p *peer) recordMismatch(mismatch *fault.Error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	last := p.mismatch.Swap(mismatch)
	if p.current == nil {
		const why = "its agentlink came back with another link version"
		p.failCalls(why)
		p.hub.Directory.Report(p.node.ID, p, p.status())
		for _, hop := range p.hub.audience() {
			hop.tell(linkNews{Event: linkEnded, Node: p.node.ID, Why: why, Mismatch: mismatch})
		}
	}
	return last == nil || *last != *mismatch
}

// expect has new calls wait for a link. The tools of a hello are listed before it is attached. The caller holds p.mu.
func (p *peer) expect() {
	if p.current == nil && !p.hub.closing.Load() {
		p.reconnectBy = time.Now().Add(p.hub.Timing.Grace)
	}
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
	if c := p.local(); c != nil && c.term == term {
		c.sendAway()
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
	if c := p.local(); c != nil {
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
