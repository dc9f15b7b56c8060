package trend

import (
	"iter"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	hours = 24
	// Past maxKeys, an hourly forgets the key that was counted longest ago.
	maxKeys = 20_000
)

func hourOf(at time.Time) uint32 { return uint32(at.Unix() / 3600) }

// hourRing has one key's calls by the hour.
type hourRing [hours]struct{ hour, calls uint32 }

// hourly counts the last day's calls by a key.
type hourly[K comparable] struct{ rings *simplelru.LRU[K, *hourRing] }

func newHourly[K comparable]() hourly[K] {
	rings, _ := simplelru.NewLRU[K, *hourRing](maxKeys, nil) // fails only for a size below 1
	return hourly[K]{rings}
}

func (h hourly[K]) add(key K, hour, calls uint32) {
	ring, ok := h.rings.Get(key)
	if !ok {
		ring = new(hourRing)
		h.rings.Add(key, ring)
	}
	counted := &ring[hour%hours]
	if counted.hour != hour {
		counted.hour, counted.calls = hour, 0
	}
	counted.calls += calls
}

// day sums a key's calls in this hour and the 23 before it.
func (h hourly[K]) day(now time.Time, key K) (calls int) {
	if ring, ok := h.rings.Peek(key); ok {
		for _, counted := range ring {
			if counted.hour+hours > hourOf(now) {
				calls += int(counted.calls)
			}
		}
	}
	return calls
}

// in yields the keys that had calls in an hour, with their counts.
func (h hourly[K]) in(hour uint32) iter.Seq2[K, uint32] {
	return func(yield func(K, uint32) bool) {
		for _, key := range h.rings.Keys() {
			if ring, _ := h.rings.Peek(key); ring[hour%hours].hour == hour && !yield(key, ring[hour%hours].calls) {
				return
			}
		}
	}
}

// callerKey is a credential's failed calls, or its others.
type callerKey struct {
	ID     string `json:"id"`
	Failed bool   `json:"failed,omitzero"`
}

// isUse leaves out lists and completions, which a client sends by itself.
func isUse(action string) bool {
	return action == toolCall || action == mcp.GetPrompt || action == mcp.ReadResource
}

// countHourly counts a call that asked questions only in its last round.
func (t *Trend) countHourly(record *audit.Record, hour uint32) {
	if record.Outcome == audit.InputRequired {
		return
	}
	t.callers.add(callerKey{record.WhoID, record.Failed()}, hour, 1)
	if record.Action == toolCall && record.Listed != (audit.ToolKey{}) {
		t.tools.add(record.Listed, hour, 1)
	}
}

// ToolCalls counts a tool's calls in this hour and the 23 before it.
func (t *Trend) ToolCalls(now time.Time, tool audit.ToolKey) int {
	t = t.whole()
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.tools.day(now, tool)
}

// Use is a credential's calls of tools, prompts and resources, and how many of those failed.
type Use struct{ Calls, Failed int }

// UseBy returns a credential's use in this hour and the 23 before it.
func (t *Trend) UseBy(now time.Time, credential string) Use {
	t = t.whole()
	t.mu.Lock()
	defer t.mu.Unlock()
	failed := t.callers.day(now, callerKey{credential, true})
	return Use{failed + t.callers.day(now, callerKey{credential, false}), failed}
}
