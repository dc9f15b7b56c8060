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

// judge notes how a QUIC session has fared. Some firewalls pass a handshake and
// little more, and there QUIC would win every race and serve none.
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
	if d.quicFailures() >= 2 { // one may be chance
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
