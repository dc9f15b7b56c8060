// Package signal tells any number of waiters that something has changed.
package signal

import "sync"

// Beacon is ready to use as it is.
type Beacon struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next returns a channel that the next Flash closes. Take it before reading what may change.
func (b *Beacon) Next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		b.next = make(chan struct{})
	}
	return b.next
}

// Flash wakes all who wait.
func (b *Beacon) Flash() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}
