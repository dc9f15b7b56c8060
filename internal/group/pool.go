package group

import (
	"sync"
	"sync/atomic"
)

// maxIdle is how many of a Pool's goroutines may wait for work.
const maxIdle = 128

// Pool runs work on goroutines that it keeps, since a new one spends longer growing its stack than a quick call takes.
// It is ready to use as it is. Go and Wait must not be called at the same time.
type Pool struct {
	work    chan func()
	idle    atomic.Int32
	workers sync.WaitGroup
}

// Go runs work at once, however much else is running. Only one goroutine at a time may call it.
func (p *Pool) Go(work func()) {
	if p.work == nil {
		p.work = make(chan func())
	}
	select {
	case p.work <- work:
	default:
		p.workers.Go(func() { p.serve(work) })
	}
}

func (p *Pool) serve(work func()) {
	for work != nil {
		work()
		work = nil
		if p.idle.Add(1) <= maxIdle {
			work = <-p.work
		}
		p.idle.Add(-1)
	}
}

// Wait returns when all work, and every goroutine, has ended.
func (p *Pool) Wait() {
	if p.work != nil {
		close(p.work)
		p.workers.Wait()
		p.work = nil
	}
}
