package job

import (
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
	if size > 0 && !t.evictFor(j.Owner, 0, size) {
		return fault.New(fault.ResultTooLarge,
			"The call ran, but its result does not fit beside those of this credential's other running calls.")
	}
	return nil
}

// evictFor forgets ended jobs until a credential may have this much more: others' only above their share, and its own
// only if that will do. It needs t.mu.
func (t *Table) evictFor(owner string, count, size int64) bool {
	fitsWithout := func(freedCount, freedSize int64) bool {
		return (count == 0 || t.counts.AllowsAfter(maxJobs, owner, freedCount, count)) &&
			t.sizes.AllowsAfter(t.opts.MaxSize, owner, freedSize, size)
	}
	if fitsWithout(0, 0) {
		return true
	}
	t.evictExcess(&t.counts, maxJobs, owner, count, func(*Job) int64 { return 1 })
	t.evictExcess(&t.sizes, t.opts.MaxSize, owner, size, func(j *Job) int64 { return j.size })
	own := t.evictable(owner)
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

// evictExcess forgets ended jobs of the other credentials that would hold more than an equal share once owner has more.
// Results stay for a day, so those who came first would otherwise leave ever less for each who comes later.
func (t *Table) evictExcess(usage *fair.Usage, limit int64, owner string, more int64, weight func(*Job) int64) {
	usage.Add(owner, more)
	excess := usage.Excess(limit)
	usage.Release(owner, more)
	delete(excess, owner)
	for other, over := range excess {
		for _, j := range t.evictable(other) {
			if over > 0 {
				over -= weight(j)
				t.forget(j)
			}
		}
	}
}

// evictable returns a credential's ended jobs: first those that were delivered, and then the oldest.
func (t *Table) evictable(owner string) (jobs []*Job) {
	for _, listed := range []bool{false, true} {
		for _, j := range t.byOwner[owner] {
			if j.running == 0 && j.listed() == listed {
				jobs = append(jobs, j)
			}
		}
	}
	return jobs
}
