package trend

import (
	"fmt"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
)

func TestAToolsCallsAreCountedForADayUnderAllItsNames(t *testing.T) {
	trend, now := New(), time.Date(2030, 1, 2, 12, 30, 0, 0, time.UTC)
	count := func(listed, outcome string, ago time.Duration) {
		trend.Count(&audit.Record{Time: now.Add(-ago), Action: "call", Tool: "new", Listed: listed, Outcome: outcome})
	}
	for ago := 71; ago >= 0; ago-- {
		count("old", audit.OK, time.Duration(ago)*time.Hour)
	}
	count("new", audit.Running, 0)
	count("new", audit.InputRequired, 0)
	count("new", audit.ToolError, 0)
	count("", "UNKNOWN_TOOL", 0)
	for later, want := range map[time.Duration]int{0: 25, 23 * time.Hour: 2, 24 * time.Hour: 0} {
		if got := trend.ToolCalls(now.Add(later), []string{"old", "new", "never"}); got != want {
			t.Errorf("%v later: %d calls, want %d", later, got, want)
		}
	}

	for i := range maxTools - 1 {
		count(fmt.Sprint(i), audit.OK, 0)
	}
	if got := trend.ToolCalls(now, []string{"old", "new"}); got != 1 || trend.tools.Len() != maxTools {
		t.Errorf("past the bound: %d calls, and %d tools", got, trend.tools.Len())
	}
}
