package agentlink

import (
	"context"
	"crypto/tls"
	"io"
	"net"

	"github.com/quic-go/quic-go"
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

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
		conn, err := listener.Accept(h.Hub.Context)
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
		defer c.peer.release()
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
