// Package memory keeps the messages that are in the broker at one time within its memory.
// Each alone has a limit of size, but many together would exhaust any machine.
package memory

import (
	"context"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"golang.org/x/sync/semaphore"

	"github.com/nexusd/nexusd/agentlink/fault"
)

const (
	// Small messages need no room: one costs about what its connection does.
	Small = 32 << 10
	// Medium ones have room of their own, so that they never wait for large ones.
	Medium = 1 << 20
)

// ErrResultLost is for a result that cannot wait where it was made.
var ErrResultLost = fault.New(fault.ResultLost,
	"The call ran, but the broker holds as many large results as its memory allows, and dropped this one. Repeat the call only if that is safe.")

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

// Pool is room for messages, which those that wait get in their order.
type Pool struct{ medium, large class }

type class struct {
	*semaphore.Weighted
	size int64
}

// NewPool has size bytes for large messages, and half as much for medium ones.
// A message that is larger than its room takes all of it.
func NewPool(size int64) *Pool {
	return &Pool{class{semaphore.NewWeighted(size / 2), size / 2}, class{semaphore.NewWeighted(size), size}}
}

// Room is what one message holds of a Pool. The zero Room holds nothing.
type Room struct {
	from *semaphore.Weighted
	size int64
}

func (p *Pool) roomFor(size int64) Room {
	switch {
	case size <= Small:
		return Room{}
	case size <= Medium:
		return Room{p.medium.Weighted, min(size, p.medium.size)}
	}
	return Room{p.large.Weighted, min(size, p.large.size)}
}

// Try takes room for size bytes, if it is free now.
func (p *Pool) Try(size int64) (Room, bool) {
	room := p.roomFor(size)
	if room.from != nil && !room.from.TryAcquire(room.size) {
		return Room{}, false
	}
	return room, true
}

// Wait takes room for size bytes when it is free. The caller must hold none of this
// pool meanwhile, or two could wait for each other.
func (p *Pool) Wait(ctx context.Context, size int64) (Room, error) {
	room := p.roomFor(size)
	if room.from != nil && room.from.Acquire(ctx, room.size) != nil {
		return Room{}, context.Cause(ctx)
	}
	return room, nil
}

// Held reports whether r holds anything.
func (r *Room) Held() bool { return r != nil && r.size > 0 }

// Shrink gives back all but size bytes.
func (r *Room) Shrink(size int64) {
	if r != nil && r.size > size {
		r.from.Release(r.size - size)
		r.size = size
	}
}

// Release gives all back. It may be repeated, and r may be nil.
func (r *Room) Release() { r.Shrink(0) }

// Adopt takes over what other holds, in place of its own. A nil r releases it.
func (r *Room) Adopt(other *Room) {
	if r == nil {
		other.Release()
		return
	}
	r.Release()
	*r, *other = *other, Room{}
}
