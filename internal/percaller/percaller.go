// Package percaller has a semaphore for each caller. In front of a queue that callers share, it keeps
// one caller's backlog out of that queue, so that they take turns.
package percaller

import (
	"context"
	"sync"
)

// Semaphore lets each caller have a number of slots at once. The zero Semaphore is ready for use.
type Semaphore struct {
	mu       sync.Mutex
	byCaller map[string]*slots
}

type slots struct {
	taken chan struct{}
	users int // that hold a slot or wait for one
}

// Acquire waits until caller has fewer than size slots. size must be the same in every call.
func (s *Semaphore) Acquire(ctx context.Context, caller string, size int) (release func(), err error) {
	own := s.join(caller, size)
	select {
	case own.taken <- struct{}{}:
		return func() {
			<-own.taken
			s.leave(caller, own)
		}, nil
	case <-ctx.Done():
		s.leave(caller, own)
		return nil, ctx.Err()
	}
}

func (s *Semaphore) join(caller string, size int) *slots {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byCaller == nil {
		s.byCaller = map[string]*slots{}
	}
	own := s.byCaller[caller]
	if own == nil {
		own = &slots{taken: make(chan struct{}, size)}
		s.byCaller[caller] = own
	}
	own.users++
	return own
}

func (s *Semaphore) leave(caller string, own *slots) {
	s.mu.Lock()
	defer s.mu.Unlock()
	own.users--
	if own.users == 0 {
		delete(s.byCaller, caller)
	}
}
