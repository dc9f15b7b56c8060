package web

import (
	"net/http"
	"time"
)

// A client must take each step of a response within stallTimeout. There is no
// limit on the whole.
const (
	stallTimeout = time.Minute
	step         = 256 << 10
	// The server buffers this much itself, so such a write never waits.
	buffered = 1 << 10
)

// Write writes data however slowly the client reads, as long as it does.
func Write(w http.ResponseWriter, data []byte) error {
	if len(data) <= buffered {
		_, err := w.Write(data)
		return err
	}
	return write(w, false, data)
}

// Flush writes parts, as Write does, and sends them at once.
func Flush(w http.ResponseWriter, parts ...[]byte) error { return write(w, true, parts...) }

func write(w http.ResponseWriter, flush bool, parts ...[]byte) error {
	control := http.NewResponseController(w)
	// Over HTTP/2 a deadline fires even when nothing is being written.
	defer control.SetWriteDeadline(time.Time{})
	for _, data := range parts {
		for len(data) > 0 {
			_ = control.SetWriteDeadline(time.Now().Add(stallTimeout)) // Write reports a dead connection
			n, err := w.Write(data[:min(len(data), step)])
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
