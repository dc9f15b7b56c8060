// Package crew owns goroutines that may be asked for while their owner stops. It has no stable API.
package crew

import "sync"

// Crew is ready to use as it is.
type Crew struct {
	mu      sync.Mutex
	closed  bool
	workers sync.WaitGroup
}

// Go runs work in a goroutine that Wait waits for. After Close it runs nothing, and returns false.
func (c *Crew) Go(work func()) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closed {
		c.workers.Go(work)
	}
	return !c.closed
}

// Close refuses further work.
func (c *Crew) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
}

// Wait closes the crew, and returns when its work has ended.
func (c *Crew) Wait() {
	c.Close()
	c.workers.Wait()
}
