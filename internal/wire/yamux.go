package wire

import (
	"context"
	"io"
	"log"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"
)

// discardLog drops yamux's log: each failure also reaches us as an error.
var discardLog = log.New(io.Discard, "", 0)

// yamuxSession is a Session over a WebSocket.
type yamuxSession struct {
	mux     *yamux.Session
	carrier *carrier
	reader  *yamuxReader
}

// yamuxConn is a carrier that is read through a yamuxReader.
type yamuxConn struct {
	*carrier
	reader *yamuxReader
}

func (c yamuxConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

func (c yamuxConn) Close() error {
	c.reader.close()
	return c.carrier.Close()
}

func newYamuxSession(c *carrier, client bool) (Session, error) {
	config := &yamux.Config{
		AcceptBacklog:       2,         // see maxUnread
		KeepAliveInterval:   time.Hour, // unused, but must be set: Conn has the heartbeat
		MaxStreamWindowSize: streamWindow,
		// A slow link is not a dead one. Silence decides that.
		ConnectionWriteTimeout: time.Hour,
		Logger:                 discardLog,
	}
	start := yamux.Server
	if client {
		start = yamux.Client
	}
	reader := newYamuxReader(c, !client)
	mux, err := start(yamuxConn{c, reader}, config)
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	return &yamuxSession{mux, c, reader}, nil
}

func (s *yamuxSession) Open(context.Context) (io.ReadWriteCloser, error) {
	stream, err := s.mux.OpenStream()
	return &yamuxStream{Stream: stream, reader: s.reader}, err
}

func (s *yamuxSession) Accept(ctx context.Context) (io.ReadWriteCloser, error) {
	stream, err := s.mux.AcceptStreamWithContext(ctx)
	return &yamuxStream{Stream: stream, reader: s.reader}, err
}

func (s *yamuxSession) AfterStreamOpens(f func()) { context.AfterFunc(s.reader.streamOpened, f) }

func (s *yamuxSession) Silence() time.Duration { return s.carrier.socket.silence() }
func (s *yamuxSession) Transport() string      { return TransportTCP }
func (s *yamuxSession) Close() error           { return s.mux.Close() }

// yamuxStream gives back yamux's receive buffer, which otherwise stays as large
// as it ever grew, a while after it was used.
type yamuxStream struct {
	*yamux.Stream
	reader   *yamuxReader
	timerSet atomic.Bool
}

const shrinkAfter = 2 * time.Second

func (s *yamuxStream) Read(p []byte) (int, error) {
	n, err := s.Stream.Read(p)
	s.reader.consumed(n)
	if n > headerSize && s.timerSet.CompareAndSwap(false, true) {
		time.AfterFunc(shrinkAfter, func() {
			s.timerSet.Store(false)
			s.Shrink()
		})
	}
	return n, err
}
