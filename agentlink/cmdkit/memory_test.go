package cmdkit

import "testing"

func TestTheRoomForGarbageFollowsTheLoad(t *testing.T) {
	const mib = 1 << 20
	for name, c := range map[string]struct {
		live, wanted uint64
		percent      int
	}{
		"small and idle": {1 * mib, 0, 100},
		"small and busy": {8 * mib, 500 * mib, 200},
		"large and idle": {200 * mib, 1 * mib, 10},
		"large and busy": {200 * mib, 500 * mib, 100},
	} {
		if got := gcPercent(c.live, c.wanted, 16*mib); got != c.percent {
			t.Errorf("%s: %d%%, want %d%%", name, got, c.percent)
		}
	}
}
