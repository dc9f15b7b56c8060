package tunnel

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// maxWelcome bounds the broker's frames until its Welcome states the real limit.
	maxWelcome = 1 << 20
	// drainTimeout is how long running calls may delay a stop.
	drainTimeout = 5 * time.Second
)

// link is one connection to the broker.
type link struct {
	*Tunnel
	conn        *wire.Conn
	workers     sync.WaitGroup
	welcomed    bool
	timing      wire.Timing
	lanes       atomic.Int32
	replacement wire.Session // the connection that takes over, if one was found
}

// run serves session and returns why it ended, with no goroutine left.
func (l *link) run(ctx context.Context, session wire.Session) (err error) {
	if l.conn, err = openConn(ctx, session, wire.DefaultTiming()); err != nil {
		return err
	}
	defer func() {
		l.conn.Close(err)
		l.conn.Wait()
		l.workers.Wait()
	}()
	l.workers.Go(func() { l.watchTransport(ctx) })

	manifest := l.manifest()
	welcome, err := l.handshake(ctx, manifest)
	if err != nil {
		return err
	}
	l.welcomed = true
	l.opts.Log.Info().Str("node", welcome.Name).Str("transport", session.Transport()).Msg("linked to the broker")
	l.redial.reset()
	l.redial.hints.Store(&welcome.FleetHints)
	l.timing = welcome.Timing
	l.conn.SetPeerFeatures(welcome.Features)
	l.conn.SetTiming(welcome.Timing)
	l.conn.SetLimit(welcome.MaxRequest + wire.Slack)
	l.calls.attach(l.conn, welcome)
	l.serveStreams(l.conn)
	l.workers.Go(func() { l.sendUpdates(ctx, manifest) })

	err = l.receive()
	if fault.Is(err, fault.NodeDisabled) || fault.Is(err, fault.Unauthorized) {
		welcome.Timing.Grace = 0 // the owner has cut this node off: stop its work
	}
	l.calls.detach(welcome.Timing.Grace)
	return err
}

// openConn takes over session, and closes it if it fails.
func openConn(ctx context.Context, session wire.Session, timing wire.Timing) (*wire.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, DialTimeout)
	defer cancel()
	stream, err := session.Open(ctx)
	if err != nil {
		return nil, errors.Join(err, session.Close())
	}
	return wire.NewConn(session, stream, timing, maxWelcome), nil
}

func (l *link) handshake(ctx context.Context, manifest mcp.Raw) (wire.Welcome, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, wire.HandshakeTimeout,
		errors.New("the broker did not answer the hello"))
	defer cancel()
	stop := context.AfterFunc(ctx, func() { l.conn.Close(context.Cause(ctx)) })
	defer stop()

	if l.conn.Session.Transport() == wire.TransportQUIC {
		l.conn.Send(wire.Frame{Kind: wire.KindAuth, Payload: mcp.Quote(l.opts.Token)})
	}
	l.generation++
	hello := wire.Hello{
		Version: wire.Version, Features: wire.Features(), Boot: l.boot, Generation: l.generation, Manifest: manifest,
	}
	hello.Epoch, hello.Held = l.calls.snapshot()
	l.conn.Send(wire.Frame{Kind: wire.KindHello, Payload: mcp.Encode(hello)})
	return wire.Expect[wire.Welcome](l.conn, wire.KindWelcome)
}

func (l *link) receive() error {
	for {
		frame, err := l.conn.Receive()
		if err != nil {
			return err
		}
		switch frame.Kind {
		case wire.KindCall:
			call, err := wire.DecodeCall(frame.Payload)
			if err != nil {
				return err
			}
			l.calls.start(l.conn, frame.ID, call)
		case wire.KindAck, wire.KindCancel:
			l.calls.forget(l.conn, frame.ID)
		case wire.KindHold:
			l.conn.Abort(frame.ID)
		case wire.KindResend:
			l.calls.resend(l.conn, frame.ID)
		case wire.KindFleetHints:
			hints, err := wire.Decode[wire.FleetHints](frame)
			if err != nil {
				return err
			}
			l.redial.hints.Store(&hints)
		case wire.KindWantLanes:
			l.openLanes()
		default:
			return fmt.Errorf("%w: frame kind %d from the broker", wire.ErrProtocol, frame.Kind)
		}
	}
}

// sendUpdates tells the broker of changed tools, and of the node's end.
func (l *link) sendUpdates(ctx context.Context, known mcp.Raw) {
	send := func() {
		if manifest := l.manifest(); !bytes.Equal(manifest, known) {
			known = manifest
			l.conn.Abort(0) // an older one must not arrive after this
			l.conn.Send(wire.Frame{Kind: wire.KindManifest, Payload: manifest})
		}
	}
	for {
		select {
		case <-l.changed:
			send()
		case sent := <-l.flush:
			send()
			close(sent)
		case <-ctx.Done():
			draining, cancel := context.WithTimeout(l.conn.Context(), drainTimeout)
			defer cancel()
			l.calls.drain(draining)
			l.conn.Goodbye(fault.New(fault.NodeOffline, "The node was stopped."))
			return
		case <-l.conn.Context().Done():
			return
		}
	}
}

// serveStreams answers the streams that the broker opens on the link, or on one of its lanes.
func (l *link) serveStreams(conn *wire.Conn) {
	conn.ServeStreams(l.calls.base, wire.StreamHandlers{
		wire.FilesStream: func(ctx context.Context, stream io.ReadWriter) error {
			return wire.ServeFiles(ctx, stream, l.opts.ReadFile)
		},
	})
}

func (l *link) openLanes() {
	for range wire.MaxLanes - l.lanes.Load() {
		l.lanes.Add(1)
		l.workers.Go(func() {
			defer l.lanes.Add(-1)
			// Without lanes, files still travel over the link itself.
			l.opts.Log.Debug().Err(l.serveLane(l.conn.Context())).Msg("a lane for files ended")
		})
	}
}

// serveLane runs a further connection until the broker closes it, or ctx ends.
func (l *link) serveLane(ctx context.Context) error {
	session, err := l.dialer.dialTCP(ctx)
	if err != nil {
		return err
	}
	lane, err := openConn(ctx, session, l.timing)
	if err != nil {
		return err
	}
	defer lane.Wait()
	stop := context.AfterFunc(ctx, func() { lane.Close(context.Cause(ctx)) })
	defer stop()
	hello := wire.Hello{Version: wire.Version, Boot: l.boot, Generation: l.generation, Lane: true}
	lane.Send(wire.Frame{Kind: wire.KindHello, Payload: mcp.Encode(hello)})
	l.serveStreams(lane)
	_, err = lane.Receive()
	lane.Close(err)
	return err
}
