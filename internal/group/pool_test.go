package group

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
)

func TestAPoolsWorkNeverWaitsForOtherWork(t *testing.T) {
	defer goleak.VerifyNone(t)
	const count = 300
	var pool Pool
	var ended atomic.Int32
	for range 3 { // later rounds find idle goroutines
		var started sync.WaitGroup
		started.Add(count)
		for range count {
			pool.Go(func() {
				started.Done()
				started.Wait()
				ended.Add(1)
			})
		}
		started.Wait()
	}
	if pool.Wait(); ended.Load() != 3*count {
		t.Errorf("%d of %d had ended", ended.Load(), 3*count)
	}
}

// The bubble fails if a goroutine is still waiting at its end.
func TestAnIdlePoolHasNoGoroutine(t *testing.T) {
	synctest.Test(t, func(*testing.T) {
		new(Pool).Go(func() {})
		time.Sleep(2 * maxIdle)
	})
}
