//go:build linux

package limits

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/proc"
)

const watchEvery = 5 * time.Millisecond

// watchdog stands in for a cgroup's OOM killer, and needs no privilege.
type watchdog struct {
	end     context.CancelFunc
	running sync.WaitGroup
	// peak is in KiB.
	peak    atomic.Int64
	overCap error
}

// watch counts the broker's peak as the kernel records it, so that it misses none, and the
// anonymous memory of the plugins, which share the broker's program file.
func watch(broker *proc.Process, capMiB int64) *watchdog {
	ctx, end := context.WithCancel(context.Background())
	w := &watchdog{end: end}
	plugins := broker.Descendants()
	w.running.Go(func() {
		for more := true; more && w.overCap == nil; {
			more = proc.Sleep(ctx, watchEvery) == nil
			own, _ := proc.MemoryOf(broker.PID()) // an exit fails the trial anyway
			total := own.Peak
			for _, pid := range plugins {
				resident, _ := proc.MemoryOf(pid) // likewise
				total += resident.Anonymous
			}
			w.peak.Store(max(w.peak.Load(), int64(total)))
			if int64(total) > capMiB*kib {
				killed := fmt.Errorf("killed at %.0f MiB, %.0f of them the broker's own", total/kib, own.Peak/kib)
				w.overCap = errors.Join(killed, syscall.Kill(broker.PID(), syscall.SIGKILL))
			}
		}
	})
	return w
}

func (w *watchdog) stop() (overCap error) {
	w.end()
	w.running.Wait()
	return w.overCap
}
