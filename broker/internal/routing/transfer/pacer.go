package transfer

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	firstWindow = 8 * wire.MinChunk
	minWindow   = 2 * wire.MinChunk
	maxWindow   = 16 << 20
	// Downloads make way until callQuiet after the node's last call.
	callQuiet = 2 * time.Second
	// The unloaded round trip is measured again after baseLife, as routes change.
	baseLife = 10 * time.Second
)

// pacer decides how many bytes the downloads from one node keep in flight. More
// than the path holds would only wait in a queue, with the node's calls behind
// it. So the window is the measured rate times the unloaded round trip, plus the
// delay that a call may suffer.
type pacer struct {
	downloads fair.Usage // guarded by Service.mu
	calls     *atomic.Uint64
	// queueShare is the part of a round trip by which a call may be delayed.
	queueShare float64

	mu        sync.Mutex
	window    int64
	inFlight  int64
	flows     fair.Usage // downloads with reads in flight
	seenCalls uint64
	lastCall  time.Time

	base       time.Duration // the shortest round trip
	baseAt     time.Time
	remeasures int // rounds left in which the window is small, to empty the queue

	roundStart time.Time
	bestRate   float64 // of this round, in bytes a second
	shortest   time.Duration
}

func newPacer(calls *atomic.Uint64) *pacer {
	return &pacer{calls: calls, queueShare: 0.1, seenCalls: calls.Load(), window: firstWindow, baseAt: time.Now()}
}

// sample is one read's measure of the path.
type sample struct {
	size  int
	ahead int64 // bytes in flight when it was asked for, its own included
	took  time.Duration
}

// observe adjusts the window once in each round trip, by that round's best
// sample: jitter and loss make single reads late, but only a queue delays them all.
func (p *pacer) observe(s sample, now time.Time) {
	if calls := p.calls.Load(); calls != p.seenCalls {
		p.seenCalls, p.lastCall = calls, now
	}
	s.took = max(s.took, time.Microsecond)
	if p.base == 0 || s.took < p.base {
		p.base = s.took
	}
	if p.shortest == 0 || s.took < p.shortest {
		p.shortest = s.took
	}
	p.bestRate = max(p.bestRate, float64(s.ahead)/s.took.Seconds())
	if now.Add(-s.took).Before(p.roundStart) {
		return
	}
	switch {
	case p.remeasures > 0:
		p.remeasures--
		if p.remeasures == 1 {
			p.base, p.baseAt = p.shortest, now
		}
	case now.Sub(p.baseAt) > baseLife:
		p.remeasures = 3
	default:
		p.window = p.nextWindow(now.Sub(p.lastCall) < callQuiet)
	}
	p.roundStart, p.bestRate, p.shortest = now, 0, 0
}

func (p *pacer) nextWindow(makeWay bool) int64 {
	queue := 2*p.base + 4*time.Millisecond
	if makeWay {
		queue = time.Duration(float64(p.base)*p.queueShare) + 2*time.Millisecond
	}
	window := p.bestRate * (p.base + queue).Seconds()
	if makeWay && p.shortest-p.base < queue/3 {
		window *= 1.25 // the path is not full yet
	}
	return min(max(int64(window), p.window/2, minWindow), 3*p.window, maxWindow)
}

func (p *pacer) currentWindow() int64 {
	if p.remeasures > 1 {
		return p.window / 4
	}
	return p.window
}

// flow is one download's part of a pacer.
type flow struct {
	pacer      *pacer
	credential string
	reads      int // in flight; guarded by pacer.mu

	// A slow client needs no deep read-ahead. Only the download's goroutine uses these.
	appetite int64
	since    time.Time
	taken    int64
	base     time.Duration
}

func newFlow(p *pacer, credential string) *flow {
	return &flow{pacer: p, credential: credential, appetite: firstWindow, since: time.Now()}
}

// allowance returns how many bytes the download may hold, and in chunks of what size.
// Credentials get equal parts of the window, however many downloads each has.
func (f *flow) allowance() (total, chunk int64) {
	p := f.pacer
	p.mu.Lock()
	defer p.mu.Unlock()
	credentials, flows := int64(p.flows.Holders()), p.flows.Held(f.credential)
	if flows == 0 {
		credentials++
	}
	if f.reads == 0 {
		flows++
	}
	f.base = p.base
	total = min(p.currentWindow()/credentials/flows, f.appetite)
	return total, min(max(int64(1)<<bits.Len64(uint64(total/16)), wire.MinChunk), wire.MaxChunk)
}

func (f *flow) asked(size int) (ahead int64) {
	p := f.pacer
	p.mu.Lock()
	defer p.mu.Unlock()
	f.reads++
	if f.reads == 1 {
		p.flows.Add(f.credential, 1)
	}
	p.inFlight += int64(size)
	return p.inFlight
}

func (f *flow) arrived(s sample, ok bool) {
	p := f.pacer
	p.mu.Lock()
	defer p.mu.Unlock()
	f.reads--
	if f.reads == 0 {
		p.flows.Release(f.credential, 1)
	}
	p.inFlight -= int64(s.size)
	if ok {
		p.observe(s, time.Now())
	}
}

// consumed notes that the client has taken size bytes. The read-ahead may be
// what the client takes in a few round trips.
func (f *flow) consumed(size int) {
	f.taken += int64(size)
	if elapsed := time.Since(f.since); elapsed >= max(f.base, 5*time.Millisecond) {
		rate := float64(f.taken) / elapsed.Seconds()
		f.appetite = max(int64(rate*(4*f.base+3*time.Millisecond).Seconds()), f.appetite*3/4, guaranteed)
		f.since, f.taken = time.Now(), 0
	}
}
