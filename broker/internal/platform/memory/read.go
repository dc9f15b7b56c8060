package memory

import (
	"errors"
	"io"

	"github.com/nexusd/nexusd/internal/mcp"
)

// ErrExhausted reports a message that was cut off for lack of memory.
var ErrExhausted = errors.New("there is no memory for the message")

// Reserving reads a message of unknown length, and past Small has reserve cover it as it doubles.
// It fails with ErrExhausted if reserve refuses, and with mcp.ErrTooLarge past limit.
func Reserving(r io.Reader, limit int64, reserve func(size int64) bool) io.Reader {
	return &reservingReader{source: r, limit: limit, reserve: reserve, covered: Small}
}

type reservingReader struct {
	source               io.Reader
	reserve              func(size int64) bool
	limit, read, covered int64
}

func (r *reservingReader) Read(p []byte) (int, error) {
	n, err := r.source.Read(p)
	r.read += int64(n)
	if r.read > r.limit {
		return n, mcp.ErrTooLarge
	}
	if r.read > r.covered {
		r.covered = min(max(2*r.covered, r.read), r.limit)
		if !r.reserve(r.covered) {
			return 0, ErrExhausted
		}
	}
	return n, err
}
