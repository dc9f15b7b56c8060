package wire

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/quic-go/quic-go"
)

// ALPN names the link in a QUIC handshake.
const ALPN = "nexusd-link"

// QUICConfig returns the settings that both ends share.
func QUICConfig(timing Timing) *quic.Config {
	return &quic.Config{
		MaxIdleTimeout:             timing.Silence,
		MaxIncomingStreams:         1 + maxStreams,
		MaxIncomingUniStreams:      -1,
		MaxStreamReceiveWindow:     streamWindow,
		MaxConnectionReceiveWindow: 2 * streamWindow,
		InitialPacketSize:          1200, // passes VPNs with an MTU of 1280
	}
}

// QUICSession is a Session over QUIC.
type QUICSession struct {
	conn *quic.Conn

	mu       sync.Mutex
	packets  uint64
	lastRead time.Time
}

// NewQUICSession wraps a connection whose handshake is complete.
func NewQUICSession(conn *quic.Conn) *QUICSession {
	return &QUICSession{conn: conn, lastRead: time.Now()}
}

// Open implements Session.
func (s *QUICSession) Open(ctx context.Context) (io.ReadWriteCloser, error) {
	return prioritize(s.conn.OpenStreamSync(ctx))
}

// Accept implements Session.
func (s *QUICSession) Accept(ctx context.Context) (io.ReadWriteCloser, error) {
	return prioritize(s.conn.AcceptStream(ctx))
}

// AfterStreamOpens implements Session. quic-go tells of a stream only through Accept.
func (s *QUICSession) AfterStreamOpens(f func()) { f() }

// prioritize lets the calls stream, which is the first, go ahead of files.
func prioritize(stream *quic.Stream, err error) (io.ReadWriteCloser, error) {
	if err != nil {
		return nil, err
	}
	if stream.StreamID() == 0 {
		stream.SetPriority(0, false)
	}
	return stream, nil
}

// Silence implements Session. quic-go counts packets but does not date them, so
// the answer is as fine as the calls are frequent. Conn asks at each ping.
func (s *QUICSession) Silence() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if packets := s.Packets(); packets != s.packets {
		s.packets = packets
		s.lastRead = time.Now()
	}
	return time.Since(s.lastRead)
}

// Packets counts those that have arrived.
func (s *QUICSession) Packets() uint64 { return s.conn.ConnectionStats().PacketsReceived }

// PeerAddress is where the peer's packets come from now.
func (s *QUICSession) PeerAddress() string { return s.conn.RemoteAddr().String() }

// AckTimeout is how long a packet and its first repeat may take to be acknowledged.
func (s *QUICSession) AckTimeout() time.Duration {
	stats := s.conn.ConnectionStats()
	return 3*stats.SmoothedRTT + 4*stats.MeanDeviation
}

// Transport implements Session.
func (s *QUICSession) Transport() string { return TransportQUIC }

// Close implements Session.
func (s *QUICSession) Close() error { return s.conn.CloseWithError(0, "") }
