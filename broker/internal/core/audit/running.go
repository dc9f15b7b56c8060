package audit

import (
	"sync"
	"time"
)

// runningAfter spares quick calls a second record.
const runningAfter = time.Second

// running is the work that has begun and has no record yet. It has one timer, since one for each call shows in the call
// rate.
type running struct {
	mu    sync.Mutex
	work  []*Work
	swept bool // a sweep is due
}

// Work is something that has begun.
type Work struct {
	among  *running
	record Record
	place  int // in among.work, or -1
}

// Begin records work that is still running a second after record.Time, so that a crash cannot hide it.
func (l *Log) Begin(record *Record) *Work {
	r := &l.running
	w := &Work{among: r, record: *record}
	w.record.Outcome = Running
	r.mu.Lock()
	defer r.mu.Unlock()
	w.place, r.work = len(r.work), append(r.work, w)
	if !r.swept {
		r.swept = true
		time.AfterFunc(runningAfter, l.sweep)
	}
	return w
}

// End must follow Begin.
func (w *Work) End() {
	w.among.mu.Lock()
	defer w.among.mu.Unlock()
	w.leave()
}

func (w *Work) leave() {
	if r := w.among; w.place >= 0 {
		last := len(r.work) - 1
		r.work[w.place], r.work[last].place = r.work[last], w.place
		r.work[last], r.work, w.place = nil, r.work[:last], -1
	}
}

func (l *Log) sweep() {
	r, next := &l.running, runningAfter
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
		w.leave()
	}
	r.swept = len(r.work) > 0
	if r.swept {
		time.AfterFunc(max(next, flushAfter/5), l.sweep)
	}
	r.mu.Unlock()
	for _, w := range overdue {
		l.Add(w.record)
	}
}
