package web

import (
	"context"
	"io"
	"net/http"
	"time"
)

// A client must read or send each chunk of a body within stallTimeout. There is no limit on the whole.
const (
	stallTimeout = time.Minute
	chunkSize    = 64 << 10
)

// Buffered bytes fit in net/http's own buffer, so such a write never waits.
const Buffered = 1 << 10

// A Coalescer writes p to w, and sends all the TLS records of that write in one system call.
type Coalescer = func(w io.Writer, p []byte) (int, error)

type coalescerKey struct{}

// WithCoalescer returns the context for a connection's requests, which lets Write use that connection's c.
func WithCoalescer(ctx context.Context, c Coalescer) context.Context {
	return context.WithValue(ctx, coalescerKey{}, c)
}

// Write writes data however slowly the client reads, as long as it does.
func Write(w http.ResponseWriter, r *http.Request, data []byte) error {
	if len(data) <= Buffered {
		_, err := w.Write(data)
		return err
	}
	return write(w, r, false, data)
}

// StartStream sets the headers of a response whose parts no proxy should hold back.
func StartStream(w http.ResponseWriter, contentType string) {
	header := w.Header()
	header.Set("Content-Type", contentType)
	header.Set("Cache-Control", "no-store, no-transform")
	header.Set("X-Accel-Buffering", "no")
}

// Flush writes parts, as Write does, and sends them at once.
func Flush(w http.ResponseWriter, r *http.Request, parts ...[]byte) error {
	return write(w, r, true, parts...)
}

func write(w http.ResponseWriter, r *http.Request, flush bool, parts ...[]byte) error {
	send := io.Writer.Write
	if c, ok := r.Context().Value(coalescerKey{}).(Coalescer); ok && r.ProtoMajor == 1 { // HTTP/2 shares its connection
		send = c
	}
	control := http.NewResponseController(w)
	// Over HTTP/2 a deadline fires even when nothing is being written.
	defer control.SetWriteDeadline(time.Time{})
	for _, data := range parts {
		for len(data) > 0 {
			_ = control.SetWriteDeadline(time.Now().Add(stallTimeout)) // Write reports a dead connection
			n, err := send(w, data[:min(len(data), chunkSize)])
			if err != nil {
				return err
			}
			data = data[n:]
		}
	}
	if flush {
		return control.Flush()
	}
	return nil
}
