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
	// maxStrangers bounds the QUIC connections that have not shown a token yet.
	// Past it a node is turned away, and comes over TCP.
	maxStrangers = 256
	// Past this many handshakes a second, a client must first prove its address.
	unprovenRate = 100
)

// ListenQUIC serves links on socket. Close the result after the Hub.
func (d Handler) ListenQUIC(socket net.PacketConn, tlsConfig *tls.Config) (io.Closer, error) {
	tlsConfig = tlsConfig.Clone()
	tlsConfig.NextProtos = []string{wire.ALPN}
	unproven := rate.NewLimiter(unprovenRate, unprovenRate)
	transport := &quic.Transport{Conn: socket, VerifySourceAddress: func(net.Addr) bool { return !unproven.Allow() }}
	config := wire.QUICConfig(d.Hub.opts.Timing)
	// A node may have many connections, but only its link can make the broker buffer much.
	config.AllowConnectionWindowIncrease = func(conn *quic.Conn, _ uint64) bool {
		_, linked := d.Hub.linkedQUIC.Load(conn)
		return linked
	}
	// Listen, unlike ListenEarly, takes no 0-RTT data, which could be replayed.
	listener, err := transport.Listen(tlsConfig, config)
	if err != nil {
		return nil, err
	}
	d.Hub.workers.Go(func() { d.acceptQUIC(listener) })
	return transport, nil
}

func (d Handler) acceptQUIC(listener *quic.Listener) {
	defer listener.Close()
	strangers := make(chan struct{}, maxStrangers)
	for {
		conn, err := listener.Accept(d.Hub.ctx)
		if err != nil {
			return
		}
		select {
		case strangers <- struct{}{}:
			if d.Hub.workers.Go(func() { d.serveQUIC(conn, strangers) }) {
				continue
			}
		default:
		}
		_ = conn.CloseWithError(0, "") // never used
	}
}

func (d Handler) serveQUIC(conn *quic.Conn, strangers <-chan struct{}) {
	c := d.authenticate(wire.NewQUICSession(conn))
	<-strangers
	if c != nil {
		defer c.peer.leave()
		d.Hub.quicLinks.Add(1)
		defer d.Hub.quicLinks.Add(-1)
		defer d.Hub.linkedQUIC.Delete(conn)
		c.serve(func() { d.Hub.linkedQUIC.Store(conn, true) })
	}
}

// authenticate reads one small frame from a stranger, and nothing else.
func (d Handler) authenticate(session wire.Session) *connection {
	ctx, cancel := context.WithTimeout(d.Hub.ctx, streamTimeout)
	defer cancel()
	conn := d.firstStream(ctx, session)
	if conn == nil {
		return nil
	}
	stop := context.AfterFunc(ctx, func() { conn.Close(ctx.Err()) })
	defer stop()
	var c *connection
	err := fault.Contain(ctx, func() error {
		token, err := wire.Expect[string](conn, wire.KindAuth)
		if err == nil {
			c, err = d.admit(token)
		}
		return err
	})
	if err != nil {
		hangUp(conn, err)
		return nil
	}
	c.Conn = conn
	return c
}
