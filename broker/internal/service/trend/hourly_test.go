package trend

import (
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
)

func TestAToolsCallsAreCountedForADay(t *testing.T) {
	trend, now := New(), time.Date(2030, 1, 2, 12, 30, 0, 0, time.UTC)
	tool := audit.ToolKey{Central: "search"}
	count := func(listed audit.ToolKey, outcome string, ago time.Duration) {
		trend.Count(&audit.Record{
			Time: now.Add(-ago), Action: "call", Tool: "search", Listed: listed, Outcome: outcome,
		})
	}
	for ago := 71; ago >= 0; ago-- {
		count(tool, audit.OK, time.Duration(ago)*time.Hour)
	}
	count(tool, audit.Running, 0)
	count(tool, audit.InputRequired, 0)
	count(tool, audit.ToolError, 0)
	count(audit.ToolKey{}, "UNKNOWN_TOOL", 0)
	for later, want := range map[time.Duration]int{0: 25, 23 * time.Hour: 2, 24 * time.Hour: 0} {
		if got := trend.ToolCalls(now.Add(later), tool); got != want {
			t.Errorf("%v later: %d calls, want %d", later, got, want)
		}
	}

	for i := range uint64(maxKeys) {
		count(audit.ToolKey{Listing: i + 1}, audit.OK, 0)
	}
	if got := trend.ToolCalls(now, tool); got != 0 || trend.tools.rings.Len() != maxKeys {
		t.Errorf("past the bound: %d calls, and %d tools", got, trend.tools.rings.Len())
	}
}
