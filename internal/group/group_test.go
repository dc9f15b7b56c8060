package group

import (
	"sync"
	"sync/atomic"
	"testing"
)

func TestWorkIsEitherRefusedOrWaitedFor(t *testing.T) {
	for range 200 {
		var c Group
		var taken, done atomic.Int32
		var askers sync.WaitGroup
		ask := func() {
			if c.Go(func() { done.Add(1) }) {
				taken.Add(1)
			}
		}
		ask()
		for range 8 {
			askers.Go(ask)
		}
		c.Wait()
		waitedFor := done.Load()
		askers.Wait()
		ask()
		if taken.Load() == 0 || taken.Load() != waitedFor {
			t.Fatalf("%d were taken, and %d waited for", taken.Load(), waitedFor)
		}
	}
}
