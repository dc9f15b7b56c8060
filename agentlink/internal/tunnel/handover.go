package tunnel

import (
	"context"
	"errors"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/wire"
)

// quicRetry is how often a node that fell back to TCP tries QUIC again. It doubles
// for each connection in a row that died young.
const quicRetry = 15 * time.Second

var errHandover = errors.New("a better connection is ready")

// watchTransport looks, on a node that prefers QUIC, for a connection that should
// replace this one: any, when QUIC has gone quiet, and QUIC, when this is TCP.
func (l *link) watchTransport(stopping context.Context) {
	if !l.dialer.preferQUIC {
		return
	}
	ctx := l.conn.Context()
	if current, onQUIC := l.conn.Session.(*wire.QUICSession); onQUIC {
		defer l.dialer.recordQUIC(current)
		l.replacement = l.failOver(ctx, current)
	} else {
		for l.replacement == nil && clock.Sleep(ctx, quicRetry<<min(l.dialer.quicFailures(), 5)) {
			l.replacement, _ = l.dialer.dialQUIC(ctx) // TCP serves until it works
		}
	}
	if l.replacement != nil && stopping.Err() == nil {
		l.conn.Close(errHandover)
	}
}

// escape dials when a ping brings no packet, and keeps current if that recovers
// first: a short blackout then costs no more than its own length.
func (l *link) failOver(ctx context.Context, current *wire.QUICSession) wire.Session {
	for {
		before := current.Packets()
		l.conn.Ping()
		if !clock.Sleep(ctx, max(wire.MinProbe, l.redial.currentHints().Probe, current.AckTimeout())) {
			return nil
		}
		if current.Packets() != before {
			continue
		}
		l.dialer.recordQUIC(current)
		session, err := l.dialer.dial(ctx)
		switch {
		case err != nil:
			l.redial.wait(ctx, err)
		case current.Packets() == before:
			return session
		default:
			_ = session.Close() // never used
		}
	}
}
