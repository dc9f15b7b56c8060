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

// Session is one connection that carries streams. Streams are never closed one
// by one: they end with the session.
type Session interface {
	Open(ctx context.Context) (io.ReadWriter, error)
	Accept(ctx context.Context) (io.ReadWriter, error)
	// Silence is the time since the peer's last byte.
	Silence() time.Duration
	// Transport is TransportTCP or TransportQUIC.
	Transport() string
	Close() error
}
