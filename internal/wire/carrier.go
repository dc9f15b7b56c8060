package wire

import (
	"context"
	"io"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
)

// socket lies between a WebSocket and its connection. It notes when bytes
// arrive, and joins the library's many small writes into one.
type socket struct {
	io.Closer
	coalescer
	records      *RecordConn // or nil
	source       io.Reader
	start        time.Time
	lastRead     atomic.Int64 // wall clock, nanoseconds
	lastReadMono atomic.Int64 // monotonic clock, from born
}

func newSocket(conn io.ReadWriteCloser, records *RecordConn) *socket {
	s := &socket{Closer: conn, coalescer: coalescer{to: conn}, records: records, source: conn, start: time.Now()}
	s.lastRead.Store(s.start.UnixNano())
	return s
}

func (s *socket) Read(p []byte) (int, error) {
	n, err := s.source.Read(p)
	if n > 0 {
		now := time.Now()
		s.lastRead.Store(now.UnixNano())
		s.lastReadMono.Store(int64(now.Sub(s.start)))
	}
	return n, err
}

// silence takes the longer of two clocks: the monotonic one stands still while
// a laptop sleeps, and the wall clock can be set back.
func (s *socket) silence() time.Duration {
	now := time.Now()
	return max(now.Sub(s.start)-time.Duration(s.lastReadMono.Load()), time.Duration(now.UnixNano()-s.lastRead.Load()))
}

// carrier is the byte stream that yamux runs on.
type carrier struct {
	ws         *websocket.Conn
	socket     *socket
	message    io.Reader // the one being read, or nil
	sinceYield int       // bytes read

	inFrame bool // a yamux header was written, and its body follows
}

func newCarrier(ws *websocket.Conn, s *socket) *carrier {
	ws.SetReadLimit(-1) // messages are streamed, never held whole
	return &carrier{ws: ws, socket: s}
}

func (c *carrier) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil {
		if c.message == nil {
			c.yieldToReader()
			if _, c.message, err = c.ws.Reader(context.Background()); err != nil {
				return 0, err
			}
		}
		//nolint:errorlint // only a bare EOF ends a message; a wrapped one ends the connection
		if n, err = c.message.Read(p); err == io.EOF {
			c.message, err = nil, nil
		}
	}
	c.sinceYield += n
	return n, err
}

// yieldToReader yields between large frames. yamux holds a stream's lock while it
// reads one; with frames back to back the stream's reader would starve, and
// megabytes would pile up in yamux's buffer.
func (c *carrier) yieldToReader() {
	if c.sinceYield >= 2*pieceSize {
		c.sinceYield = 0
		runtime.Gosched()
	}
}

// Write sends a yamux frame in one write, though yamux hands over its header
// and its body separately.
func (c *carrier) Write(p []byte) (int, error) {
	c.socket.hold()
	if err := c.ws.Write(context.Background(), websocket.MessageBinary, p); err != nil {
		return 0, err
	}
	c.inFrame = !c.inFrame && len(p) == yamuxHeaderSize && yamuxBodySize(p) > 0
	if c.inFrame {
		return len(p), nil
	}
	return len(p), c.socket.release(c.socket.records.WriteThrough)
}

func (c *carrier) Close() error {
	// TLS would wait 5 s to say goodbye through a full buffer, and delay the redial.
	if c.socket.records != nil {
		_ = c.socket.records.Close() // CloseNow reports the same
	}
	return c.ws.CloseNow()
}
