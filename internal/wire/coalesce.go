package wire

import (
	"crypto/tls"
	"io"
	"net"
	"sync"
)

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

// WriteThrough writes p to w, which must be c's only writer and end in c. On a nil
// c it is a plain write.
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
