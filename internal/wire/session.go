package wire

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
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

// maxStreams is how many of the peer's streams are served at once, besides the calls stream. Others wait.
const maxStreams = 4

// StreamHandlers has a handler for each type of stream that an end serves. A stream's type is the kind
// of its first frame, which must be small. The handler reads that frame too.
type StreamHandlers map[Kind]func(ctx context.Context, stream io.ReadWriter) error

// ServeStreams serves the streams that the peer opens, until the link ends. A stream of an unknown
// type gets a Failure frame and is closed. Only a handler's ErrProtocol ends the link. ctx has the logger.
func (c *Conn) ServeStreams(ctx context.Context, handlers StreamHandlers) {
	c.Session.AfterStreamOpens(func() {
		c.streams.Go(func() { c.acceptStreams(ctx, handlers) })
	})
}

func (c *Conn) acceptStreams(ctx context.Context, handlers StreamHandlers) {
	for slots := make(chan struct{}, maxStreams); ; {
		slots <- struct{}{} // the link's end frees them all
		stream, err := c.Session.Accept(c.ctx)
		if err != nil {
			return
		}
		accepted := c.streams.Go(func() {
			defer func() { <-slots }()
			err := fault.Contain(ctx, func() error { return handlers.serve(ctx, stream) })
			// A broken connection shows on the calls stream too, where a Goodbye may still wait to be read.
			if errors.Is(err, ErrProtocol) {
				c.Close(err)
			}
			// Unread bytes would hold up the other streams, and yamux cannot reset one.
			_ = stream.Close()
			_, _ = io.Copy(io.Discard, stream)
		})
		if !accepted {
			return
		}
	}
}

func (handlers StreamHandlers) serve(ctx context.Context, stream io.ReadWriter) error {
	var first header
	if err := first.read(stream); err != nil {
		return err
	}
	if handle := handlers[first.kind()]; handle != nil {
		return handle(ctx, struct {
			io.Reader
			io.Writer
		}{io.MultiReader(bytes.NewReader(first[:]), stream), stream})
	}
	refusal := fault.New(fault.NotFound, "This end of the link serves no stream of type %d.", first.kind())
	_, err := stream.Write(appendFrame(nil, KindFailure, first.id(), mcp.Encode(refusal)))
	return err
}
