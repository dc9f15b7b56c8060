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

// spareWork saves each call a copy of its record on the heap.
var spareWork = sync.Pool{New: func() any { return new(Work) }}

// Begin records work that is still running a second after record.Time, so that a crash cannot hide it.
func (l *Log) Begin(record *Record) *Work {
	r := &l.running
	w := spareWork.Get().(*Work)
	w.list, w.record = r, *record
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

// End must follow Begin, once.
func (w *Work) End() {
	w.list.mu.Lock()
	delete(w.list.work, w)
	w.list.mu.Unlock()
	*w = Work{}
	spareWork.Put(w)
}

func (l *Log) sweep() {
	r := &l.running
	next := runningAfter
	var overdue []Record
	r.mu.Lock()
	for w := range r.work {
		if left := runningAfter - time.Since(w.record.Time); left > 0 {
			next = min(next, left)
		} else {
			overdue = append(overdue, w.record)
			delete(r.work, w)
		}
	}
	r.sweepDue = len(r.work) > 0
	if r.sweepDue {
		time.AfterFunc(max(next, flushDelay/5), l.sweep)
	}
	r.mu.Unlock()
	slices.SortFunc(overdue, func(a, b Record) int { return a.Time.Compare(b.Time) })
	for _, record := range overdue {
		l.Add(record)
	}
}
