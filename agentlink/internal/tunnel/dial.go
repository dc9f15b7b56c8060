package tunnel

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/trust"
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

// dialer opens sessions to the broker.
type dialer struct {
	endpoint, token string
	tls             *tls.Config
	transport       http.RoundTripper
	preferQUIC      bool
	quicAddress     string

	// Tunnel.Run and its link's watchTransport take turns with these, so they need no lock.
	lastRecorded  *wire.QUICSession
	earlyFailures int // QUIC sessions, in a row
}

// recordQUIC counts a session that failed early. Some firewalls pass a handshake and
// little more; there QUIC would win every race against TCP, and then carry nothing.
func (d *dialer) recordQUIC(session *wire.QUICSession) {
	const healthyPackets = 32
	if session.Packets() >= healthyPackets {
		d.earlyFailures = 0
	} else if d.lastRecorded != session {
		d.earlyFailures++
	}
	d.lastRecorded = session
}

func newDialer(opts Options) (*dialer, error) {
	endpoint, err := ParseEndpoint(opts.Endpoint)
	if err != nil {
		return nil, err
	}
	d := &dialer{endpoint: opts.Endpoint, token: opts.Token}
	d.quicAddress = net.JoinHostPort(endpoint.Hostname(), cmp.Or(endpoint.Port(), "443"))
	if d.tls, err = TLSConfig(opts.CA); err != nil {
		return nil, err
	}
	d.transport = NewHTTPTransport(d.tls)
	switch strings.ToLower(opts.Transport) {
	case "", wire.TransportTCP:
	case wire.TransportQUIC:
		if reason := WhyNotQUIC(endpoint); reason != "" {
			opts.Log.Warn().Msg("using TCP in place of QUIC, because " + reason)
		} else {
			d.preferQUIC = true
		}
	default:
		return nil, fmt.Errorf("the transport %q is unknown; choose tcp or quic", opts.Transport)
	}
	return d, nil
}

func (d *dialer) dialTCP(ctx context.Context) (wire.Session, error) {
	ctx, cancel := context.WithTimeout(ctx, DialTimeout)
	defer cancel()
	return wire.DialWebSocket(ctx, d.transport, d.endpoint, d.token)
}

// dial returns the first transport that connects. Only the winner sends a hello.
func (d *dialer) dial(ctx context.Context) (wire.Session, error) {
	if !d.preferQUIC {
		return d.dialTCP(ctx)
	}
	if d.earlyFailures >= 2 { // one failure may be chance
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
		session, err := wire.DialQUIC(race, d.quicAddress, d.tls)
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
		for l.replacement == nil && clock.Sleep(ctx, quicRetry<<min(l.dialer.earlyFailures, 5)) {
			l.replacement, _ = wire.DialQUIC(ctx, l.dialer.quicAddress, l.dialer.tls) // TCP serves until it works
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

const (
	minRedial = 100 * time.Millisecond
	// maxRedial brings a lone node back within 3 s of its broker.
	maxRedial = 2 * time.Second
	// refusedRedial applies where only a person can fix the cause.
	refusedRedial = 10 * time.Second
)

// redial decides the pause before each attempt to link.
type redial struct {
	hints atomic.Pointer[wire.FleetHints]

	mu       sync.Mutex
	backoff  backoff.ExponentialBackOff
	retrying bool // an attempt has failed since the last link
}

func newRedial() *redial {
	// Each pause lies between half of its ceiling and all of it, which is three quarters of it ± a third.
	r := &redial{backoff: backoff.ExponentialBackOff{
		InitialInterval: minRedial * 3 / 4, MaxInterval: maxRedial * 3 / 4, Multiplier: 2, RandomizationFactor: 1.0 / 3,
	}}
	r.hints.Store(new(wire.FleetHints))
	return r
}

func (r *redial) reset() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.backoff.Reset()
	r.retrying = false
}

func (r *redial) wait(ctx context.Context, cause error) { clock.Sleep(ctx, r.next(cause)) }

func (r *redial) next(cause error) time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	code := fault.CodeOf(cause)
	pause := r.backoff.NextBackOff()
	switch {
	case code == fault.Unauthorized, code == fault.VersionMismatch, code == fault.DuplicateIdentity:
		pause = refusedRedial/2 + jitter(refusedRedial/2)
	case errors.Is(cause, wire.ErrProtocol):
		pause = maxRedial/2 + jitter(maxRedial/2)
	}
	// One lost link is redialled at once. If the broker said it is stopping, or does
	// not answer, the whole fleet is waiting too.
	if r.retrying || code == fault.Unavailable {
		pause += jitter(r.hints.Load().Spread)
	}
	r.retrying = true
	return pause
}

func jitter(limit time.Duration) time.Duration {
	return rand.N(max(limit, 1)) //nolint:gosec // not a secret
}

// ParseEndpoint refuses any address to which the token would travel in the clear.
func ParseEndpoint(text string) (*url.URL, error) { return trust.ParseEndpoint(text, "device token") }

// WhyNotQUIC says why QUIC cannot be used for endpoint, or returns "".
func WhyNotQUIC(endpoint *url.URL) string {
	if endpoint.Scheme != "https" {
		return "the endpoint is plain HTTP"
	}
	if proxy, _ := http.ProxyFromEnvironment(&http.Request{URL: endpoint}); proxy != nil {
		return "a proxy variable is set, and QUIC would go around it"
	}
	return ""
}

// NewHTTPTransport speaks HTTP/1.1, which a WebSocket needs, and keeps no idle connection.
func NewHTTPTransport(tlsConfig *tls.Config) http.RoundTripper {
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment, TLSClientConfig: tlsConfig, DisableKeepAlives: true,
		TLSHandshakeTimeout: 10 * time.Second,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := (&net.Dialer{Timeout: 5 * time.Second, KeepAlive: -1}).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return wire.NewRecordConn(conn), nil
		},
	}
}

// TLSConfig trusts the certificate ca, in PEM, or the system's roots if ca is empty.
func TLSConfig(ca string) (*tls.Config, error) {
	config, ok := trust.TLS(ca)
	if !ok {
		return nil, errors.New("the certificate in the identity file is damaged; remove the file and pair again")
	}
	return config, nil
}

// ExplainTLS adds the usual remedy to the error of an untrusted certificate.
func ExplainTLS(err error) error {
	if _, untrusted := errors.AsType[x509.UnknownAuthorityError](err); untrusted {
		return fmt.Errorf(`%w; for a self-signed broker, pair with the --ca-pin that "nexusd pair" prints`, err)
	}
	return err
}
