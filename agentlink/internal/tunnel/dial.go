package tunnel

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// DialTimeout bounds one attempt to reach the broker.
	DialTimeout = 15 * time.Second
	// Blocked UDP shows only as silence, so TCP starts after quicHeadStart.
	quicHeadStart = 200 * time.Millisecond
	// quicGracePeriod is what QUIC gets after TCP has failed.
	quicGracePeriod = 700 * time.Millisecond
)

// Broker says where a node's broker is, and how each end recognises the other.
type Broker struct {
	Endpoint string
	Token    string
	// CA is the pinned certificate, in PEM. Empty means the system's roots.
	CA string
}

// dialer opens sessions to the broker.
type dialer struct {
	broker      Broker
	tls         *tls.Config
	transport   http.RoundTripper
	preferQUIC  bool
	quicAddress string

	mu            sync.Mutex
	lastRecorded  *wire.QUICSession
	earlyFailures int // QUIC sessions, in a row
}

// recordQUIC counts a session that failed early. Some firewalls pass a handshake and
// little more; there QUIC would win every race against TCP, and then carry nothing.
func (d *dialer) recordQUIC(session *wire.QUICSession) {
	const healthyPackets = 32
	d.mu.Lock()
	defer d.mu.Unlock()
	if session.Packets() >= healthyPackets {
		d.earlyFailures = 0
	} else if d.lastRecorded != session {
		d.earlyFailures++
	}
	d.lastRecorded = session
}

func (d *dialer) quicFailures() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.earlyFailures
}

func newDialer(broker Broker, transport string, log zerolog.Logger) (*dialer, error) {
	endpoint, err := ParseEndpoint(broker.Endpoint)
	if err != nil {
		return nil, err
	}
	d := &dialer{broker: broker, quicAddress: net.JoinHostPort(endpoint.Hostname(), cmp.Or(endpoint.Port(), "443"))}
	if d.tls, err = TLSConfig(broker.CA); err != nil {
		return nil, err
	}
	d.transport = NewHTTPTransport(d.tls)
	switch strings.ToLower(transport) {
	case "", wire.TransportTCP:
	case wire.TransportQUIC:
		if reason := WhyNotQUIC(endpoint); reason != "" {
			log.Warn().Msg("using TCP in place of QUIC, because " + reason)
		} else {
			d.preferQUIC = true
		}
	default:
		return nil, fmt.Errorf("the transport %q is unknown; choose tcp or quic", transport)
	}
	return d, nil
}

func (d *dialer) dialTCP(ctx context.Context) (wire.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, DialTimeout)
	defer cancel()
	return wire.DialWebSocket(ctx, d.transport, d.broker.Endpoint, d.broker.Token)
}

func (d *dialer) dialQUIC(ctx context.Context) (wire.Session, error) {
	session, err := wire.DialQUIC(ctx, d.quicAddress, d.tls)
	if err != nil {
		return nil, err
	}
	return session, nil
}

// dial returns the first transport that connects. Only the winner sends a hello.
func (d *dialer) dial(ctx context.Context) (wire.Session, error) {
	if !d.preferQUIC {
		return d.dialTCP(ctx)
	}
	if d.quicFailures() >= 2 { // one failure may be chance
		if session, err := d.dialTCP(ctx); err == nil {
			return session, nil
		}
	}
	race, finish := context.WithCancel(ctx)
	defer finish()
	headStart, startTCP := context.WithTimeout(race, quicHeadStart)
	defer startTCP()
	overQUIC := make(chan wire.Session, 1)
	go func() {
		session, err := d.dialQUIC(race)
		if err == nil {
			finish()
		}
		startTCP()
		overQUIC <- session
	}()

	<-headStart.Done()
	overTCP, err := d.dialTCP(race)
	if _, refused := errors.AsType[*fault.Error](err); err != nil && !refused {
		clock.Sleep(race, quicGracePeriod)
	}
	finish()
	if session := <-overQUIC; session != nil {
		if overTCP != nil {
			_ = overTCP.Close() // never used
		}
		return session, nil
	}
	return overTCP, err
}

// quicRetry is how often a node that fell back to TCP tries QUIC again. It doubles
// for each connection in a row that failed early.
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

// failOver dials when a ping brings no packet, and keeps current if that recovers
// first: a short outage then costs no more than its own length.
func (l *link) failOver(ctx context.Context, current *wire.QUICSession) wire.Session {
	for {
		before := current.Packets()
		l.conn.Ping()
		if !clock.Sleep(ctx, max(wire.MinProbe, l.redial.hints.Load().Probe, current.AckTimeout())) {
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
