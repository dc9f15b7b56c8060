package agentlink

import (
	"context"
	"net/http"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// streamTimeout is how long a new session has to open its stream and authenticate.
const streamTimeout = 10 * time.Second

// Handler is where nodes arrive.
type Handler struct {
	Hub   *Hub
	Fleet *fleet.Fleet
	// QUIC is whether the broker has its UDP port.
	QUIC bool
}

// admit authenticates a node. The caller must leave the peer afterwards.
func (h Handler) admit(token string) (*connection, error) {
	node, err := h.Fleet.Authenticate(token)
	if err != nil {
		return nil, err
	}
	p, ours := node.Link.(*peer)
	if !ours {
		return nil, fault.New(fault.Unauthorized, "This device token was not paired by agentlink.")
	}
	authCtx, refusal := p.admit()
	if refusal != nil {
		return nil, refusal
	}
	return &connection{peer: p, authCtx: authCtx}, nil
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
	if !h.Hub.workers.Go(func() { h.serveSession(c, session) }) {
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
	return wire.NewConn(session, stream, h.Hub.opts.Timing, maxAuth)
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
