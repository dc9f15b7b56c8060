package gctune

import (
	"runtime"
	"runtime/debug"
	"testing"
	"time"
)

func TestTheHeadroomForGarbageFollowsTheLoad(t *testing.T) {
	const mib = 1 << 20
	for name, c := range map[string]struct {
		live, wanted uint64
		percent      int
	}{
		"small and idle": {1 * mib, 0, 100},
		"small and busy": {8 * mib, 500 * mib, 200},
		"large and idle": {200 * mib, 1 * mib, 5},
		"large and busy": {200 * mib, 500 * mib, 100},
	} {
		if got := gcPercent(c.live, c.wanted, 16*mib); got != c.percent {
			t.Errorf("%s: %d%%, want %d%%", name, got, c.percent)
		}
	}
}

func TestTheHeapIsLimitedUnlessTheUserHasChosen(t *testing.T) {
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(-1))
	t.Setenv("GOMEMLIMIT", "")
	LimitHeap(1 << 40)
	t.Setenv("GOMEMLIMIT", "off")
	LimitHeap(1 << 41)
	if limit := debug.SetMemoryLimit(-1); limit != 1<<40 {
		t.Errorf("the limit is %d", limit)
	}
}

const forcedCollections = "/gc/cycles/forced:gc-cycles"

func TestOnlyALargeMessageIsCollectedAtOnce(t *testing.T) {
	t.Setenv("GOGC", "")
	defer debug.SetGCPercent(100)
	if Discarded(largeGarbage - 1); len(discarded) > 0 {
		t.Error("a smaller one asked for a collection")
	}
	defer Start(0)()
	before := read(forcedCollections)
	Discarded(largeGarbage)
	for read(forcedCollections) == before { // the test's timeout is the failure
		time.Sleep(time.Millisecond)
	}
}

func TestWhatABurstLeavesGoesBackToTheSystem(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // which also stops the runtime from giving it back
	runtime.KeepAlive(make([]byte, 64<<20))
	runtime.GC()
	idle := tuner{percent: gcPercent(0, 0, 0), allocated: read("/gc/heap/allocs:bytes")}
	for range releaseAfter {
		if free := read("/memory/classes/heap/free:bytes"); free < 32<<20 {
			t.Fatalf("only %d bytes were kept for the next burst", free)
		}
		idle.adjust()
	}
	if free := read("/memory/classes/heap/free:bytes"); free > smallHeap {
		t.Errorf("%d bytes are still kept", free)
	}
}
