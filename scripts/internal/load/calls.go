package load

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync"
	"time"
)

// Timings are the durations of calls.
type Timings []time.Duration

// Percentile returns the duration that p percent of the calls kept to.
func (t Timings) Percentile(p float64) time.Duration {
	slices.Sort(t)
	return t[max(int(math.Ceil(p/100*float64(len(t))))-1, 0)]
}

// each runs work for all callers at once, and gathers their timings.
func (callers Callers) each(work func(index int, c *Caller) (Timings, error)) (Timings, error) {
	timings, failures := make([]Timings, len(callers)), make([]error, len(callers))
	var running sync.WaitGroup
	for i, c := range callers {
		running.Go(func() { timings[i], failures[i] = work(i, c) })
	}
	running.Wait()
	return slices.Concat(timings...), cmp.Or(failures...)
}

// Saturate has every caller repeat call without a pause for the given time, and at least once.
func (callers Callers) Saturate(window time.Duration, call func(*Caller) error) (Timings, error) {
	end := time.Now().Add(window)
	return callers.each(func(_ int, c *Caller) (timings Timings, err error) {
		for start := time.Now(); err == nil && (start.Before(end) || timings == nil); {
			err = call(c)
			now := time.Now()
			timings, start = append(timings, now.Sub(start)), now
		}
		return timings, err
	})
}

// Pace starts an echo call at every interval, however slow the earlier ones
// are. A caller that waited for each reply would sample a stall only once.
func (callers Callers) Pace(ctx context.Context, window, interval time.Duration) (Timings, error) {
	start := time.Now()
	return callers.each(func(index int, c *Caller) (timings Timings, err error) {
		turn := time.Duration(len(callers)) * interval
		for offset := time.Duration(index) * interval; err == nil && offset < window; offset += turn {
			due := start.Add(offset)
			// Waiting behind an earlier call counts; the lateness of our own timer does not.
			if wait := time.Until(due); wait > 0 {
				select {
				case <-time.After(wait):
					due = time.Now()
				case <-ctx.Done():
					return nil, ctx.Err()
				}
			}
			err = c.Echo()
			timings = append(timings, time.Since(due))
		}
		return timings, err
	})
}
