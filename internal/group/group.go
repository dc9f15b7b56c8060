// Package group owns goroutines that may be asked for while their owner stops.
package group

import "sync"

// Group is ready to use as it is.
type Group struct {
	mu      sync.Mutex
	closed  bool
	workers sync.WaitGroup
}

// Go runs work in a goroutine that Wait waits for. After Close it runs nothing, and returns false.
func (g *Group) Go(work func()) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed {
		g.workers.Go(work)
	}
	return !g.closed
}

// Hold has Wait also wait for release. Only the group's own work may call it, to go on in other goroutines.
func (g *Group) Hold() (release func()) {
	g.workers.Add(1)
	return g.workers.Done
}

// Close refuses further work.
func (g *Group) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
}

// Wait closes the group, and returns when its work has ended.
func (g *Group) Wait() {
	g.Close()
	g.workers.Wait()
}
