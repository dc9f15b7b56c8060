package authn

import (
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
)

// slotsPerPeriod bounds a window's memory. In return, a call may count for that part of a period too long.
const slotsPerPeriod = 60

// slot is the calls of one part of a period. They all count until a period after the last of them.
type slot struct {
	Last  int64 `json:"last"` // in Unix milliseconds
	Calls int   `json:"calls"`
}

// window is the calls of the last period, oldest first.
type window []slot

// at drops the slots that no longer count.
func (w window) at(now, period int64) window {
	for i := len(w) - 1; i >= 0 && w[i].Last > now; i-- { // the clock was set back
		w[i].Last = now
	}
	return slices.DeleteFunc(w, func(s slot) bool { return now-s.Last >= period })
}

func (w window) calls() (sum int) {
	for _, s := range w {
		sum += s.Calls
	}
	return sum
}

func (w window) add(now, period int64, calls int) window {
	if last := len(w) - 1; last >= 0 && w[last].Last*slotsPerPeriod/period == now*slotsPerPeriod/period {
		w[last] = slot{now, w[last].Calls + calls}
		return w
	}
	return append(w, slot{now, calls})
}

// wait returns how long it takes until at most room calls count.
func (w window) wait(now, period int64, room int) (wait time.Duration) {
	for i, calls := 0, w.calls(); calls > room; i++ {
		calls -= w[i].Calls
		wait = time.Duration(w[i].Last+period-now) * time.Millisecond
	}
	return wait
}

// usage has a window for each unit of a rate, whichever of them are limited, so that an edit resets nothing.
type usage map[string]window

func (u usage) expire(now int64) {
	for unit, w := range u {
		u[unit] = w.at(now, authz.Periods[unit].Milliseconds())
	}
}

// meter counts the calls of a credential, or a user, that has rate limits. It needs the counter's mu.
type meter struct {
	usage usage
	// unsaved is how many of the calls the store lacks.
	unsaved int
	savedAt time.Time
	// shown is what the broker that counts has last said. It is for lists, and decides nothing.
	shown usage
}

func (m *meter) expire(now int64) {
	m.usage.expire(now)
	m.shown.expire(now)
}

func (m *meter) add(now int64, calls int) {
	if m.usage == nil {
		m.usage = usage{}
	}
	for unit, period := range authz.Periods {
		m.usage[unit] = m.usage[unit].add(now, period.Milliseconds(), calls)
	}
	m.unsaved += calls
}

// refusal returns nil if the calls fit.
func (m *meter) refusal(now int64, l limit, calls int) *fault.Error {
	m.expire(now)
	whose, rates := l.Whose, l.Rates
	var longest time.Duration
	var reached authz.Rate
	for _, rate := range rates {
		if calls > rate.Calls {
			return fault.New(fault.RateLimited, "This would make %d calls at once, and the %s's rate limit "+
				"is %s. Nothing was run. Select at most %d nodes.", calls, whose, rate, lowest(rates))
		}
		period := authz.Periods[rate.Unit].Milliseconds()
		if wait := m.usage[rate.Unit].wait(now, period, rate.Calls-calls); wait > longest {
			longest, reached = wait, rate
		}
	}
	if longest > 0 {
		return errRateReached(whose, reached, calls, longest)
	}
	return nil
}

func lowest(rates []authz.Rate) int {
	return slices.MinFunc(rates, func(a, b authz.Rate) int { return a.Calls - b.Calls }).Calls
}

func errRateReached(whose string, rate authz.Rate, calls int, wait time.Duration) *fault.Error {
	wait = (wait + time.Second - 1).Truncate(time.Second)
	err := fault.New(fault.RateLimited,
		"This %s has reached its rate limit of %s. The call did not run. Try again in %v.", whose, rate, wait)
	if calls > 1 {
		err = fault.New(fault.RateLimited, "This %s's rate limit of %s has no room for %d more calls. "+
			"Nothing was run. Try again in %v, or select fewer nodes.", whose, rate, calls, wait)
	}
	err.RetryAfter = int(wait.Seconds())
	return err
}

// snapshot returns a copy of the calls that still count.
func (m *meter) snapshot(now time.Time) usage {
	m.expire(now.UnixMilli())
	copied := usage{}
	for unit, w := range m.usage {
		if len(w) > 0 {
			copied[unit] = slices.Clone(w)
		}
	}
	return copied
}
