// Package agentlink is the broker's end of the agentlink protocol.
package agentlink

import (
	"context"
	"crypto/rand"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// Hub has the state that the links of one broker process share.
type Hub struct {
	*link.Host
	epoch string
	// nodes counts those that were paired at the start or since.
	nodes, quicLinks atomic.Int64
	draining         atomic.Bool
	linkedQUIC       sync.Map // has each *quic.Conn that is a node's link
	notices          noticeBudget
}

// NewHub starts a new epoch.
func NewHub(host *link.Host) *Hub { return &Hub{Host: host, epoch: rand.Text()} }

// NewLink returns the link to a node that has not connected yet.
func (h *Hub) NewLink(node *fleet.Node) fleet.Link {
	h.nodes.Add(1)
	p := &peer{hub: h, node: node}
	if node.Expected() {
		p.reconnectBy = time.Now().Add(h.Timing.Grace)
	}
	return p
}

// hints has the fleet return at about 500 nodes a second, and probe UDP a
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

// streamTimeout is how long a new session has to open its stream and authenticate.
const streamTimeout = 10 * time.Second

// Handler accepts the connections of nodes.
type Handler struct {
	Hub   *Hub
	Fleet *fleet.Fleet
	// QUIC is whether the broker has its UDP port.
	QUIC bool
}

// admit authenticates a node. The caller must release the peer afterwards.
func (h Handler) admit(token string) (*connection, error) {
	p, err := link.Authenticate[*peer](h.Fleet, token, "agentlink")
	if err != nil {
		return nil, err
	}
	return p.admit()
}

// ServeLink turns a request with a device token into that node's link.
func (h Handler) ServeLink(w http.ResponseWriter, r *http.Request) {
	c, err := h.admit(web.Bearer(r))
	if err != nil {
		web.Error(w, r, err)
		return
	}
	if !strings.EqualFold(r.Header.Get("Upgrade"), "websocket") {
		c.peer.release()
		web.Error(w, r, fault.New(fault.InvalidArgument,
			"The link is a WebSocket, but no Upgrade header reached the broker. "+
				"Let the proxy in front of it pass WebSockets."))
		return
	}
	session, err := wire.AcceptWebSocket(w, r)
	if err != nil {
		c.peer.release()
		return
	}
	// Returning frees the request and its stack, which matters with thousands of nodes.
	if !h.Hub.Workers.Go(func() { h.serveSession(c, session) }) {
		c.peer.release()
		_ = session.Close() // the broker is stopping
	}
}

func (h Handler) serveSession(c *connection, session wire.Session) {
	defer c.peer.release()
	c.Conn = h.firstStream(c.authCtx, session)
	if c.Conn != nil {
		c.serve(func() {})
	}
}

// firstStream waits for the calls stream. If none comes it closes the session.
func (h Handler) firstStream(ctx context.Context, session wire.Session) *wire.Conn {
	ctx, cancel := context.WithTimeout(ctx, streamTimeout)
	defer cancel()
	stream, err := session.Accept(ctx)
	if err != nil {
		_ = session.Close() // never used
		return nil
	}
	const maxAuth = 1 << 10
	return wire.NewConn(session, stream, h.Hub.Timing, maxAuth)
}

// ServeStatus tells a node what the broker knows of it.
func (h Handler) ServeStatus(w http.ResponseWriter, r *http.Request) {
	node, err := h.Fleet.Authenticate(web.Bearer(r))
	if err != nil {
		web.Error(w, r, err)
		return
	}
	status := node.Summary()
	status.Time, status.QUIC = time.Now().UTC(), h.QUIC
	web.JSON(w, http.StatusOK, status)
}
