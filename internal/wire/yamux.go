package wire

import (
	"context"
	"encoding/binary"
	"io"
	"log"
	"net"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
	"github.com/hashicorp/yamux"

	"github.com/nexusd/nexusd/internal/clock"
)

// discardLog drops yamux's log: each failure also reaches us as an error.
var discardLog = log.New(io.Discard, "", 0)

// yamuxSession is a Session over a WebSocket.
type yamuxSession struct {
	mux    *yamux.Session
	socket *socket
	reader *yamuxReader
}

// yamuxConn is a carrier that is read through a yamuxReader.
type yamuxConn struct {
	*carrier
	reader *yamuxReader
}

func (c yamuxConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

func (c yamuxConn) Close() error {
	c.reader.close()
	c.reader.noteEnd()
	return c.carrier.Close()
}

func newYamuxSession(ws *websocket.Conn, s *socket, client bool) (Session, error) {
	ws.SetReadLimit(-1) // messages are streamed, never held whole
	c := &carrier{ws: ws, socket: s}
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
	return &yamuxSession{mux, s, reader}, nil
}

func (s *yamuxSession) Open(context.Context) (io.ReadWriteCloser, error) {
	stream, err := s.mux.OpenStream()
	return &yamuxStream{Stream: stream, reader: s.reader}, err
}

func (s *yamuxSession) Accept(ctx context.Context) (io.ReadWriteCloser, error) {
	stream, err := s.mux.AcceptStreamWithContext(ctx)
	return &yamuxStream{Stream: stream, reader: s.reader}, err
}

func (s *yamuxSession) AfterStreamOpens(f func()) {
	if s.reader.onStream.Store(&f); s.reader.streamOpened.Load() {
		callOnce(&s.reader.onStream)
	}
}

func callOnce(waiting *atomic.Pointer[func()]) {
	if f := waiting.Swap(nil); f != nil {
		(*f)()
	}
}

// afterInput has f, which must not block, called once when there is something to read or the calls stream ends. If that
// is so already, it only returns false.
func (s *yamuxSession) afterInput(f func()) bool {
	r := s.reader
	r.onInput.Store(&f)
	return r.unread.Load() == 0 && !r.callsEnded.Load() || r.onInput.Swap(nil) == nil
}

func (s *yamuxSession) Silence() time.Duration { return s.socket.silence() }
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

// The parts of a yamux header that matter here: a version, a type, flags, a stream id and a length.
const (
	yamuxHeaderSize  = 12
	yamuxData        = 0     // a type
	yamuxPing        = 2     // a type
	yamuxSYN         = 1     // the flag that opens a stream
	yamuxFINOrRST    = 4 | 8 // those that end one
	yamuxCallsStream = 1     // the id of the client's first stream
)

const (
	// maxSegment is the longest data frame that yamux gets. It holds a chunk of a file.
	maxSegment = 2 * MaxChunk
	// maxUnread is more than the streams that yamux has not handed over can hold, so they stall no other.
	maxUnread = 1 << 20
)

func yamuxBodySize(header []byte) uint32 {
	if header[1] != yamuxData {
		return 0
	}
	return binary.BigEndian.Uint32(header[8:])
}

// yamuxReader passes a peer's frames to yamux, which by itself would allocate whatever length a frame
// announces, and buffer a whole window for a reader that is busy. This cuts long frames into segments
// and, if it pauses, stops reading the connection while too much is unread.
type yamuxReader struct {
	source io.Reader
	// Only the broker pauses. If both ends did, each could wait to send a window update to the other.
	pauses bool

	header                [yamuxHeaderSize]byte
	headerLeft            []byte // what yamux has not read of it
	segmentLeft, bodyLeft uint32 // bodyLeft is what follows this segment

	onStream, onInput atomic.Pointer[func()]
	// streamOpened is set once the peer has opened a stream other than the calls stream.
	streamOpened, callsEnded atomic.Bool

	unread  atomic.Int64
	drained chan struct{}
	closed  context.Context
	close   context.CancelFunc
}

func newYamuxReader(source io.Reader, pauses bool) *yamuxReader {
	r := &yamuxReader{source: source, pauses: pauses, drained: make(chan struct{}, 1)}
	r.closed, r.close = context.WithCancel(context.Background())
	return r
}

func (r *yamuxReader) Read(p []byte) (int, error) {
	if len(r.headerLeft) == 0 && r.segmentLeft == 0 {
		if err := r.nextSegment(); err != nil {
			return 0, err
		}
	}
	if len(r.headerLeft) > 0 {
		n := copy(p, r.headerLeft)
		r.headerLeft = r.headerLeft[n:]
		return n, nil
	}
	n, err := r.source.Read(p[:min(len(p), int(r.segmentLeft))])
	r.segmentLeft -= uint32(n)
	return n, err
}

func (r *yamuxReader) nextSegment() error {
	if r.bodyLeft > 0 {
		binary.BigEndian.PutUint16(r.header[2:], 0) // the first segment had the flags
	} else {
		if _, err := io.ReadFull(r.source, r.header[:]); err != nil {
			return err
		}
		r.bodyLeft = yamuxBodySize(r.header[:])
	}
	// Neither end sends yamux's pings, and it would start a goroutine for each that a peer did send.
	if r.header[1] == yamuxPing {
		return violation("a yamux ping")
	}
	switch flags, calls := r.header[3], binary.BigEndian.Uint32(r.header[4:]) == yamuxCallsStream; {
	case flags&yamuxSYN != 0 && !calls:
		r.streamOpened.Store(true)
		callOnce(&r.onStream)
	case flags&yamuxFINOrRST != 0 && calls:
		r.noteEnd()
	}
	r.headerLeft = r.header[:]
	if r.bodyLeft == 0 {
		return nil
	}
	for r.pauses && r.unread.Load() > maxUnread {
		select {
		case <-r.drained:
		case <-r.closed.Done():
			return net.ErrClosed
		}
	}
	r.segmentLeft = min(r.bodyLeft, maxSegment)
	r.bodyLeft -= r.segmentLeft
	r.unread.Add(int64(r.segmentLeft))
	callOnce(&r.onInput)
	binary.BigEndian.PutUint32(r.header[8:], r.segmentLeft)
	return nil
}

func (r *yamuxReader) noteEnd() {
	r.callsEnded.Store(true)
	callOnce(&r.onInput)
}

// consumed notes that n bytes have been read from a stream.
func (r *yamuxReader) consumed(n int) {
	left := r.unread.Add(-int64(n))
	if left <= maxUnread && left+int64(n) > maxUnread {
		clock.Wake(r.drained)
	}
}
