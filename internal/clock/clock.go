// Package clock has the waits that the node and the broker both use.
package clock

import (
	"context"
	"sync"
	"time"
)

// Sleep reports whether ctx outlasted d.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Wake ends one wait on c, which has a buffer of one. It never blocks, and wake-ups do not add up.
func Wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// Timer is a time.AfterFunc for state that a lock guards: after Stop, its function never runs.
// Callers hold that lock. The zero Timer is stopped.
type Timer struct{ pending *time.Timer }

// Start has f called after d, with lock held, in place of any earlier function.
func (t *Timer) Start(d time.Duration, lock sync.Locker, f func()) {
	t.Stop()
	var timer *time.Timer
	timer = time.AfterFunc(d, func() {
		lock.Lock()
		defer lock.Unlock()
		if t.pending == timer {
			f()
		}
	})
	t.pending = timer
}

// Stop cancels the pending function, if there is one.
func (t *Timer) Stop() {
	if t.pending != nil {
		t.pending.Stop()
		t.pending = nil
	}
}
