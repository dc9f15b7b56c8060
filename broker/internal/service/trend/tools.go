package trend

import (
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
)

const (
	hours = 24
	// Past maxTools, the tool that was called longest ago is forgotten.
	maxTools = 20_000
)

// toolCalls is a ring of one tool's calls by the hour.
type toolCalls [hours]struct{ hour, calls uint32 }

func hourOf(at time.Time) uint32 { return uint32(at.Unix() / 3600) }

// countTool counts a call that asked questions only in its last round.
func (t *Trend) countTool(record *audit.Record, ended time.Time) {
	if record.Listed == (audit.ToolKey{}) || record.Outcome == audit.InputRequired {
		return
	}
	t.addCalls(record.Listed, hourOf(ended), 1)
}

func (t *Trend) addCalls(tool audit.ToolKey, hour, calls uint32) {
	ring, ok := t.tools.Get(tool)
	if !ok {
		ring = new(toolCalls)
		t.tools.Add(tool, ring)
	}
	counted := &ring[hour%hours]
	if counted.hour != hour {
		counted.hour, counted.calls = hour, 0
	}
	counted.calls += calls
}

// ToolCalls counts a tool's calls in this hour and the 23 before it.
func (t *Trend) ToolCalls(now time.Time, tool audit.ToolKey) (calls int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if ring, ok := t.tools.Peek(tool); ok {
		for _, counted := range ring {
			if counted.hour+hours > hourOf(now) {
				calls += int(counted.calls)
			}
		}
	}
	return calls
}
