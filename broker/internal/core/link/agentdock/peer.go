package agentdock

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// Transport is that of every such link. It also names the server that holds the node's tools.
	Transport = "agentdock"
	// maxConnections bounds one node's link and its attempts at another.
	maxConnections = 4
	// A second process shows as this many evictions, each within evictionWindow of the last.
	suspiciousEvictions, evictionWindow = 3, 2 * time.Minute
)

var errReplaced = errors.New("the node opened a newer link")

// peer is the fleet.Link to one AgentDock.
type peer struct {
	hub     *Hub
	node    *fleet.Node
	linked  signal.Signal
	local   localContext
	helloMu sync.Mutex // one hello at a time, so that the tools are those of the link that wins
	// mismatched is set from a hello of another version until one is taken.
	mismatched atomic.Bool

	mu          sync.Mutex
	connections []*connection
	current     *connection // nil between links
	lastSeen    time.Time
	evictions   int
	evictedAt   time.Time
}

// admit checks under the lock, which leaves no moment in which a disabled node slips in.
func (p *peer) admit() (*connection, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if refusal := p.node.Refusal(); refusal != nil {
		return nil, refusal
	}
	if len(p.connections) == maxConnections {
		return nil, fault.New(fault.RateLimited, "This node has too many connections open.")
	}
	c := newConnection(p)
	p.connections = append(p.connections, c)
	return c, nil
}

// attach lets the newcomer win, since a node that has lost its link cannot say so on it.
func (p *peer) attach(c *connection) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current != nil {
		p.current.end(errReplaced)
		if time.Since(p.evictedAt) > evictionWindow {
			p.evictions = 0
		}
		p.evictions, p.evictedAt = p.evictions+1, time.Now()
	}
	p.current = c
	p.mismatched.Store(false)
	p.linked.Broadcast()
}

func (p *peer) remove(c *connection) {
	c.end(nil)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.connections = slices.DeleteFunc(p.connections, func(other *connection) bool { return other == c })
	if p.current == c {
		p.current, p.lastSeen = nil, time.Now().Add(-c.silence())
	}
}

// Drop implements fleet.Link.
func (p *peer) Drop(reason *fault.Error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.connections {
		c.end(reason)
	}
	p.linked.Broadcast()
}

func (p *peer) link() (*connection, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current == nil || p.current.ctx.Err() != nil {
		return nil, p.offline()
	}
	return p.current, nil
}

// awaitLink gives a node that has lost its link the grace to return.
func (p *peer) awaitLink(ctx context.Context) error {
	grace := time.After(p.hub.Timing.Grace)
	for {
		linked := p.linked.Next()
		if _, err := p.link(); err == nil || p.node.Refusal() != nil {
			return err
		}
		select {
		case <-linked:
		case <-grace:
			return p.offline()
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (p *peer) offline() error { return p.node.Offline("AgentDock") }

// Status implements fleet.Link.
func (p *peer) Status() fleet.Status {
	p.mu.Lock()
	defer p.mu.Unlock()
	status := fleet.Status{Transport: Transport, LastSeen: p.lastSeen}
	if c := p.current; c != nil {
		silence := c.silence()
		status.Online = silence < p.hub.Timing.Heartbeat*3/2 && c.ctx.Err() == nil
		status.LastSeen, status.RoundTripMS = time.Now().
			Add(-silence), float64(time.Duration(c.roundTrip.Load()).Microseconds())/1000
	}
	status.LastSeen = status.LastSeen.UTC().Truncate(time.Second)
	if p.evictions >= suspiciousEvictions && time.Since(p.evictedAt) < evictionWindow {
		status.Warning = "Its links keep replacing each other. " +
			"If two AgentDocks share one device.json, pair one of them again."
	} else if p.mismatched.Load() && p.current == nil {
		status.Warning = errVersion.Error()
	}
	return status
}
