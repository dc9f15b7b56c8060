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
	work     []*Work
	sweepDue bool
}

// Work is something that has begun.
type Work struct {
	list   *running
	record Record
	index  int // in list.work, or -1
}

// Begin records work that is still running a second after record.Time, so that a crash cannot hide it.
func (l *Log) Begin(record *Record) *Work {
	r := &l.running
	w := &Work{list: r, record: *record}
	w.record.Outcome = Running
	r.mu.Lock()
	defer r.mu.Unlock()
	w.index = len(r.work)
	r.work = append(r.work, w)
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
	w.unlist()
}

func (w *Work) unlist() {
	if w.index < 0 {
		return
	}
	work, last := w.list.work, len(w.list.work)-1
	work[last].index = w.index
	work[w.index] = work[last]
	w.list.work = slices.Delete(work, last, last+1)
	w.index = -1
}

func (l *Log) sweep() {
	r := &l.running
	next := runningAfter
	var overdue []*Work
	r.mu.Lock()
	for _, w := range r.work {
		if left := runningAfter - time.Since(w.record.Time); left > 0 {
			next = min(next, left)
		} else {
			overdue = append(overdue, w)
		}
	}
	for _, w := range overdue {
		w.unlist()
	}
	r.sweepDue = len(r.work) > 0
	if r.sweepDue {
		time.AfterFunc(max(next, flushDelay/5), l.sweep)
	}
	r.mu.Unlock()
	for _, w := range overdue {
		l.Add(w.record)
	}
}
