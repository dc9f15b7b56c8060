package web

import (
	"context"
	"net"
	"net/http"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

// A client must take each step of a response within stallTimeout. There is no
// limit on the whole.
const (
	stallTimeout = time.Minute
	step         = 64 << 10
)

// Buffered is what the server holds by itself, so that such a write never waits.
const Buffered = 1 << 10

// RecordListener goes beneath TLS, so that Write needs fewer system calls.
type RecordListener struct{ net.Listener }

// Accept implements net.Listener.
func (l RecordListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return wire.NewRecordConn(conn), nil
}

type connKey struct{}

// WithConn is the ConnContext of a server that has a RecordListener.
func WithConn(ctx context.Context, conn net.Conn) context.Context {
	return context.WithValue(ctx, connKey{}, wire.RecordsOf(conn))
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
	var records *wire.RecordConn
	if r.ProtoMajor == 1 { // HTTP/2 shares its connection
		records, _ = r.Context().Value(connKey{}).(*wire.RecordConn)
	}
	control := http.NewResponseController(w)
	// Over HTTP/2 a deadline fires even when nothing is being written.
	defer control.SetWriteDeadline(time.Time{})
	for _, data := range parts {
		for len(data) > 0 {
			_ = control.SetWriteDeadline(time.Now().Add(stallTimeout)) // Write reports a dead connection
			n, err := records.WriteThrough(w, data[:min(len(data), step)])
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
