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
	initialWindow = 8 * wire.MinChunk
	minWindow     = 2 * wire.MinChunk
	maxWindow     = 16 << 20
	// Transfers yield to calls until callIdleTime after the node's last call.
	callIdleTime = 2 * time.Second
	// A window has settled after minSteadyRounds, and the path is then taken to be no wider for steadyFor.
	minSteadyRounds = 3
	steadyFor       = time.Second
	// The unloaded round trip is measured again after baseRTTMaxAge, as routes change.
	baseRTTMaxAge = 10 * time.Second
	// A start lasts startRounds round trips, and at most maxStart.
	startRounds = 24
	maxStart    = 1200 * time.Millisecond
)

// start lets a limit keep ahead of new connections, whose own slow start makes the path look slower than it is.
// On a slow path few bytes arrive in that time, so the limit stays small.
type start struct {
	began time.Time
	moved int64
}

// limit is zero once the start is over.
func (s *start) limit(now time.Time, baseRTT time.Duration) int64 {
	if now.Sub(s.began) > min(startRounds*baseRTT, maxStart) {
		return 0
	}
	return min(initialWindow+3*s.moved, maxWindow)
}

// pacer decides how many bytes the transfers of one route keep in flight. More than the path holds would only wait in
// a queue, with the node's calls behind it. So the window is the measured rate times the unloaded round trip, plus the
// delay that a call may suffer.
type pacer struct {
	transfers fair.Usage // guarded by Service.mu
	calls     *atomic.Uint64
	// queueShare is the part of a round trip by which a call may be delayed.
	queueShare float64
	// toDisk is set for uploads, whose answers also wait for the node's disk.
	toDisk bool

	mu        sync.Mutex
	window    int64
	inFlight  int64
	flows     fair.Usage // transfers with chunks in flight
	seenCalls uint64
	lastCall  time.Time
	start     start

	baseRTT     time.Duration // the shortest round trip
	baseRTTAt   time.Time
	probeRounds int // rounds left in which the window is small, to empty the queue

	// steadyRounds in a row have filled the path beside calls. steadyWindow is the last window that had settled so.
	steadyRounds int
	steadyWindow int64
	steadyAt     time.Time

	roundStart  time.Time
	bestRate    float64 // of this round, in bytes a second
	roundMinRTT time.Duration
}

func newPacer(calls *atomic.Uint64) *pacer {
	now := time.Now()
	return &pacer{
		calls: calls, queueShare: 0.1, seenCalls: calls.Load(), window: initialWindow, baseRTTAt: now,
		start: start{began: now},
	}
}

// sample is one chunk's measure of the path.
type sample struct {
	size  int
	ahead int64 // bytes in flight when it started, its own included
	rtt   time.Duration
}

// observe adjusts the window once in each round trip, by that round's best
// sample: jitter and loss make single chunks late, but only a queue delays them all.
func (p *pacer) observe(s sample, now time.Time) {
	if calls := p.calls.Load(); calls != p.seenCalls {
		p.seenCalls = calls
		p.lastCall = now
	}
	s.rtt = max(s.rtt, time.Microsecond)
	if p.baseRTT == 0 || s.rtt < p.baseRTT {
		p.baseRTT = s.rtt
	}
	if p.roundMinRTT == 0 || s.rtt < p.roundMinRTT {
		p.roundMinRTT = s.rtt
	}
	p.bestRate = max(p.bestRate, float64(s.ahead)/s.rtt.Seconds())
	p.start.moved += int64(s.size)
	if p.lastCall.IsZero() {
		defer func() { p.window = max(p.window, p.start.limit(now, p.baseRTT)) }()
	}
	if now.Add(-s.rtt).Before(p.roundStart) {
		return
	}
	switch {
	case p.probeRounds > 0:
		p.probeRounds--
		if p.probeRounds == 1 {
			p.baseRTT, p.baseRTTAt = p.roundMinRTT, now
		}
	case now.Sub(p.baseRTTAt) > baseRTTMaxAge:
		p.probeRounds = 3
	default:
		p.window = p.nextWindow(now)
	}
	p.roundStart = now
	p.bestRate, p.roundMinRTT = 0, 0
}

func (p *pacer) nextWindow(now time.Time) int64 {
	yieldToCalls := now.Sub(p.lastCall) < callIdleTime
	queue := 2*p.baseRTT + 4*time.Millisecond
	if yieldToCalls {
		queue = time.Duration(float64(p.baseRTT)*p.queueShare) + 2*time.Millisecond
	}
	window := p.bestRate * (p.baseRTT + queue).Seconds()
	full := p.roundMinRTT-p.baseRTT >= queue/3
	if yieldToCalls && !full {
		window *= 1.25
	}
	if yieldToCalls && p.toDisk {
		window = p.holdSteady(window, full, now)
	}
	return min(max(int64(window), p.window/2, minWindow), 3*p.window, maxWindow)
}

// holdSteady keeps a window that has settled from growing at once. A disk that stalls empties the queue and then
// answers in a burst, which both look like a wider path.
func (p *pacer) holdSteady(window float64, full bool, now time.Time) float64 {
	const steadyGrowth = 1.02
	if p.steadyRounds++; !full || window > float64(p.window)*steadyGrowth {
		p.steadyRounds = 0
	}
	if p.steadyRounds >= minSteadyRounds {
		p.steadyWindow, p.steadyAt = max(int64(window), p.window), now
	}
	if now.Sub(p.steadyAt) < steadyFor {
		return min(window, float64(p.steadyWindow)*steadyGrowth)
	}
	return window
}

func (p *pacer) currentWindow() int64 {
	if p.probeRounds > 1 {
		return p.window / 4
	}
	return p.window
}

// flow is one transfer's part of a pacer.
type flow struct {
	pacer      *pacer
	credential string
	chunks     int // in flight; guarded by pacer.mu

	// A slow client needs no deep queue. Only the transfer's goroutine uses these.
	readAhead int64
	since     time.Time
	taken     int64
	baseRTT   time.Duration
	start     start
}

func newFlow(p *pacer, credential string) *flow {
	now := time.Now()
	return &flow{pacer: p, credential: credential, readAhead: initialWindow, since: now, start: start{began: now}}
}

// allowance returns how many bytes the transfer may hold, and in chunks of what size.
// Credentials get equal parts of the window, however many transfers each has.
func (f *flow) allowance() (total, chunk int64) {
	p := f.pacer
	p.mu.Lock()
	defer p.mu.Unlock()
	credentials, flows := int64(p.flows.Holders()), p.flows.Held(f.credential)
	if flows == 0 {
		credentials++
	}
	if f.chunks == 0 {
		flows++
	}
	f.baseRTT = p.baseRTT
	total = min(p.currentWindow()/credentials/flows, max(f.readAhead, f.start.limit(time.Now(), p.baseRTT)))
	return total, min(max(int64(1)<<bits.Len64(uint64(total/16)), wire.MinChunk), wire.MaxChunk)
}

func (f *flow) chunkStarted(size int) (ahead int64) {
	p := f.pacer
	p.mu.Lock()
	defer p.mu.Unlock()
	f.chunks++
	if f.chunks == 1 {
		p.flows.Add(f.credential, 1)
	}
	p.inFlight += int64(size)
	return p.inFlight
}

func (f *flow) chunkFinished(s sample, ok bool) {
	p := f.pacer
	p.mu.Lock()
	defer p.mu.Unlock()
	f.chunks--
	if f.chunks == 0 {
		p.flows.Release(f.credential, 1)
	}
	p.inFlight -= int64(s.size)
	if ok {
		p.observe(s, time.Now())
	}
}

// consumed notes that size bytes have left the transfer's queue. The read-ahead may be
// what leaves it in a few round trips.
func (f *flow) consumed(size int) {
	f.taken += int64(size)
	f.start.moved += int64(size)
	if elapsed := time.Since(f.since); elapsed >= max(f.baseRTT, 5*time.Millisecond) {
		rate := float64(f.taken) / elapsed.Seconds()
		f.readAhead = max(int64(rate*(4*f.baseRTT+3*time.Millisecond).Seconds()), f.readAhead*3/4, minReserved)
		f.since = time.Now()
		f.taken = 0
	}
}

// minReserved is the buffer that a transfer is guaranteed, whatever the others hold.
const minReserved = 4 * wire.MinChunk

// MinBuffer is the smallest budget that serves a transfer.
const MinBuffer = 16 * minReserved

// budget shares one amount of memory among all transfers, of which one credential may have half.
type budget struct {
	total int64

	mu    sync.Mutex
	usage fair.Usage
}

// admit sets aside minReserved for a transfer, if the budget allows.
func (b *budget) admit(credential string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.usage.Take(b.total/2, credential, minReserved)
}

func (b *budget) release(credential string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.usage.Release(credential, minReserved)
}

// resize changes what a transfer holds, if it may. An eighth of a credential's share is kept for its
// new transfers, and a quarter of the budget for everyone's. Of the rest no transfer holds more than
// is still free, so stalled ones cannot take it all.
func (b *budget) resize(credential string, from, to int64) bool {
	extra := max(to, minReserved) - max(from, minReserved)
	b.mu.Lock()
	defer b.mu.Unlock()
	free := b.total*3/4 - b.usage.Total() - extra
	if extra > 0 && (to-minReserved > free || !b.usage.Allows(b.total/2*7/8, credential, extra)) {
		return false
	}
	b.usage.Add(credential, extra)
	return true
}
