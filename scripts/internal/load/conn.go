// Package load is the client of every stack. It speaks just enough HTTP/1.1 to
// check each reply, because net/http's client would take a third of the cores.
package load

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http/httputil"
	"strconv"
	"time"
)

// Target is the address and credentials with which a stack is called.
type Target struct {
	Address string
	Dial    func(address string) (net.Conn, error)
	// TLS is nil for plain HTTP.
	TLS *tls.Config
	// Token and Node go to every stack, so that all get requests of a like size.
	Token, Node string
}

// conn is one keep-alive connection, which closes when its context ends.
type conn struct {
	net.Conn
	in *bufio.Reader

	// session is the last Mcp-Session-Id received.
	session string
}

func (t Target) connect(ctx context.Context) (*conn, error) {
	raw, err := t.Dial(t.Address)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { _ = raw.Close() })
	c := &conn{Conn: raw}
	if t.TLS != nil {
		config := t.TLS.Clone()
		config.ServerName, _, _ = net.SplitHostPort(t.Address) // it has just been dialled
		c.Conn = tls.Client(raw, config)
	}
	c.in = bufio.NewReader(c.Conn)
	return c, nil
}

// exchange sends request and copies the body of a successful response to sink.
func (c *conn) exchange(request []byte, timeout time.Duration, sink io.ReaderFrom) error {
	if err := c.SetDeadline(time.Now().Add(timeout)); err != nil {
		return err
	}
	if _, err := c.Write(request); err != nil {
		return err
	}
	h, err := c.readHead()
	if err != nil {
		return err
	}
	body := io.LimitReader(c.in, h.length)
	if h.chunked {
		body = httputil.NewChunkedReader(c.in)
	}
	if h.status/100 != 2 {
		text, _ := io.ReadAll(io.LimitReader(body, 300)) // the status is error enough
		return fmt.Errorf("HTTP status %d: %s", h.status, text)
	}
	if _, err := sink.ReadFrom(body); err != nil || !h.chunked {
		return err
	}
	return c.readFields(&h) // the trailer
}

type head struct {
	status  int
	length  int64
	chunked bool
}

func (c *conn) readHead() (h head, err error) {
	line, err := c.in.ReadSlice('\n')
	if err != nil {
		return h, err
	}
	rest, isHTTP := bytes.CutPrefix(line, []byte("HTTP/1.1 "))
	code, _, _ := bytes.Cut(rest, []byte(" "))
	if h.status, err = strconv.Atoi(string(code)); err != nil || !isHTTP {
		return h, fmt.Errorf("not an HTTP/1.1 response: %.80q", line)
	}
	err = c.readFields(&h)
	return h, err
}

func (c *conn) readFields(h *head) error {
	for {
		line, err := c.in.ReadSlice('\n')
		name, value, isField := bytes.Cut(line, []byte(":"))
		if err != nil || !isField {
			return err
		}
		value = bytes.TrimSpace(value)
		switch {
		case bytes.EqualFold(name, []byte("Content-Length")):
			if h.length, err = strconv.ParseInt(string(value), 10, 64); err != nil {
				return err
			}
		case bytes.EqualFold(name, []byte("Transfer-Encoding")):
			h.chunked = true
		case bytes.EqualFold(name, []byte("Mcp-Session-Id")) && c.session != string(value):
			c.session = string(value)
		}
	}
}
