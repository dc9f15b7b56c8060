// Package memory keeps the messages that are in the broker at one time within its memory.
// Each alone has a limit of size, but many together would exhaust any machine.
package memory

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"sync"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/gctune"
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

// Pool is memory for messages, which holders share by the rule of package fair.
// A holder's messages that wait get it in their order.
type Pool struct{ medium, large sizeClass }

// NewPool gives one holder up to limit bytes for large messages, and a quarter as much for
// medium ones. A message that is larger than that counts as the whole of it.
func NewPool(limit int64) *Pool {
	return &Pool{sizeClass{limit: limit / 4}, sizeClass{limit: limit}}
}

// Limit is that of NewPool.
func (p *Pool) Limit() int64 { return p.large.limit }

// Try reserves size bytes for holder, if it may have them now.
func (p *Pool) Try(holder string, size int64) (r Reservation, ok bool) {
	ok = p.TryGrow(&r, holder, size)
	return r, ok
}

// Wait reserves size bytes when holder may have them. The caller must hold none of this
// pool meanwhile, or two could wait for each other.
func (p *Pool) Wait(ctx context.Context, holder string, size int64) (r Reservation, err error) {
	err = p.Grow(ctx, &r, holder, size)
	return r, err
}

// TryGrow is Try for a message whose size shows as it arrives. On failure r stays as it is.
func (p *Pool) TryGrow(r *Reservation, holder string, size int64) bool {
	holder = cmp.Or(r.holder, holder) // what has begun stays with one holder
	class, more := p.shortfall(r, size)
	if more > 0 && !class.try(holder, r.in(class), more) {
		return false
	}
	r.add(class, holder, more)
	return true
}

// Grow is TryGrow that waits. Since it keeps what r holds meanwhile, ctx must have a deadline unless r is empty.
func (p *Pool) Grow(ctx context.Context, r *Reservation, holder string, size int64) error {
	if p.TryGrow(r, holder, size) {
		return nil
	}
	holder = cmp.Or(r.holder, holder)
	class, more := p.shortfall(r, size)
	if err := class.wait(ctx, holder, r.in(class), more); err != nil {
		return err
	}
	r.add(class, holder, more)
	return nil
}

// shortfall says how much more r needs, and of which class, to hold size bytes.
func (p *Pool) shortfall(r *Reservation, size int64) (class *sizeClass, more int64) {
	switch {
	case size <= Small:
		return nil, 0
	case size <= Medium:
		class = &p.medium
	default:
		class = &p.large
	}
	return class, min(size, class.limit) - r.in(class)
}

// sizeClass is the part of a Pool for one range of sizes.
type sizeClass struct {
	limit int64

	mu      sync.Mutex
	usage   fair.Usage
	waiting map[string][]*waiter // by holder
}

type waiter struct {
	has, more int64
	granted   chan struct{}
}

// try lets only a message that has begun go ahead of those that wait, since they wait for its end.
func (c *sizeClass) try(holder string, has, more int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return (has > 0 || len(c.waiting[holder]) == 0) && c.take(holder, has, more)
}

// take treats a message that grows as one that asks for its whole size. It needs c.mu.
func (c *sizeClass) take(holder string, has, more int64) bool {
	c.usage.Release(holder, has)
	allowed := c.usage.Take(c.limit, holder, has+more)
	if !allowed {
		c.usage.Add(holder, has)
	}
	return allowed
}

func (c *sizeClass) wait(ctx context.Context, holder string, has, more int64) error {
	w := &waiter{has, more, make(chan struct{})}
	c.mu.Lock()
	if c.waiting == nil {
		c.waiting = map[string][]*waiter{}
	}
	at := len(c.waiting[holder])
	if has > 0 {
		at = 0
	}
	c.waiting[holder] = slices.Insert(c.waiting[holder], at, w)
	c.grant()
	c.mu.Unlock()

	select {
	case <-w.granted:
		return nil
	case <-ctx.Done():
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	at = slices.Index(c.waiting[holder], w)
	if at < 0 {
		return nil // it was granted just now
	}
	c.waiting[holder] = slices.Delete(c.waiting[holder], at, at+1)
	c.grant()
	return context.Cause(ctx)
}

func (c *sizeClass) release(holder string, size int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.usage.Release(holder, size)
	c.grant()
}

// grant needs c.mu.
func (c *sizeClass) grant() {
	for holder, queue := range c.waiting {
		for len(queue) > 0 && c.take(holder, queue[0].has, queue[0].more) {
			close(queue[0].granted)
			queue = queue[1:]
		}
		if len(queue) == 0 {
			delete(c.waiting, holder)
		} else {
			c.waiting[holder] = queue
		}
	}
}

// Reservation is what one message holds of a Pool. The zero Reservation holds nothing.
type Reservation struct {
	class  *sizeClass
	holder string
	size   int64
}

// in returns what r holds of one class.
func (r *Reservation) in(class *sizeClass) int64 {
	if r.class != class {
		return 0
	}
	return r.size
}

func (r *Reservation) add(class *sizeClass, holder string, more int64) {
	if more <= 0 {
		return
	}
	if r.class != class {
		r.Release()
	}
	*r = Reservation{class, holder, r.size + more}
}

// Held reports whether r holds anything.
func (r *Reservation) Held() bool { return r != nil && r.size > 0 }

// Shrink gives back all but size bytes.
func (r *Reservation) Shrink(size int64) {
	if r == nil || r.size <= size {
		return
	}
	r.class.release(r.holder, r.size-size)
	gctune.Discarded(r.size - size)
	r.size = size
	if size == 0 {
		*r = Reservation{}
	}
}

// Release gives all back. It may be repeated, and r may be nil.
func (r *Reservation) Release() { r.Shrink(0) }

// Replace releases r, and moves what other holds into it. With a nil r it releases other.
func (r *Reservation) Replace(other *Reservation) {
	if r == nil {
		other.Release()
		return
	}
	r.Release()
	*r, *other = *other, Reservation{}
}
