package upstream

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

// maxHead bounds a response's header, together with any 1xx responses before it.
const maxHead = 1 << 20

// loopbackTransport is HTTP/1.1 to a server on this machine. It writes and reads on the caller's goroutine, where
// net/http's transport passes each request through two more; that was half of the node's cost for a call.
type loopbackTransport struct {
	address string

	mu      sync.Mutex
	idle    []*loopbackConn // the last used is last
	sweeper *time.Timer     // set while there are idle connections
}

type loopbackConn struct {
	*net.TCPConn
	source    *io.LimitedReader
	in        *bufio.Reader
	out       *bufio.Writer
	idleSince time.Time
}

func (t *loopbackTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	conn, err := t.connect(req.Context())
	if err != nil {
		return nil, err
	}
	body := &loopbackBody{transport: t, conn: conn}
	body.unwatch = context.AfterFunc(req.Context(), func() { _ = conn.Close() })
	// A server may refuse a large request, and hang up, before it has read it all.
	writeErr := conn.write(req)
	conn.source.N = maxHead
	resp, err := http.ReadResponse(conn.in, req)
	for err == nil && resp.StatusCode < http.StatusOK {
		resp, err = http.ReadResponse(conn.in, req)
	}
	conn.source.N = math.MaxInt64
	if err != nil {
		return nil, errors.Join(cmp.Or(context.Cause(req.Context()), writeErr, err), body.Close())
	}
	body.source = resp.Body
	body.reusable = writeErr == nil && !resp.Close
	resp.Body = body
	if resp.ContentLength == 0 {
		body.release(true)
	}
	return resp, nil
}

// write sends a request whose body, if any, has a known length. Flush reports every failure of the buffer.
func (c *loopbackConn) write(req *http.Request) error {
	head := append(c.out.AvailableBuffer(), req.Method...)
	head = append(append(append(head, ' '), req.URL.RequestURI()...), " HTTP/1.1\r\nHost: "...)
	head = append(append(head, req.URL.Host...), "\r\nContent-Length: "...)
	_, _ = c.out.Write(append(strconv.AppendInt(head, req.ContentLength, 10), "\r\n"...))
	_ = req.Header.WriteSubset(c.out, ownHeaders)
	_, _ = c.out.WriteString("\r\n")
	if req.Body != nil {
		_, _ = io.Copy(c.out, req.Body)
	}
	return c.out.Flush()
}

var ownHeaders = map[string]bool{"Host": true, "Content-Length": true, "Transfer-Encoding": true}

func (t *loopbackTransport) connect(ctx context.Context) (*loopbackConn, error) {
	for conn := t.takeIdle(); conn != nil; conn = t.takeIdle() {
		// stillOpen costs a system call, so a connection that was just used is not checked.
		idle := time.Since(conn.idleSince)
		if idle < idleTimeout && conn.in.Buffered() == 0 && (idle < time.Millisecond || stillOpen(conn.TCPConn)) {
			return conn, nil
		}
		_ = conn.Close()
	}
	conn, err := (&net.Dialer{Timeout: 30 * time.Second}).DialContext(ctx, "tcp", t.address)
	if err != nil {
		return nil, err
	}
	source := &io.LimitedReader{R: conn}
	in := bufio.NewReaderSize(source, 16<<10) // an event stream is read in small steps, however large its events
	return &loopbackConn{TCPConn: conn.(*net.TCPConn), source: source, in: in, out: bufio.NewWriter(conn)}, nil
}

func (t *loopbackTransport) takeIdle() *loopbackConn {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.idle) == 0 {
		return nil
	}
	conn := t.idle[len(t.idle)-1]
	t.idle = t.idle[:len(t.idle)-1]
	return conn
}

func (t *loopbackTransport) keep(conn *loopbackConn) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.idle) == maxIdle {
		return false
	}
	conn.idleSince = time.Now()
	t.idle = append(t.idle, conn)
	if t.sweeper == nil {
		t.sweeper = time.AfterFunc(idleTimeout, func() { t.closeIdle(idleTimeout) })
	}
	return true
}

func (t *loopbackTransport) CloseIdleConnections() { t.closeIdle(0) }

func (t *loopbackTransport) closeIdle(age time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for len(t.idle) > 0 && time.Since(t.idle[0].idleSince) >= age {
		_ = t.idle[0].Close()
		t.idle = t.idle[1:]
	}
	if len(t.idle) > 0 {
		t.sweeper.Reset(idleTimeout)
	} else {
		t.idle, t.sweeper = nil, nil
	}
}

// loopbackBody gives its connection back at its end, and closes it if left unread. Close may be called during a Read.
type loopbackBody struct {
	transport *loopbackTransport
	conn      *loopbackConn
	source    io.Reader
	reusable  bool
	unwatch   func() bool
	released  atomic.Bool
}

func (b *loopbackBody) Read(p []byte) (int, error) {
	n, err := b.source.Read(p)
	if errors.Is(err, io.EOF) {
		b.release(true)
	}
	return n, err
}

func (b *loopbackBody) Close() error {
	b.release(false)
	return nil
}

func (b *loopbackBody) release(ended bool) {
	if b.released.Swap(true) {
		return
	}
	kept := b.unwatch() && ended && b.reusable && b.transport.keep(b.conn)
	if !kept {
		_ = b.conn.Close()
	}
}
