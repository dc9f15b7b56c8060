package bounds

import (
	"strings"
	"testing"
)

func TestDeeperThanCountsOnlyNesting(t *testing.T) {
	for text, want := range map[string]bool{
		`[[1]]`: false, `[[[1]]]`: true, `[[],[],{}]`: false, `["[[["]`: false, `{"a":1,"a":[{}]}`: true, `][[[`: false,
	} {
		if got := DeeperThan([]byte(text), 2); got != want {
			t.Errorf("%s: got %t", text, got)
		}
	}
}

// Each request and each result is checked.
func TestDeeperThanReusesItsDecoder(t *testing.T) {
	wide := []byte("[" + strings.Repeat(`{"a":[1]},`, 100) + "0]")
	// The race detector makes a pool drop a quarter of what it is given.
	if allocations := testing.AllocsPerRun(1000, func() { DeeperThan(wide, 8) }); allocations > 3 {
		t.Errorf("got %v allocations", allocations)
	}
}
