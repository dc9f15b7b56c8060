// Package wakeup wakes a plugin's background loop.
package wakeup

import (
	"context"
	"time"
)

// Signal wakes one goroutine. Notifications that arrive while it is busy count as one.
type Signal chan struct{}

// New returns a Signal.
func New() Signal { return make(Signal, 1) }

// Notify never blocks.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait returns after a notification or the end of ctx, and reports whether ctx is still active.
func (s Signal) Wait(ctx context.Context) bool {
	select {
	case <-s:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// WaitFor is Wait that also returns after timeout.
func (s Signal) WaitFor(ctx context.Context, timeout time.Duration) bool {
	limited, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	s.Wait(limited)
	return ctx.Err() == nil
}

// Sleep pauses for d or until ctx ends, and reports whether ctx is still active.
func Sleep(ctx context.Context, d time.Duration) bool { return Signal(nil).WaitFor(ctx, d) }
