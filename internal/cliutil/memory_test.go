package cliutil

import (
	"runtime/debug"
	"testing"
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
