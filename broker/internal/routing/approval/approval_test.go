package approval

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

func TestWaitingCallsAreSharedFairlyAndExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := &Queue{Timeout: time.Minute}
		outcomes := make(chan error, 2*maxCalls+1)
		hold := func(who string) {
			go func() { outcomes <- q.Hold(t.Context(), Call{WhoID: who, Arguments: mcp.Raw("{}")}, Waiter{}) }()
			synctest.Wait()
		}
		for range 2 * maxCalls {
			hold("greedy")
		}
		hold("other")
		waiting := q.List()
		if len(waiting) != maxCalls+1 || waiting[maxCalls].WhoID != "other" {
			t.Fatalf("%d calls wait", len(waiting))
		}
		counts := map[fault.Code]int{}
		for range cap(outcomes) {
			counts[fault.CodeOf(<-outcomes)]++
		}
		if counts[fault.RateLimited] != maxCalls || counts[fault.NotApproved] != maxCalls+1 || q.count.Total() != 0 {
			t.Errorf("got %v, and %d are still counted", counts, q.count.Total())
		}
	})
}

func TestLegibleEscapesWhatCouldHideText(t *testing.T) {
	got := Legible(mcp.Raw("{\n\"path\": \"é\u202e\u200b\"}"))
	if want := `{"path":"é\u202e\u200b"}`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
