package memory

import (
	"context"
	"slices"
	"sync"

	"github.com/nexusd/nexusd/internal/fair"
)

// Pool is memory for messages, which holders share by the rule of package fair.
// A holder's messages that wait get it in their order.
type Pool struct{ medium, large class }

// NewPool gives one holder up to limit bytes for large messages, and a quarter as much for
// medium ones. A message that is larger than that counts as the whole of it.
func NewPool(limit int64) *Pool {
	return &Pool{class{limit: limit / 4}, class{limit: limit}}
}

// Limit is that of NewPool.
func (p *Pool) Limit() int64 { return p.large.limit }

// Try reserves size bytes for holder, if it may have them now.
func (p *Pool) Try(holder string, size int64) (room Reservation, ok bool) {
	ok = p.TryGrow(&room, holder, size)
	return room, ok
}

// Wait reserves size bytes when holder may have them. The caller must hold none of this
// pool meanwhile, or two could wait for each other.
func (p *Pool) Wait(ctx context.Context, holder string, size int64) (room Reservation, err error) {
	err = p.Grow(ctx, &room, holder, size)
	return room, err
}

// TryGrow is Try for a message whose size shows as it arrives. On failure room stays as it is.
func (p *Pool) TryGrow(room *Reservation, holder string, size int64) bool {
	from, more := p.lacking(room, size)
	if more > 0 && !from.try(holder, room.in(from), more) {
		return false
	}
	room.add(from, holder, more)
	return true
}

// Grow is TryGrow that waits. Since it keeps room meanwhile, ctx must have a deadline unless room is empty.
func (p *Pool) Grow(ctx context.Context, room *Reservation, holder string, size int64) error {
	if p.TryGrow(room, holder, size) {
		return nil
	}
	from, more := p.lacking(room, size)
	if err := from.wait(ctx, holder, room.in(from), more); err != nil {
		return err
	}
	room.add(from, holder, more)
	return nil
}

// lacking says how much more room needs, and of which class, to hold size bytes.
func (p *Pool) lacking(room *Reservation, size int64) (from *class, more int64) {
	switch {
	case size <= Small:
		return nil, 0
	case size <= Medium:
		from = &p.medium
	default:
		from = &p.large
	}
	return from, min(size, from.limit) - room.in(from)
}

// class is the part of a Pool for one range of sizes.
type class struct {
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
func (c *class) try(holder string, has, more int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return (has > 0 || len(c.waiting[holder]) == 0) && c.take(holder, has, more)
}

// take judges a message that grows as one that asks for its whole size. It needs c.mu.
func (c *class) take(holder string, has, more int64) bool {
	c.usage.Release(holder, has)
	allowed := c.usage.Take(c.limit, holder, has+more)
	if !allowed {
		c.usage.Add(holder, has)
	}
	return allowed
}

func (c *class) wait(ctx context.Context, holder string, has, more int64) error {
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

func (c *class) release(holder string, size int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.usage.Release(holder, size)
	c.grant()
}

// grant needs c.mu.
func (c *class) grant() {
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
	from   *class
	holder string
	size   int64
}

// in returns what r holds of one class.
func (r *Reservation) in(from *class) int64 {
	if r.from != from {
		return 0
	}
	return r.size
}

func (r *Reservation) add(from *class, holder string, more int64) {
	if more <= 0 {
		return
	}
	if r.from != from {
		r.Release()
	}
	*r = Reservation{from, holder, r.size + more}
}

// Held reports whether r holds anything.
func (r *Reservation) Held() bool { return r != nil && r.size > 0 }

// Shrink gives back all but size bytes.
func (r *Reservation) Shrink(size int64) {
	if r == nil || r.size <= size {
		return
	}
	r.from.release(r.holder, r.size-size)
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
