package percaller

import (
	"context"
	"testing"
	"testing/synctest"
)

func TestACallerWaitsOnlyForItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s Semaphore
		acquired := make(chan func(), 4)
		cancelled, cancel := context.WithCancel(t.Context())
		acquire := func(ctx context.Context, caller string, want int) {
			t.Helper()
			go func() {
				if release, err := s.Acquire(ctx, caller, 1); err == nil {
					acquired <- release
				}
			}()
			synctest.Wait()
			if len(acquired) != want {
				t.Fatalf("%d places are taken, want %d", len(acquired), want)
			}
		}
		acquire(t.Context(), "a", 1)
		acquire(cancelled, "a", 1)
		acquire(t.Context(), "a", 1)
		acquire(t.Context(), "b", 2)
		cancel()
		for range 3 {
			(<-acquired)()
		}
		synctest.Wait()
		if len(s.byCaller) != 0 {
			t.Fatalf("left over: %v", s.byCaller)
		}
	})
}
