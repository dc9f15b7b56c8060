package job

import (
	"cmp"

	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
)

// checkResult says why a job cannot keep a further result. It needs t.mu.
func (t *Table) checkResult(j *Job, size int64) *fault.Error {
	// A fleet call's report holds each row twice, once as escaped text.
	if limit := t.opts.MaxResult / 4; j.isFleet() && j.resultSize+size > limit {
		return fault.New(fault.ResultTooLarge, "The call ran, but its result does not fit: "+
			"those of one fleet call may have %d bytes together. Call the tool by itself.", limit)
	}
	if size > 0 && !t.evictFor(cmp.Or(j.share, j.caller.Share()), 0, size) {
		return fault.New(fault.ResultTooLarge,
			"The call ran, but its result does not fit beside those of this credential's other running calls.")
	}
	return nil
}

// evictFor forgets ended jobs until a share has room for this much more: others' only above their part, and its own
// only if that will do. It needs t.mu.
func (t *Table) evictFor(share string, count, size int64) bool {
	fitsWithout := func(freedCount, freedSize int64) bool {
		return (count == 0 || t.counts.AllowsAfter(maxJobs, share, freedCount, count)) &&
			t.sizes.AllowsAfter(t.opts.MaxSize, share, freedSize, size)
	}
	if fitsWithout(0, 0) {
		return true
	}
	t.evictExcess(&t.counts, maxJobs, share, count, func(*Job) int64 { return 1 })
	t.evictExcess(&t.sizes, t.opts.MaxSize, share, size, func(j *Job) int64 { return j.size })
	own := t.evictable(share)
	var victims, freed int64
	for ; !fitsWithout(victims, freed); victims++ {
		if victims == int64(len(own)) {
			return false
		}
		freed += own[victims].size
	}
	for _, j := range own[:victims] {
		t.forget(j)
	}
	return true
}

// evictExcess forgets ended jobs of the other shares that would hold more than an equal part once this one has more.
// Results stay for a day, so those who came first would otherwise leave ever less for each who comes later.
func (t *Table) evictExcess(usage *fair.Usage, limit int64, share string, more int64, weight func(*Job) int64) {
	usage.Add(share, more)
	excess := usage.Excess(limit)
	usage.Release(share, more)
	delete(excess, share)
	for other, over := range excess {
		for _, j := range t.evictable(other) {
			if over > 0 {
				over -= weight(j)
				t.forget(j)
			}
		}
	}
}

// evictable returns a share's ended jobs: first those that were delivered, and then the oldest.
func (t *Table) evictable(share string) (jobs []*Job) {
	for _, listed := range []bool{false, true} {
		for _, j := range t.byShare[share] {
			if j.running == 0 && j.listed() == listed {
				jobs = append(jobs, j)
			}
		}
	}
	return jobs
}
