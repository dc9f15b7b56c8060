// Package gctune fits the garbage collector to a process that is sometimes busy and often idle.
package gctune

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
)

const (
	// A busy program collects about once in tuneEvery, if its heap may grow that far. More headroom would leave what
	// lives on spread thinly over its pages.
	tuneEvery = time.Second
	// smallHeap is what the runtime takes a smaller heap for.
	smallHeap = 4 << 20
	// releaseAfter is for how many adjustments in a row memory must be spare before it goes back to the system.
	releaseAfter = 5
	largeGarbage = 8 << 20
)

// Discarded says that a message of size bytes has become garbage. After Start, a very large one is collected at once
// if the rest of the heap is small, so that the next takes its place.
func Discarded(size int64) {
	if size >= largeGarbage {
		clock.Wake(discarded)
	}
}

// discarded is the process's, as the collector is.
var discarded = make(chan struct{}, 1)

// Start sizes the headroom for garbage by how fast it is made, until stop is called. Go's fixed rule, as much again as
// is live, has a busy program with a small heap collect dozens of times a second, and doubles the memory of a large
// idle fleet. Up to busyHeadroom bytes are allowed however little is live. A GOGC variable wins.
func Start(busyHeadroom uint64) (stop func()) {
	if os.Getenv("GOGC") != "" {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		tune(ctx, busyHeadroom)
	}()
	return func() {
		cancel()
		<-done
	}
}

// LimitHeap has the collector work harder in place of growing past size. A GOMEMLIMIT variable wins.
func LimitHeap(size int64) {
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(size)
	}
}

func read(metric string) uint64 {
	sample := []metrics.Sample{{Name: metric}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

func tune(ctx context.Context, busyHeadroom uint64) {
	ticker := time.NewTicker(tuneEvery)
	defer ticker.Stop()
	t := tuner{busyHeadroom: busyHeadroom, percent: 100}
	for {
		select {
		case <-ticker.C:
			t.adjust()
		case <-discarded:
			if read("/gc/scan/total:bytes") < 4*largeGarbage {
				runtime.GC()
			}
		case <-ctx.Done():
			return
		}
	}
}

type tuner struct {
	busyHeadroom, allocated uint64
	// wanted is the garbage of one period. It falls slowly, since load comes in bursts.
	wanted  uint64
	percent int
	// spareFor counts the adjustments in a row that found more memory free than the load needs.
	spareFor int
}

func (t *tuner) adjust() {
	live, allocated := read("/gc/heap/live:bytes")+read("/gc/scan/stack:bytes"), read("/gc/heap/allocs:bytes")
	t.wanted, t.allocated = max(allocated-t.allocated, t.wanted*3/4), allocated
	// Setting it stops the world, so small changes are not worth it.
	if percent := gcPercent(live, t.wanted, t.busyHeadroom); 4*percent < 3*t.percent || 3*percent > 4*t.percent {
		t.percent = percent
		debug.SetGCPercent(percent)
	}
	// The runtime would take minutes to give back what a burst has left.
	if t.spareFor++; read("/memory/classes/heap/free:bytes") <= t.wanted+smallHeap {
		t.spareFor = 0
	} else if t.spareFor == releaseAfter {
		t.spareFor = 0
		debug.FreeOSMemory()
	}
}

func gcPercent(live, wanted, busyHeadroom uint64) int {
	live = max(live, smallHeap)
	headroom := min(max(wanted, live/20, smallHeap), max(live, busyHeadroom))
	return int(100 * headroom / live)
}
