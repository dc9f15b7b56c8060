package cliutil

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

const (
	tuneEvery = time.Second
	// A busy program collects about once in garbageTime, if its heap may grow that far.
	garbageTime = 4 * time.Second
	// smallHeap is what the runtime takes a smaller heap for.
	smallHeap = 4 << 20
	// releaseAfter is for how many tunings in a row memory must be spare before it goes back to the system.
	releaseAfter = 5
)

// TuneGC sizes the headroom for garbage by how fast it is made, until stop is called. Go's fixed rule, as much again as
// is live, has a busy program with a small heap collect dozens of times a second, and doubles the memory of a large
// idle fleet. Up to busyHeadroom bytes are allowed however little is live. A GOGC variable wins.
func TuneGC(busyHeadroom uint64) (stop func()) {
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

func tune(ctx context.Context, busyHeadroom uint64) {
	samples := []metrics.Sample{
		{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/heap/allocs:bytes"},
		{Name: "/memory/classes/heap/free:bytes"},
	}
	ticker := time.NewTicker(tuneEvery)
	defer ticker.Stop()
	for current, allocated, spareFor := 100, uint64(0), 0; ; {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
		metrics.Read(samples)
		live, total := samples[0].Value.Uint64()+samples[1].Value.Uint64(), samples[2].Value.Uint64()
		wanted := (total - allocated) * uint64(garbageTime/tuneEvery)
		allocated = total
		percent := gcPercent(live, wanted, busyHeadroom)
		// Setting it stops the world, so small changes are not worth it.
		if 4*percent < 3*current || 3*percent > 4*current {
			current = percent
			debug.SetGCPercent(percent)
		}
		// The runtime would take minutes to give back what a burst has left.
		if spareFor++; samples[3].Value.Uint64() <= wanted+smallHeap {
			spareFor = 0
		} else if spareFor == releaseAfter {
			spareFor = 0
			debug.FreeOSMemory()
		}
	}
}

func gcPercent(live, wanted, busyHeadroom uint64) int {
	live = max(live, smallHeap)
	headroom := min(max(wanted, live/20, smallHeap), max(live, busyHeadroom))
	return int(100 * headroom / live)
}
