package wire

import (
	"context"
	"crypto/sha256"
	"crypto/x509"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"
)

// The transports.
const (
	TransportTCP  = "tcp"
	TransportQUIC = "quic"
)

// streamWindow caps a stream's unread bytes. It must exceed what a download keeps
// in flight. Over TCP most of them wait in the kernel: see yamuxReader.
const streamWindow = 32 << 20

// Session is one connection that carries streams. Closing a stream ends only
// its sending side, and whoever opens one must read it to its end.
type Session interface {
	Open(ctx context.Context) (io.ReadWriteCloser, error)
	Accept(ctx context.Context) (io.ReadWriteCloser, error)
	// AfterStreamOpens calls f, which must not block, at the latest when the peer opens a stream other
	// than the calls stream. So an idle link needs no goroutine in Accept.
	AfterStreamOpens(f func())
	// Silence is the time since the peer's last byte.
	Silence() time.Duration
	// Transport is TransportTCP or TransportQUIC.
	Transport() string
	Close() error
}

// IsLoopback reports whether host, which has no port, names this machine. Only
// there may a credential travel without TLS.
func IsLoopback(host string) bool {
	address, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && address.Unmap().IsLoopback()
}

// Pin is the fingerprint by which a node recognises a broker's own CA.
func Pin(certificate *x509.Certificate) string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256(certificate.Raw))
}
