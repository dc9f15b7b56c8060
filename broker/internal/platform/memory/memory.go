// Package memory keeps the messages that are in the broker at one time within its memory.
// Each alone has a limit of size, but many together would exhaust any machine.
package memory

import (
	"errors"
	"io"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// Small messages need no reservation: one costs about what its connection does.
	Small = 32 << 10
	// Medium ones have a budget of their own, so that they never wait for large ones.
	Medium = 1 << 20
)

// ErrResultLost is for a result that cannot wait where it was made.
var ErrResultLost = fault.New(fault.ResultLost,
	"The call ran, but the broker already holds as many large results as this credential may have, and dropped this "+
		"one. Repeat the call only if that is safe.")

// Available returns the machine's memory, or the limit of this process's cgroup if that is less.
func Available() int64 { return least(memlimit.FromCgroup, memlimit.FromSystem) }

func least(sources ...memlimit.Provider) int64 {
	const unknown = 1 << 40
	size := uint64(unknown)
	for _, source := range sources {
		if limit, err := source(); err == nil {
			size = min(size, limit)
		}
	}
	return int64(size)
}

// ErrExhausted reports a message that was cut off for lack of memory.
var ErrExhausted = errors.New("there is no memory for the message")

// Reserving reads a message of unknown length, and past Small has reserve cover it as it doubles.
// It fails with ErrExhausted if reserve refuses, and with bounds.ErrTooLarge past limit.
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
		return n, bounds.ErrTooLarge
	}
	if r.read > r.covered {
		r.covered = min(max(2*r.covered, r.read), r.limit)
		if !r.reserve(r.covered) {
			return 0, ErrExhausted
		}
	}
	return n, err
}
