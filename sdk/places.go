package sdk

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

// places bounds the calls of a tool that run at once. One caller's further calls wait in a queue of
// its own, so that they are never ahead of another's. A nil places has no bound.
type places struct {
	all       *semaphore.Weighted
	perCaller int64

	mu      sync.Mutex
	callers map[string]*callerQueue
}

type callerQueue struct {
	own   *semaphore.Weighted
	calls int
}

// newPlaces leaves a place that one caller cannot take, since a call keeps its own until its result has left.
func newPlaces(atOnce int) *places {
	if atOnce <= 0 {
		return nil
	}
	return &places{
		all: semaphore.NewWeighted(int64(atOnce)), perCaller: int64(max(atOnce-1, 1)), callers: map[string]*callerQueue{},
	}
}

// acquire waits for a place.
func (p *places) acquire(ctx context.Context) (release func(), err error) {
	if p == nil {
		return func() {}, nil
	}
	caller := CallerOf(ctx)
	id := string(caller.Kind) + " " + caller.ID
	own := p.count(id, 1).own
	if err := own.Acquire(ctx, 1); err != nil {
		p.count(id, -1)
		return nil, err
	}
	leaveQueue := func() {
		own.Release(1)
		p.count(id, -1)
	}
	if err := p.all.Acquire(ctx, 1); err != nil {
		leaveQueue()
		return nil, err
	}
	return func() {
		p.all.Release(1)
		leaveQueue()
	}, nil
}

// count keeps a caller's queue for as long as it has calls.
func (p *places) count(id string, change int) *callerQueue {
	p.mu.Lock()
	defer p.mu.Unlock()
	queue := p.callers[id]
	if queue == nil {
		queue = &callerQueue{own: semaphore.NewWeighted(p.perCaller)}
		p.callers[id] = queue
	}
	queue.calls += change
	if queue.calls == 0 {
		delete(p.callers, id)
	}
	return queue
}
