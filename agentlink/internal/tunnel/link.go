// Package tunnel is the node's end of the link. It dials the broker, again whenever the link is lost,
// and runs each call that arrives at most once.
package tunnel

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// flushTimeout ends the wait for a link that is away. Its hello will carry the manifest.
const flushTimeout = time.Second

// Options say whom a Tunnel dials, and what it serves.
type Options struct {
	Endpoint, Token string
	// CA is the pinned certificate, in PEM. Empty means the system's roots.
	CA string
	// Transport is "tcp", the default, or "quic", which falls back to TCP.
	Transport string
	// Execute runs one call, on a goroutine of its own.
	Execute executor
	// Manifest returns what the node offers now.
	Manifest func() wire.Manifest
	// ReadFile fills the whole buffer from a published file.
	ReadFile func(read wire.FileRead, buffer []byte) error
	// WriteFile stores a chunk of an upload.
	WriteFile func(write wire.FileWrite, data []byte) error
	Log       zerolog.Logger
}

// Tunnel keeps a node linked to its broker.
type Tunnel struct {
	opts       Options
	dialer     *dialer
	calls      *callTable
	redial     *redial
	boot       string             // names this process to the broker
	generation uint64             // counts this process's hellos
	changed    chan struct{}      // the manifest may have changed
	flush      chan chan struct{} // asks the link to send the manifest, and then to close the channel
	publicURL  atomic.Value       // a string
	uploads    atomic.Bool
}

// New checks the options, and dials nothing yet.
func New(opts Options) (*Tunnel, error) {
	dialer, err := newDialer(opts)
	if err != nil {
		return nil, err
	}
	return &Tunnel{
		opts: opts, dialer: dialer, calls: newCallTable(opts.Execute, opts.Log), redial: newRedial(),
		boot: rand.Text(), changed: make(chan struct{}, 1), flush: make(chan chan struct{}),
	}, nil
}

// Run serves one link after another, never two at once, until ctx ends. It returns when no call is running.
func (t *Tunnel) Run(ctx context.Context) {
	defer t.calls.close()
	var next wire.Session
	var lastFailure fault.Code
	for ctx.Err() == nil {
		l := &link{Tunnel: t}
		var err error
		if next == nil {
			next, err = t.dialer.dial(ctx)
		}
		if err == nil {
			err = l.run(ctx, next)
			next = l.replacement
		}
		if next != nil || ctx.Err() != nil {
			continue
		}
		// A long outage is logged once.
		if code := fault.CodeOf(err); l.welcomed || code != lastFailure {
			lastFailure = code
			t.opts.Log.Warn().Err(ExplainTLS(err)).Msg("no link to the broker; dialling again")
		}
		t.redial.wait(ctx, err)
	}
	if next != nil {
		_ = next.Close() // never used
	}
}

// PublicURL is the address at which browsers reach the broker. It is empty until a broker has said so.
func (t *Tunnel) PublicURL() string {
	address, _ := t.publicURL.Load().(string)
	return address
}

// CarriesUploads reports whether the broker of the latest link can send files.
func (t *Tunnel) CarriesUploads() bool { return t.uploads.Load() }

// MaxResult is the broker's limit on a result, or zero before the first link.
func (t *Tunnel) MaxResult() int64 { return t.calls.maxResult.Load() }

// Interrupt cancels the calls to one server. Each still reports its own outcome.
func (t *Tunnel) Interrupt(server string) { t.calls.interrupt(server) }

// ManifestChanged has the manifest sent again if it differs. It never blocks.
func (t *Tunnel) ManifestChanged() { clock.Wake(t.changed) }

// FlushManifest puts the tools on the link ahead of the answer to the request that changed them.
func (t *Tunnel) FlushManifest() {
	sent := make(chan struct{})
	select {
	case t.flush <- sent:
		<-sent
	case <-time.After(flushTimeout):
	}
}

// manifest encodes what the node offers now. If that is too much for the link,
// the largest servers are listed as failed instead.
func (t *Tunnel) manifest() mcp.Raw {
	manifest := t.opts.Manifest()
	encoded := mcp.Encode(manifest)
	for range manifest.Servers {
		if len(encoded) <= wire.MaxManifest {
			break
		}
		largest := slices.MaxFunc(manifest.Servers, func(x, y wire.Server) int {
			return cmp.Compare(len(mcp.Encode(x)), len(mcp.Encode(y)))
		}).Name
		i := slices.IndexFunc(manifest.Servers, func(s wire.Server) bool { return s.Name == largest })
		manifest.Servers[i] = wire.Server{
			Name: largest, Status: wire.ServerFailed, Tools: []mcp.Raw{},
			Error: fmt.Sprintf("the node's tool definitions together are over %d MiB", wire.MaxManifest>>20),
		}
		encoded = mcp.Encode(manifest)
	}
	return encoded
}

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
	welcome, claims, err := l.handshake(ctx, manifest)
	if err != nil {
		return err
	}
	l.welcomed = true
	l.opts.Log.Info().Str("node", welcome.Name).Str("transport", session.Transport()).Msg("linked to the broker")
	l.redial.reset()
	l.redial.hints.Store(&welcome.FleetHints)
	l.timing = welcome.Timing
	l.publicURL.Store(welcome.PublicURL)
	l.conn.SetPeerFeatures(welcome.Features)
	l.uploads.Store(l.conn.Supports(wire.FeatureUploads))
	l.conn.SetTiming(welcome.Timing)
	l.conn.Ping() // the round trip bears on whether the first results are compressed
	l.conn.SetLimit(welcome.MaxRequest + wire.Slack)
	l.calls.attach(l.conn, welcome, claims)
	l.serveStreams(l.conn)
	l.workers.Go(func() { l.sendUpdates(ctx, manifest) })

	err = l.receive()
	if fault.Is(err, fault.NodeDisabled) || fault.Is(err, fault.Unauthorized) {
		welcome.Timing = wire.Timing{} // the owner has cut this node off: stop its work
	}
	l.calls.detach(welcome.Timing)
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

func (l *link) handshake(ctx context.Context, manifest mcp.Raw) (wire.Welcome, claims, error) {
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
	return readWelcome(l.conn)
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
		case wire.KindKeep:
			l.calls.keep(frame.ID)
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
		wire.WritesStream: func(ctx context.Context, stream io.ReadWriter) error {
			return wire.ServeWrites(ctx, stream, l.opts.WriteFile)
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
