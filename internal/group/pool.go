package group

import (
	"sync"
	"time"
)

// maxIdle is how long a Pool's goroutine waits for more work.
const maxIdle = 500 * time.Millisecond

// Pool runs work on goroutines that it keeps, since a new one spends longer growing its stack than a quick call takes.
// It is ready to use as it is. Go and Wait must not be called at the same time.
type Pool struct {
	work    chan func()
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
	idle := time.NewTimer(maxIdle)
	defer idle.Stop()
	for work != nil {
		work()
		work = nil
		idle.Reset(maxIdle)
		select {
		case work = <-p.work:
		case <-idle.C:
		}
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
