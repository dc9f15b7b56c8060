package fleet

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	// patience is how long a change waits for those before it, and how long it is then tried again.
	patience = 30 * time.Second
	// After askAfter, a change that other brokers' changes keep getting ahead of asks them to wait.
	askAfter = 200 * time.Millisecond
	// maxYield is how long they do, at most. It is all that an asker's death or freeze costs them.
	maxYield = 500 * time.Millisecond
)

var errBusy = fault.New(fault.Unavailable,
	"Earlier changes of nodes are still waiting for the database. Nothing was written; try again shortly.")

// askToWait carries how long the asker's change has been tried.
const askToWait cluster.Method[time.Duration, struct{}] = "fleet/wait"

// turns orders the changes. A write fails if another broker has written since this one last caught up, so a broker with
// a long queue would never let another through. Only the first of a queue therefore tries, and the one that has tried
// for longest goes first.
type turns struct {
	turn chan struct{} // is filled by the change that is being tried

	turnMu sync.Mutex
	// yieldUntil ends the wait for a change of another broker, which began at yieldTo.
	yieldTo, yieldUntil time.Time
	heard               signal.Signal
}

func (f *Fleet) openTurns() {
	f.turn = make(chan struct{}, 1)
	askToWait.Handle(f.opts.Cluster, func(_ context.Context, tried time.Duration) (struct{}, error) {
		f.turnMu.Lock()
		defer f.turnMu.Unlock()
		now := time.Now()
		if began := now.Add(-tried); now.After(f.yieldUntil) || began.Before(f.yieldTo) {
			f.yieldTo = began
		}
		f.yieldUntil = now.Add(maxYield)
		return struct{}{}, nil
	})
}

// heardFromOthers ends the wait for another broker's change. If that is still to come, it asks again.
func (t *turns) heardFromOthers() {
	t.turnMu.Lock()
	defer t.turnMu.Unlock()
	t.yieldUntil = time.Time{}
	t.heard.Broadcast()
}

// yield waits for a change of another broker that is older than this one, if that has asked.
func (t *turns) yield(began time.Time) {
	t.turnMu.Lock()
	heard, left, older := t.heard.Next(), time.Until(t.yieldUntil), t.yieldTo.Before(began)
	t.turnMu.Unlock()
	if left > 0 && older {
		select {
		case <-heard:
		case <-time.After(left):
		}
	}
}

// alone reports whether this is a single broker.
func (f *Fleet) alone() bool { return f.opts.Cluster == nil }

// change runs do under f.writing. do decides from memory, writes, and only then changes memory, so that it can run
// again when another broker has written first.
func (f *Fleet) change(do func() error) error {
	if f.alone() {
		return f.try(do)
	}
	return f.opts.Store.Change(func() error {
		select {
		case f.turn <- struct{}{}:
			defer func() { <-f.turn }()
		case <-time.After(patience):
			return errBusy
		}
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		for began := time.Now(); ; {
			f.yield(began)
			err := f.try(do)
			if !errors.Is(err, store.ErrStale) {
				return err
			}
			if tried := time.Since(began); tried > askAfter {
				asking, stop := context.WithTimeout(ctx, maxYield/5)
				askToWait.Gather(asking, f.opts.Cluster, tried)
				stop()
			}
			if ctx.Err() != nil || f.opts.Cluster.CatchUp(ctx) != nil {
				return err
			}
		}
	})
}

func (f *Fleet) try(do func() error) error {
	f.writing.Lock()
	defer f.unlock()
	if !f.alone() {
		defer f.opts.Catalog.Revert() // no broker may keep a name that the others lack
	}
	return do()
}

// unlock releases f.writing, and cancels the calls whose callers have lost a node meanwhile.
func (f *Fleet) unlock() {
	recheck := f.mustRecheck
	f.mustRecheck = false
	if f.writing.Unlock(); recheck {
		f.opts.Users.Recheck()
	}
}
