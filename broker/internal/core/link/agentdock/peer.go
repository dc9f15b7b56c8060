// Package agentdock is the broker's end of AgentDock's WebSocket protocol, version 2.
package agentdock

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
)

// ConnectPath is where an AgentDock dials.
const ConnectPath = "/v1/nodes/connect"

// Hub makes and serves the links to AgentDocks.
type Hub struct {
	*link.Host
	forwarding
}

// NewLink returns the link to a node that has not connected yet.
func (h *Hub) NewLink(node *fleet.Node) fleet.Link { return &peer{hub: h, node: node} }

// Handler serves ConnectPath.
func (h *Hub) Handler(nodes *fleet.Fleet) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		p, err := link.Authenticate[*peer](nodes, web.Bearer(r), "an AgentDock")
		if err != nil {
			web.Error(w, r, err)
			return
		}
		c, err := p.admit()
		if err != nil {
			web.Error(w, r, err)
			return
		}
		if c.socket, err = websocket.Accept(w, r, nil); err != nil { // it has answered
			p.remove(c)
			return
		}
		if !h.Workers.Go(c.serve) {
			p.remove(c)
			_ = c.socket.CloseNow() // never used
		}
	}
}

const (
	// Transport is that of every such link. It also names the server that holds the node's tools.
	Transport = "agentdock"
	// maxConnections bounds one node's link and its attempts at another.
	maxConnections = 4
	// A second process shows as this many evictions, each within evictionWindow of the last.
	suspiciousEvictions = 3
	evictionWindow      = 2 * time.Minute
)

var errReplaced = errors.New("the node opened a newer link")

// peer is the fleet.Link to one AgentDock.
type peer struct {
	hub     *Hub
	node    *fleet.Node
	linked  signal.Signal
	local   localContext
	helloMu sync.Mutex // one hello at a time, so that the tools are those of the link that wins
	// attaching is set while a hello is applied, whose tools are listed before its link is attached.
	attaching atomic.Bool
	// mismatched is set from a hello of another version until one is accepted.
	mismatched atomic.Bool

	mu          sync.Mutex
	connections []*connection
	current     *connection // nil between links
	lastSeen    time.Time
	evictions   int
	evictedAt   time.Time
}

func (p *peer) admit() (*connection, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := link.Admit(p.node, len(p.connections), maxConnections); err != nil {
		return nil, err
	}
	c := newConnection(p)
	p.connections = append(p.connections, c)
	return c, nil
}

// attach replaces an older connection, since a node that has lost its link cannot say so on it.
// elsewhere is the count of evictions at the other broker that has such a connection, or nil.
func (p *peer) attach(c *connection, elsewhere *int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current != nil {
		p.current.end(errReplaced)
		p.evictions, p.evictedAt = p.recentEvictions()+1, time.Now()
	}
	if elsewhere != nil {
		p.evictions, p.evictedAt = *elsewhere+1, time.Now()
	}
	p.current = c
	p.mismatched.Store(false)
	c.term = p.hub.Directory.Take(p.node.ID, p, p.status())
	p.linked.Broadcast()
}

// recentEvictions needs p.mu.
func (p *peer) recentEvictions() int {
	if time.Since(p.evictedAt) > evictionWindow {
		return 0
	}
	return p.evictions
}

// Displace implements link.Local.
func (p *peer) Displace(term link.Term) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.current; c != nil && c.term == term {
		c.end(errReplaced)
	}
}

func (p *peer) recordMismatch() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.mismatched.Store(true)
	if p.current == nil {
		p.hub.Directory.Report(p.node.ID, p, p.status())
	}
}

func (p *peer) remove(c *connection) {
	c.end(nil)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.connections = slices.DeleteFunc(p.connections, func(other *connection) bool { return other == c })
	if p.current == c {
		p.current = nil
		p.lastSeen = time.Now().Add(-c.silence())
		p.hub.Directory.GiveUp(p.node.ID, p.status())
	}
}

// Drop implements fleet.Link.
func (p *peer) Drop(reason *fault.Error) {
	if reason.Code == fault.Unauthorized {
		p.hub.Directory.Forget(p.node.ID)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.connections {
		c.end(reason)
	}
	p.linked.Broadcast()
}

func (p *peer) connected() (*connection, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.current == nil || p.current.ctx.Err() != nil {
		return nil, p.offline()
	}
	return p.current, nil
}

// linkHere returns the node's link to this broker, or nil. It waits for one whose hello is being applied.
func (p *peer) linkHere(ctx context.Context) *connection {
	if p == nil {
		return nil
	}
	if p.attaching.Load() {
		_ = link.Await(ctx, &p.linked, p.hub.Timing.Grace, func() bool { // if ctx ends, it has none
			_, offline := p.connected()
			return offline == nil || p.node.Refusal() != nil
		})
	}
	c, _ := p.connected()
	return c
}

// awaitLink gives a node that has lost its link the grace to return, to any broker.
func (p *peer) awaitLink(ctx context.Context) error {
	expired := time.After(p.hub.Timing.Grace)
	for {
		linked, moved := p.linked.Next(), p.hub.Directory.Changed()
		_, offline := p.connected()
		if _, elsewhere := p.hub.Directory.Elsewhere(p.node.ID); elsewhere {
			return nil
		} else if offline == nil || p.node.Refusal() != nil {
			return offline
		}
		select {
		case <-linked:
		case <-moved:
		case <-expired:
			return offline
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (p *peer) offline() error { return link.Offline(p.node, "AgentDock") }

// Status implements fleet.Link.
func (p *peer) Status() fleet.Status {
	if status, elsewhere := p.hub.Directory.Status(p.node.ID); elsewhere {
		return status
	}
	return p.LocalStatus()
}

// LocalStatus implements link.Local.
func (p *peer) LocalStatus() fleet.Status {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.status()
}

func (p *peer) status() fleet.Status {
	status := link.NewStatus(Transport, p.lastSeen, 0)
	if c := p.current; c != nil {
		silence := c.silence()
		status = link.NewStatus(Transport, time.Now().Add(-silence), time.Duration(c.roundTrip.Load()))
		status.Online = silence < p.hub.Timing.Heartbeat*3/2 && c.ctx.Err() == nil
	}
	if p.recentEvictions() >= suspiciousEvictions {
		status.Warning = "Its links keep replacing each other. " +
			"If two AgentDocks share one device.json, pair one of them again."
	} else if p.mismatched.Load() && p.current == nil {
		status.Warning = errVersion.Error()
	}
	return status
}
