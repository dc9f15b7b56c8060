// Package fair has the one rule by which credentials or nodes share a limit.
//
// A limit is what one holder may have when it is alone, and all together may have twice that.
// A holder gets more only if it then has no more than stays free. So whatever some holders do,
// something is left, and a holder that has nothing may take any of it.
package fair

import (
	"maps"
	"slices"
)

// Usage counts what each holder has of one limit. The zero Usage is empty. It is not safe for concurrent use.
type Usage struct {
	total int64
	held  map[string]int64
}

// Allows reports whether holder may take n more.
func (u *Usage) Allows(limit int64, holder string, n int64) bool {
	return u.AllowsAfter(limit, holder, 0, n)
}

// AllowsAfter reports whether holder could take n more if it gave back some first.
func (u *Usage) AllowsAfter(limit int64, holder string, released, n int64) bool {
	held := u.held[holder] - released
	free := 2*limit - (u.total - released) - n
	return held+n <= free || held == 0 && n <= limit && free >= 0
}

// Take gives holder n more, if the rule allows that.
func (u *Usage) Take(limit int64, holder string, n int64) bool {
	allowed := u.Allows(limit, holder, n)
	if allowed {
		u.Add(holder, n)
	}
	return allowed
}

// Add counts n for holder without asking the rule.
func (u *Usage) Add(holder string, n int64) {
	u.total += n
	held := u.held[holder] + n
	if held == 0 {
		delete(u.held, holder)
		return
	}
	if u.held == nil {
		u.held = map[string]int64{}
	}
	u.held[holder] = held
}

// Release gives back n of what holder has.
func (u *Usage) Release(holder string, n int64) { u.Add(holder, -n) }

// Held returns what holder has.
func (u *Usage) Held(holder string) int64 { return u.held[holder] }

// Holders counts those that have anything.
func (u *Usage) Holders() int { return len(u.held) }

// Total returns what all have together.
func (u *Usage) Total() int64 { return u.total }

// Excess is for a limit that evicts old things instead of refusing new ones. It returns what each holder must
// drop for the rule to hold again, taking only from those that have the most.
func (u *Usage) Excess(limit int64) map[string]int64 {
	excess := map[string]int64{}
	if u.total <= limit {
		return excess
	}
	remaining := 2 * limit
	shares := int64(len(u.held)) + 1 // one share stays free
	for _, held := range slices.Sorted(maps.Values(u.held)) {
		if held > remaining/shares {
			break
		}
		remaining -= held
		shares--
	}
	for holder, held := range u.held {
		if held > remaining/shares {
			excess[holder] = held - remaining/shares
		}
	}
	return excess
}
