package wire

import (
	"context"
	"io"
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
