package link

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"math"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	minRedial, maxRedial = 10 * time.Millisecond, 500 * time.Millisecond
	// startTimeout is how long a starting broker waits to hear of the others' links.
	startTimeout = 2 * time.Second
	readBuffer   = 16 << 10
)

var errRedialled = errors.New("the broker has opened a newer connection")

// Relay carries calls on the connections between brokers.
type Relay interface {
	// Dialled gets the connection on which this broker hears of another's links, and sends calls to them.
	Dialled(to cluster.ID, conn *wire.Conn) Receiver
	// Accepted gets the other end of such a connection. The one before it from that broker has ended.
	Accepted(from cluster.ID, conn *wire.Conn) Receiver
}

// Receiver takes the frames of one connection, on one goroutine. It must not wait.
type Receiver interface {
	Receive(wire.Frame) error
	// End follows the last frame.
	End()
}

// mesh has the connections between the brokers: each dials each other one. The maps need the Directory's mu.
type mesh struct {
	relay     Relay
	sources   map[cluster.ID]*source
	listeners map[cluster.ID]*listener
}

// source is a connection that this broker has dialled.
type source struct {
	conn   *wire.Conn
	listed bool // all the links that the other had then have arrived
}

// listener is a connection that another broker has dialled.
type listener struct {
	conn  *wire.Conn
	ended chan struct{}
}

// Start connects to the other brokers, and waits briefly to hear of their links. The Host's Close ends it.
func (d *Directory) Start(relay Relay) {
	if d == nil {
		return
	}
	h := d.host
	d.relay = relay
	h.Cluster.HandleStreams(d.accept)
	h.Workers.Go(func() { d.followMembers(h.Context) })
	h.Workers.Go(func() { d.keepFresh(h.Context) })
	_ = Await(h.Context, &d.changed, startTimeout, func() bool { // the rest is heard later
		d.mu.RLock()
		defer d.mu.RUnlock()
		for _, m := range h.Cluster.Peers() {
			if s := d.sources[m.ID]; s == nil || !s.listed {
				return false
			}
		}
		return true
	})
}

// InTouch returns the other brokers that are connected, each with a context that ends when it no longer is.
func (d *Directory) InTouch() map[cluster.ID]context.Context {
	if d == nil {
		return nil
	}
	d.mu.RLock()
	defer d.mu.RUnlock()
	brokers := map[cluster.ID]context.Context{}
	for id, s := range d.sources {
		brokers[id] = s.conn.Context()
	}
	return brokers
}

func (d *Directory) followMembers(ctx context.Context) {
	c := d.host.Cluster
	for newest := map[cluster.ID]bool{}; ; {
		changed, known := c.Changed(), newest
		newest = map[cluster.ID]bool{}
		for _, m := range c.Members() {
			if newest[m.ID] = true; !known[m.ID] && m.ID != c.Self() {
				d.host.Workers.Go(func() { d.keepDialling(ctx, m.ID) })
			}
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

func (d *Directory) keepDialling(ctx context.Context, to cluster.ID) {
	c := d.host.Cluster
	for pause := minRedial; c.Has(to); pause = min(2*pause, maxRedial) {
		changed := c.Changed()
		if socket, err := c.Dial(ctx, to); err == nil && d.listen(ctx, to, socket) {
			pause = minRedial
		}
		select {
		case <-time.After(pause):
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// listen serves a connection that this broker has dialled, and reports whether the other had answered.
func (d *Directory) listen(ctx context.Context, to cluster.ID, socket *tls.Conn) bool {
	conn := d.newConn(socket)
	defer conn.Wait()
	defer context.AfterFunc(ctx, func() { conn.Goodbye(ErrStopping) })()
	s := &source{conn: conn}
	d.mu.Lock()
	d.sources[to], d.links[to] = s, map[string]place{}
	d.mu.Unlock()
	receiver := d.relay.Dialled(to, conn)
	err := receive(ctx, conn, func(frame wire.Frame) error {
		if frame.Kind != wire.KindPlace {
			return receiver.Receive(frame)
		}
		p, err := wire.Decode[place](frame)
		if p.Node != "" {
			d.learn(to, p)
			return err
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		s.listed = true
		d.changed.Broadcast()
		return err
	})
	receiver.End()
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.sources, to)
	d.loseTouch(to, time.Now().Add(-conn.Session.Silence()))
	if s.listed && ctx.Err() == nil && !fault.Is(err, fault.Unavailable) {
		d.host.Log.Warn().Err(err).Stringer("broker", to).Msg("lost the connection to another broker; dialling again")
	}
	return s.listed
}

// accept serves a connection that another broker has dialled.
func (d *Directory) accept(ctx context.Context, from cluster.ID, socket *tls.Conn) {
	l := &listener{d.newConn(socket), make(chan struct{})}
	defer l.conn.Wait()
	defer close(l.ended)
	defer context.AfterFunc(d.host.Context, func() { l.conn.Goodbye(ErrStopping) })()
	d.mu.Lock()
	earlier := d.listeners[from]
	d.listeners[from] = l
	d.mu.Unlock()
	if earlier != nil { // none of its calls may arrive once the other has been told which have
		earlier.conn.Close(errRedialled)
		<-earlier.ended
	}
	receiver := d.relay.Accepted(from, l.conn)
	d.mu.RLock()
	for _, own := range d.own {
		l.conn.Send(own.frame())
	}
	d.mu.RUnlock()
	l.conn.Send(place{}.frame())
	_ = receive(ctx, l.conn, receiver.Receive) // the other end logs it
	receiver.End()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.listeners[from] == l {
		delete(d.listeners, from)
	}
}

// receive handles frames until the connection ends, and returns why.
func receive(ctx context.Context, conn *wire.Conn, handle func(wire.Frame) error) error {
	err := fault.Contain(ctx, func() error {
		for {
			frame, err := conn.Receive()
			if err == nil {
				err = handle(frame)
			}
			if err != nil {
				return err
			}
		}
	})
	conn.Close(err)
	return err
}

// newConn gives a connection up well before the cluster would give up its broker. Calls survive that.
func (d *Directory) newConn(socket *tls.Conn) *wire.Conn {
	h := d.host
	session := &peerSession{socket: socket, start: time.Now()}
	silence := max(h.PeerSilence/3, time.Second)
	stream := struct {
		io.Reader
		io.Writer
	}{bufio.NewReaderSize(session, readBuffer), socket}
	timing := wire.Timing{Heartbeat: silence / 6, Silence: silence}
	return wire.NewConn(session, stream, timing, math.MaxUint32) // the Relay has the limits
}

// peerSession is a wire.Session that has only its calls stream.
type peerSession struct {
	socket   *tls.Conn
	start    time.Time
	lastRead atomic.Int64 // since start
}

func (s *peerSession) Read(buffer []byte) (int, error) {
	n, err := s.socket.Read(buffer)
	if n > 0 {
		s.lastRead.Store(int64(time.Since(s.start)))
	}
	return n, err
}

func (s *peerSession) Silence() time.Duration {
	return time.Since(s.start) - time.Duration(s.lastRead.Load())
}

// Close leaves out TLS's last message, for which a frozen peer would make it wait.
func (s *peerSession) Close() error { return s.socket.NetConn().Close() }

func (*peerSession) Open(context.Context) (io.ReadWriteCloser, error) {
	return nil, errors.ErrUnsupported
}

func (*peerSession) Accept(context.Context) (io.ReadWriteCloser, error) {
	return nil, errors.ErrUnsupported
}

func (*peerSession) AfterStreamOpens(func()) {}

func (*peerSession) Transport() string { return wire.TransportTCP }
