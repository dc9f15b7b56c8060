package audit

import (
	"slices"
	"sync"
	"time"
)

// runningAfter spares quick calls a second record.
const runningAfter = time.Second

// running is the work that has begun and has no record yet. It has one timer, since a timer for each call would
// slow calls down.
type running struct {
	mu       sync.Mutex
	work     map[*Work]bool
	sweepDue bool
}

// Work is something that has begun.
type Work struct {
	list   *running
	record Record
}

// Begin records work that is still running a second after record.Time, so that a crash cannot hide it.
func (l *Log) Begin(record *Record) *Work {
	r := &l.running
	w := &Work{list: r, record: *record}
	w.record.Outcome = Running
	r.mu.Lock()
	defer r.mu.Unlock()
	r.work[w] = true
	if !r.sweepDue {
		r.sweepDue = true
		time.AfterFunc(runningAfter, l.sweep)
	}
	return w
}

// End must follow Begin.
func (w *Work) End() {
	w.list.mu.Lock()
	defer w.list.mu.Unlock()
	delete(w.list.work, w)
}

func (l *Log) sweep() {
	r := &l.running
	next := runningAfter
	var overdue []*Work
	r.mu.Lock()
	for w := range r.work {
		if left := runningAfter - time.Since(w.record.Time); left > 0 {
			next = min(next, left)
		} else {
			overdue = append(overdue, w)
			delete(r.work, w)
		}
	}
	r.sweepDue = len(r.work) > 0
	if r.sweepDue {
		time.AfterFunc(max(next, flushDelay/5), l.sweep)
	}
	r.mu.Unlock()
	slices.SortFunc(overdue, func(a, b *Work) int { return a.record.Time.Compare(b.record.Time) })
	for _, w := range overdue {
		l.Add(w.record)
	}
}
