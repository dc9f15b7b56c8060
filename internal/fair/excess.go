package fair

import (
	"maps"
	"slices"
)

// Excess is for a limit that makes room by dropping old things instead of refusing new ones. It returns what each
// holder must drop for the rule to hold again, taking only from those that have the most.
func (u *Usage) Excess(limit int64) map[string]int64 {
	excess := map[string]int64{}
	if u.total <= limit {
		return excess
	}
	room, shares := 2*limit, int64(len(u.held))+1 // one share stays free
	for _, held := range slices.Sorted(maps.Values(u.held)) {
		if held > room/shares {
			break
		}
		room, shares = room-held, shares-1
	}
	for holder, held := range u.held {
		if held > room/shares {
			excess[holder] = held - room/shares
		}
	}
	return excess
}
