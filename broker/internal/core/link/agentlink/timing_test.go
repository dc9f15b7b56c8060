package agentlink

import (
	"math"
	"testing"
	"time"
)

func TestANodesTimingStaysWithinTheBrokersOwn(t *testing.T) {
	sent := time.Now()
	for claimed, want := range map[time.Duration][2]time.Duration{
		60: {20, 80}, 100: {0, 100}, time.Hour: {0, 100}, math.MaxInt64: {0, 100}, 0: {50, 50}, math.MinInt64: {50, 50},
	} {
		ran := centered(claimed, sent, sent.Add(100))
		if got := [2]time.Duration{ran.Start.Sub(sent), ran.End.Sub(sent)}; got != want {
			t.Errorf("%v: got %v, want %v", claimed, got, want)
		}
	}
}
