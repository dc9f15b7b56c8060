package agentlink

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
)

// maxWelcome bounds the broker's frames until its Welcome states the real limit.
const maxWelcome = 1 << 20

var errHandover = errors.New("a better connection is ready")

// keepLinked runs one link after another, never two at once, until ctx ends.
func (a *agent) keepLinked(ctx context.Context) {
	var next wire.Session
	var lastFailure fault.Code
	for ctx.Err() == nil {
		var err error
		var welcomed bool
		if next == nil {
			next, err = a.dialer.dial(ctx)
		}
		if err == nil {
			l := &link{agent: a}
			err = l.run(ctx, next)
			next, welcomed = l.successor, l.welcomed
		}
		if next != nil || ctx.Err() != nil {
			continue
		}
		// Through a long outage, one line says it all.
		if code := fault.Public(err).Code; welcomed || code != lastFailure {
			lastFailure = code
			a.log.Warn().Err(explainTLS(err)).Msg("no link to the broker; dialling again")
		}
		a.redial.wait(ctx, err)
	}
	if next != nil {
		_ = next.Close() // never used
	}
}

// link is one connection to the broker.
type link struct {
	*agent
	conn      *wire.Conn
	helpers   sync.WaitGroup
	welcomed  bool
	successor wire.Session // the connection that takes over, if one was found
}

// run serves session and returns why it ended, with no goroutine left.
func (l *link) run(ctx context.Context, session wire.Session) (err error) {
	opening, cancel := context.WithTimeout(ctx, dialTimeout)
	stream, err := session.Open(opening)
	cancel()
	if err != nil {
		return errors.Join(err, session.Close())
	}
	l.conn = wire.NewConn(session, stream, wire.DefaultTiming(), maxWelcome)
	defer func() {
		l.conn.Close(err)
		l.conn.Wait()
		l.helpers.Wait()
	}()
	l.helpers.Go(func() { l.seekSuccessor(ctx) })

	manifest := l.manifest()
	welcome, err := l.shakeHands(ctx, manifest)
	if err != nil {
		return err
	}
	l.welcomed = true
	l.log.Info().Str("node", welcome.Name).Str("transport", session.Transport()).Msg("linked to the broker")
	l.redial.reset(welcome.Spread)
	l.conn.SetTiming(welcome.Timing)
	l.conn.SetLimit(welcome.MaxRequest + wire.Slack)
	l.calls.attach(l.conn, welcome)
	l.helpers.Go(l.serveFiles)
	l.helpers.Go(func() { l.announce(ctx, manifest) })

	err = l.receive()
	if fault.Is(err, fault.NodeDisabled) || fault.Is(err, fault.Unauthorized) {
		welcome.Timing.Grace = 0 // the owner has cut this node off: stop its work
	}
	l.calls.detach(welcome.Timing.Grace)
	return err
}

func (l *link) shakeHands(ctx context.Context, manifest mcp.Raw) (wire.Welcome, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, wire.HandshakeTimeout, errors.New("the broker did not answer the hello"))
	defer cancel()
	stop := context.AfterFunc(ctx, func() { l.conn.Close(context.Cause(ctx)) })
	defer stop()

	if l.conn.Session.Transport() == wire.TransportQUIC {
		l.conn.Send(wire.Frame{Kind: wire.KindAuth, Payload: mcp.Quote(l.dialer.identity.Token)})
	}
	l.attempts++
	hello := wire.Hello{Version: wire.Version, Boot: l.boot, Generation: l.attempts, Manifest: manifest}
	hello.Epoch, hello.Held = l.calls.inventory()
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
		default:
			return fmt.Errorf("%w: frame kind %d from the broker", wire.ErrProtocol, frame.Kind)
		}
	}
}

func (l *link) serveFiles() {
	stream, err := l.conn.Session.Accept(l.conn.Context())
	if err == nil {
		err = wire.ServeFiles(stream, l.files.Read)
	}
	// Any other failure also ends the calls stream, where a Goodbye may still wait.
	if errors.Is(err, wire.ErrProtocol) {
		l.conn.Close(err)
	}
}

// announce tells the broker of changed tools, and of the node's end.
func (l *link) announce(ctx context.Context, known mcp.Raw) {
	for {
		select {
		case <-l.changed:
			if manifest := l.manifest(); !bytes.Equal(manifest, known) {
				known = manifest
				l.conn.Abort(0) // an older one must not arrive after this
				l.conn.Send(wire.Frame{Kind: wire.KindManifest, Payload: manifest})
			}
		case <-ctx.Done():
			draining, cancel := context.WithTimeout(l.conn.Context(), drainPatience)
			defer cancel()
			l.calls.drain(draining)
			l.conn.Goodbye(fault.New(fault.NodeOffline, "The node was stopped."))
			return
		case <-l.conn.Context().Done():
			return
		}
	}
}

// seekSuccessor looks, on a node that prefers QUIC, for a connection that should
// replace this one: any, when QUIC has gone quiet, and QUIC, when this is TCP.
func (l *link) seekSuccessor(stopping context.Context) {
	if !l.dialer.preferQUIC {
		return
	}
	ctx := l.conn.Context()
	if current, onQUIC := l.conn.Session.(*wire.QUICSession); onQUIC {
		l.successor = l.escape(ctx, current)
	} else {
		for l.successor == nil && sleep(ctx, quicRetry) {
			l.successor, _ = l.dialer.dialQUIC(ctx) // TCP serves until it works
		}
	}
	if l.successor != nil && stopping.Err() == nil {
		l.conn.Close(errHandover)
	}
}

// escape dials only while current is overdue, and keeps current if it recovers:
// a short blackout then costs no more than its own length.
func (l *link) escape(ctx context.Context, current *wire.QUICSession) wire.Session {
	for sleep(ctx, wire.QUICKeepAlive/4) {
		if !current.Overdue() {
			continue
		}
		session, err := l.dialer.dial(ctx)
		switch {
		case err != nil:
			l.redial.wait(ctx, err)
		case current.Overdue():
			return session
		default:
			_ = session.Close() // never used
		}
	}
	return nil
}

// sleep reports whether ctx outlasted d.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
