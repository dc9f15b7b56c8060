package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
)

var errNoMember = fault.New(fault.Unavailable, "The other brokers have gone on without this one. Try again shortly.")

// serving is the state of the server for the other members.
type serving struct {
	tls      *tls.Config
	listener net.Listener
	server   *http.Server
	mux      http.ServeMux
	handlers sync.RWMutex // read-locked by each handler, so that stopServing can wait for them
	// stopHandlers ends the context of every handler.
	stopHandlers context.CancelFunc
	streams      sync.Map // of StreamHandler, by Protocol
}

func (c *Cluster) listen() error {
	u, err := url.Parse(c.opts.URL)
	if err != nil || u.Scheme != "https" || u.Hostname() == "" || u.Port() == "" || len(u.Path) > 1 || u.User != nil {
		return fmt.Errorf("--peer-url is %q, but must look like https://10.0.0.5:7443", c.opts.URL)
	}
	c.self.URL = "https://" + u.Host
	address := ":" + u.Port()
	if _, err := netip.ParseAddr(u.Hostname()); err == nil {
		address = u.Host
	}
	if c.listener, err = new(net.ListenConfig).Listen(c.ctx, "tcp", cmp.Or(c.opts.Listen, address)); err != nil {
		return fmt.Errorf("cannot listen for the other brokers; check --peer-url, or set --peer-listen: %w", err)
	}
	return nil
}

func (c *Cluster) serve() (err error) {
	if c.tls, err = c.makeTLS(); err != nil {
		return err
	}
	var base context.Context
	base, c.stopHandlers = context.WithCancel(c.ctx)
	c.mux.HandleFunc("POST /catch-up/{revision}", c.serveCatchUp)
	serveStream := func(_ *http.Server, conn *tls.Conn, _ http.Handler) { c.serveStream(base, conn) }
	c.server = &http.Server{
		Handler:           http.HandlerFunc(c.serveHTTP),
		TLSConfig:         c.tls.Clone(),
		BaseContext:       func(net.Listener) context.Context { return base },
		ReadHeaderTimeout: dialTimeout,
		Protocols:         onlyHTTP2(),
		HTTP2:             c.http2(),
		ErrorLog:          log.New(io.Discard, "", 0), // strangers' handshakes; a member logs its own failures
		TLSNextProto: map[string]func(*http.Server, *tls.Conn, http.Handler){
			protocolStream: serveStream, string(PluginStreams): serveStream,
		},
	}
	c.workers.Go(func() { _ = c.server.ServeTLS(c.listener, "", "") }) // until stopServing
	return nil
}

func onlyHTTP2() *http.Protocols {
	protocols := new(http.Protocols)
	protocols.SetHTTP2(true)
	return protocols
}

func (c *Cluster) http2() *http.HTTP2Config {
	const window = 4<<20 - 1 // the most that net/http allows
	return &http.HTTP2Config{
		MaxConcurrentStreams: 1_000, MaxReceiveBufferPerConnection: window, MaxReceiveBufferPerStream: window / 4,
		SendPingTimeout: c.opts.Silence / 2, PingTimeout: c.opts.Silence / 2,
	}
}

func (c *Cluster) stopServing() {
	if c.server != nil {
		c.stopHandlers()
		_ = c.server.Close() // it fails only to close the listener again
	}
	_ = c.listener.Close() // the server may have closed it
	c.handlers.Lock()      // for good
}

// admit returns a context that also ends when the member is removed. A member may be too new to be known here.
func (c *Cluster) admit(ctx context.Context, from ID) (_ context.Context, done func(), ok bool) {
	if !c.Has(from) {
		_ = c.CatchUp(ctx) // it stays unknown
	}
	p := c.peer(from)
	if p == nil || !c.handlers.TryRLock() {
		return nil, nil, false
	}
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(p.ctx, cancel)
	return ctx, func() {
		stop()
		cancel()
		c.handlers.RUnlock()
	}, true
}

func (c *Cluster) serveHTTP(w http.ResponseWriter, r *http.Request) {
	ctx, done, ok := c.admit(r.Context(), memberOf(*r.TLS))
	if !ok {
		web.Error(w, r, errNoMember)
		return
	}
	defer done()
	c.mux.ServeHTTP(w, r.WithContext(ctx))
}

// StreamHandler serves a connection that a member has opened with Dial. The connection is closed when the handler
// returns, and when ctx ends, as it does once that member is removed.
type StreamHandler func(ctx context.Context, from ID, conn *tls.Conn)

// HandleStreams sets the StreamHandler for Dial.
func (c *Cluster) HandleStreams(handler StreamHandler) { c.HandleStreamsFor(protocolStream, handler) }

// HandleStreamsFor sets the StreamHandler for DialFor.
func (c *Cluster) HandleStreamsFor(protocol Protocol, handler StreamHandler) {
	if c != nil {
		c.streams.Store(protocol, handler)
	}
}

func (c *Cluster) serveStream(ctx context.Context, conn *tls.Conn) {
	from := memberOf(conn.ConnectionState())
	ctx, done, ok := c.admit(ctx, from)
	if !ok {
		return
	}
	defer done()
	defer fault.LogPanic(ctx)
	defer context.AfterFunc(ctx, func() { _ = conn.NetConn().Close() })()
	if handler, ok := c.streams.Load(Protocol(conn.ConnectionState().NegotiatedProtocol)); ok {
		handler.(StreamHandler)(ctx, from, conn)
	}
}
