// Package trend counts the last day's calls: by the minute for the console's charts, by tool and by credential. It
// counts in memory, and saves at intervals.
package trend

import (
	"math"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	// toolCall is the action of a tool's call in the audit log.
	toolCall = "call"
	minutes  = 24 * 60
	// Durations are counted in buckets, each √2 times as long as the one before, up to a few minutes.
	buckets = 44
	minMS   = 0.05
)

// Period is what happened in a stretch of time.
type Period struct {
	Start         time.Time
	Calls, Errors int

	durations [buckets]uint32
}

func (p *Period) add(other *Period) {
	p.Calls += other.Calls
	p.Errors += other.Errors
	for bucket, count := range other.durations {
		p.durations[bucket] += count
	}
}

// Quantile returns, within a fifth, the milliseconds in which that share of the calls ended.
func (p *Period) Quantile(share float64) float64 {
	left := math.Ceil(share * float64(p.Calls))
	for bucket, count := range p.durations {
		left -= float64(count)
		if left <= 0 && count > 0 {
			return minMS * math.Exp2((float64(bucket)+0.5)/2)
		}
	}
	return 0
}

// Trend is the last day.
type Trend struct {
	// Began is when this process started to count.
	Began time.Time

	store   store.Store
	cluster *cluster.Cluster
	log     zerolog.Logger

	saving sync.Mutex

	// summing guards sum, which a cluster had in its store at the time summed.
	summing sync.Mutex
	sum     *Trend
	summed  time.Time

	mu sync.Mutex
	counts
}

type counts struct {
	ring    [minutes]*Period
	tools   hourly[audit.ToolKey]
	callers hourly[callerKey]
	// unsaved has the hours whose counts have changed.
	unsaved map[uint32]bool
}

// New begins to count, with no store to save to.
func New() *Trend {
	return &Trend{Began: time.Now(), counts: counts{
		tools: newHourly[audit.ToolKey](), callers: newHourly[callerKey](), unsaved: map[uint32]bool{},
	}}
}

// periodOf needs t.mu.
func (t *Trend) periodOf(minute time.Time) *Period {
	p := t.ring[slot(minute)]
	if p == nil || !p.Start.Equal(minute) {
		p = &Period{Start: minute}
		t.ring[slot(minute)] = p
	}
	return p
}

func slot(minute time.Time) int { return int(uint64(minute.Unix()/60) % minutes) }

// Count takes a call that has ended, in the minute of its end, and ignores any other record.
func (t *Trend) Count(record *audit.Record) {
	if !isUse(record.Action) || record.Outcome == audit.Running {
		return
	}
	minute := record.Ended().Truncate(time.Minute)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.markUnsaved(hourOf(minute))
	t.countHourly(record, hourOf(minute))
	if record.Action != toolCall {
		return
	}
	p := t.periodOf(minute)
	p.Calls++
	if record.Failed() {
		p.Errors++
	}
	p.durations[min(int(2*math.Log2(max(record.DurationMS/minMS, 1))), buckets-1)]++
}

// Last returns count periods of whole minutes, the last of which holds now, and their sum.
func (t *Trend) Last(now time.Time, count int, each time.Duration) (periods []Period, sum Period) {
	t = t.whole()
	t.mu.Lock()
	defer t.mu.Unlock()
	periods = make([]Period, count)
	for i := range periods {
		p := &periods[i]
		p.Start = now.Truncate(each).Add(time.Duration(i+1-count) * each)
		for minute := p.Start; minute.Sub(p.Start) < each; minute = minute.Add(time.Minute) {
			if counted := t.ring[slot(minute)]; counted != nil && counted.Start.Equal(minute) {
				p.add(counted)
			}
		}
		sum.add(p)
	}
	return periods, sum
}
