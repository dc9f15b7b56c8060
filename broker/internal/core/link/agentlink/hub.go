// Package agentlink is the broker's end of the agentlink protocol.
package agentlink

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quic-go/quic-go"
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/link"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

// Hub has the state that the links of one broker process share.
type Hub struct {
	*link.Host
	epoch string
	// nodes counts those that were paired at the start or since.
	nodes, quicLinks  atomic.Int64
	draining, closing atomic.Bool
	// accepting ends when the hub takes no more links.
	accepting     context.Context
	stopAccepting context.CancelFunc
	linkedQUIC    sync.Map // has each *quic.Conn that is a node's link
	notices       noticeBudget
	lent          lentLanes
	clustered
}

// NewHub starts a new epoch, or joins that of the cluster.
func NewHub(host *link.Host) *Hub {
	h := &Hub{Host: host, epoch: cmp.Or(host.Cluster.Epoch(), rand.Text())}
	h.accepting, h.stopAccepting = context.WithCancel(host.Context)
	if host.Cluster != nil {
		h.peers, h.early = map[string]*peer{}, map[string]earlyLink{}
		h.relayed = memory.NewPool(host.Results.Limit() / 2)
	}
	return h
}

// maxFrame is the largest payload that a node may send.
func (h *Hub) maxFrame() int64 { return max(h.MaxResult, wire.MaxManifest) + 16*wire.Slack }

// NewLink returns the link to a node that has not connected yet.
func (h *Hub) NewLink(node *fleet.Node) fleet.Link {
	h.nodes.Add(1)
	p := &peer{hub: h, node: node}
	if node.Expected() {
		p.reconnectBy = time.Now().Add(h.Timing.Grace)
	}
	if h.Cluster != nil {
		h.addPeer(p)
	}
	return p
}

// hints has the fleet return at about 500 nodes a second, and probe UDP a thousand times a second at most.
func (h *Hub) hints() wire.FleetHints {
	const step = 100 * time.Millisecond // so that it seldom changes
	spread := time.Duration(h.nodes.Load()) * 2 * time.Millisecond
	if h.Cluster != nil { // only this broker's nodes lose their links with it, and the others share them
		spread = time.Duration(h.Directory.Links()) * 2 * time.Millisecond / time.Duration(min(len(h.audience()), 1)+1)
	}
	return wire.FleetHints{
		Spread: spread.Round(step),
		Probe:  max((time.Duration(h.quicLinks.Load()) * time.Millisecond).Round(step), wire.MinProbe),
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
	if err := h.Hub.Cluster.Err(); err != nil { // QUIC does not pass the public routes
		return nil, err
	}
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
	if c.Conn = h.firstStream(c.authCtx, session); c.Conn == nil {
		c.peer.release()
		return
	}
	c.serve(func() {})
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

const (
	// maxUnauthenticated bounds the QUIC connections that have not shown a token yet.
	// Past it a node is turned away, and comes over TCP.
	maxUnauthenticated = 256
	// Past this many handshakes a second, a client must first prove its address.
	unvalidatedRate = 100
)

// ListenQUIC serves links on socket. Close the result after the Host.
func (h Handler) ListenQUIC(socket net.PacketConn, tlsConfig *tls.Config) (io.Closer, error) {
	tlsConfig = tlsConfig.Clone()
	tlsConfig.NextProtos = []string{wire.ALPN}
	unvalidated := rate.NewLimiter(unvalidatedRate, unvalidatedRate)
	transport := &quic.Transport{Conn: socket, VerifySourceAddress: func(net.Addr) bool { return !unvalidated.Allow() }}
	config := wire.QUICConfig(h.Hub.Timing)
	// A node may have many connections, but only its link can make the broker buffer much.
	config.AllowConnectionWindowIncrease = func(conn *quic.Conn, _ uint64) bool {
		_, linked := h.Hub.linkedQUIC.Load(conn)
		return linked
	}
	// Listen, unlike ListenEarly, takes no 0-RTT data, which could be replayed.
	listener, err := transport.Listen(tlsConfig, config)
	if err != nil {
		return nil, err
	}
	h.Hub.Workers.Go(func() { h.acceptQUIC(listener) })
	return transport, nil
}

func (h Handler) acceptQUIC(listener *quic.Listener) {
	defer listener.Close()
	unauthenticated := make(chan struct{}, maxUnauthenticated)
	for {
		conn, err := listener.Accept(h.Hub.accepting)
		if err != nil {
			return
		}
		select {
		case unauthenticated <- struct{}{}:
			if h.Hub.Workers.Go(func() { h.serveQUIC(conn, unauthenticated) }) {
				continue
			}
		default:
		}
		_ = conn.CloseWithError(0, "") // never used
	}
}

func (h Handler) serveQUIC(conn *quic.Conn, unauthenticated <-chan struct{}) {
	c := h.authenticate(wire.NewQUICSession(conn))
	<-unauthenticated
	if c != nil {
		h.Hub.quicLinks.Add(1)
		defer h.Hub.quicLinks.Add(-1)
		defer h.Hub.linkedQUIC.Delete(conn)
		c.serve(func() { h.Hub.linkedQUIC.Store(conn, true) })
	}
}

// authenticate reads one small frame from an unknown client, and nothing else.
func (h Handler) authenticate(session wire.Session) *connection {
	ctx, cancel := context.WithTimeout(h.Hub.Context, streamTimeout)
	defer cancel()
	conn := h.firstStream(ctx, session)
	if conn == nil {
		return nil
	}
	stop := context.AfterFunc(ctx, func() { conn.Close(ctx.Err()) })
	defer stop()
	var c *connection
	err := fault.Contain(ctx, func() error {
		token, err := wire.Expect[string](conn, wire.KindAuth)
		if err == nil {
			c, err = h.admit(token)
		}
		return err
	})
	if err != nil {
		reject(conn, err)
		return nil
	}
	c.Conn = conn
	return c
}
