package wire

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"

	"github.com/nexusd/nexusd/internal/fault"
)

// DialWebSocket opens a Session to the broker at endpoint. The transport must
// speak HTTP/1.1. A refusal comes as the broker's *fault.Error.
func DialWebSocket(ctx context.Context, transport http.RoundTripper, endpoint, token string) (Session, error) {
	upgrade := &upgradeTransport{next: transport}
	//nolint:bodyclose // the library owns the body
	ws, resp, err := websocket.Dial(ctx, endpoint+LinkPath, &websocket.DialOptions{
		HTTPClient: &http.Client{Transport: upgrade, CheckRedirect: NoRedirects},
		HTTPHeader: http.Header{"Authorization": {"Bearer " + token}},
	})
	if err != nil && resp != nil && resp.StatusCode != http.StatusSwitchingProtocols {
		return nil, fault.FromResponse(resp)
	}
	if err != nil {
		return nil, err
	}
	return newYamuxSession(ws, upgrade.socket, true)
}

// NoRedirects keeps a client from taking its credential to another address.
func NoRedirects(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }

// AcceptWebSocket turns an authenticated request into a Session. If it fails, the request has been answered.
func AcceptWebSocket(w http.ResponseWriter, r *http.Request) (Session, error) {
	upgrade := &upgradeWriter{ResponseWriter: w}
	ws, err := websocket.Accept(upgrade, r, nil)
	if err != nil {
		return nil, err
	}
	return newYamuxSession(ws, upgrade.socket, false)
}

// upgradeTransport puts a socket beneath the client's WebSocket.
type upgradeTransport struct {
	next   http.RoundTripper
	socket *socket
}

func (t *upgradeTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	var records *RecordConn
	trace := &httptrace.ClientTrace{GotConn: func(got httptrace.GotConnInfo) {
		records = RecordsOf(got.Conn)
		limitUnsent(got.Conn)
	}}
	resp, err := t.next.RoundTrip(r.WithContext(httptrace.WithClientTrace(r.Context(), trace)))
	if err != nil {
		return nil, err
	}
	if conn, upgraded := resp.Body.(io.ReadWriteCloser); upgraded {
		t.socket = newSocket(conn, records)
		resp.Body = t.socket
	}
	return resp, nil
}

// upgradeWriter puts a socket beneath the server's WebSocket.
type upgradeWriter struct {
	http.ResponseWriter
	socket *socket
}

func (w *upgradeWriter) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffered, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err != nil {
		return nil, nil, err
	}
	limitUnsent(conn)
	w.socket = newSocket(conn, RecordsOf(conn))
	// The 101 has gone, and a quick client's first bytes may have been read ahead.
	if early, _ := buffered.Peek(buffered.Reader.Buffered()); len(early) > 0 {
		w.socket.source = io.MultiReader(bytes.NewReader(bytes.Clone(early)), conn)
	}
	// The layers on both sides buffer already, and a fleet multiplies every byte here.
	const size = 256
	small := bufio.NewReadWriter(bufio.NewReaderSize(w.socket, size), bufio.NewWriterSize(w.socket, size))
	return socketConn{conn, w.socket}, small, nil
}

type socketConn struct {
	net.Conn
	socket *socket
}

func (c socketConn) Read(p []byte) (int, error) { return c.socket.Read(p) }

// socket lies between a WebSocket and its connection. It notes when bytes
// arrive, and joins the library's many small writes into one.
type socket struct {
	io.Closer
	coalescer
	records      *RecordConn // or nil
	source       io.Reader
	start        time.Time
	lastRead     atomic.Int64 // wall clock, nanoseconds
	lastReadMono atomic.Int64 // monotonic clock, from start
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

// yieldToReader yields between large frames. yamux holds a stream's lock while it reads one; with frames back to back
// the stream's reader would starve, and megabytes would pile up in yamux's buffer.
func (c *carrier) yieldToReader() {
	if c.sinceYield >= 2*pieceSize {
		c.sinceYield = 0
		runtime.Gosched()
	}
}

// Write sends a yamux frame in one write, though yamux hands over its header and its body separately.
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

// coalescer joins the writes between hold and release into one.
type coalescer struct {
	to io.Writer

	mu   sync.Mutex
	held *[]byte // not nil while writes are held back
}

func (c *coalescer) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held == nil {
		return c.to.Write(p)
	}
	*c.held = append(*c.held, p...)
	return len(p), nil
}

func (c *coalescer) hold() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held == nil {
		c.held = buffers.Get().(*[]byte)
	}
}

func (c *coalescer) release(write func(io.Writer, []byte) (int, error)) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, err := write(c.to, *c.held)
	putBuffer(c.held)
	c.held = nil
	return err
}

// RecordConn lies beneath TLS, which makes a system call for each record of
// 16 KiB, and can send many records in one.
type RecordConn struct {
	net.Conn
	out coalescer
}

// NewRecordConn wraps a connection that TLS is about to run on.
func NewRecordConn(conn net.Conn) *RecordConn { return &RecordConn{conn, coalescer{to: conn}} }

// RecordsOf returns the RecordConn beneath conn, or nil.
func RecordsOf(conn net.Conn) *RecordConn {
	if secure, ok := conn.(*tls.Conn); ok {
		records, _ := secure.NetConn().(*RecordConn)
		return records
	}
	return nil
}

func (c *RecordConn) Write(p []byte) (int, error) { return c.out.Write(p) }

// WriteThrough writes p to w, which must be c's only writer and end in c. On a nil c it is a plain write.
func (c *RecordConn) WriteThrough(w io.Writer, p []byte) (int, error) {
	const recordSize = 16 << 10
	if c == nil || len(p) <= recordSize {
		return w.Write(p)
	}
	c.out.hold()
	n, err := w.Write(p)
	if sendErr := c.out.release(io.Writer.Write); err == nil {
		err = sendErr
	}
	return n, err
}
