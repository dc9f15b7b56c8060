// Package memory keeps the messages that are in the broker at one time within its memory.
// Each alone has a limit of size, but many together would exhaust any machine.
package memory

import (
	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// Small messages need no room: one costs about what its connection does.
	Small = 32 << 10
	// Medium ones have room of their own, so that they never wait for large ones.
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
