package transfer

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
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
	// A start goes on from what the route has carried within rememberFor, but from at most maxFirstWindow.
	rememberFor    = time.Minute
	maxFirstWindow = 4 << 20
)

// start lets a limit keep ahead of new connections, whose own slow start makes the path look slower than it is.
// On a slow path few bytes arrive in that time, so the limit stays small.
type start struct {
	began        time.Time
	first, moved int64
}

// limit is zero once the start is over.
func (s *start) limit(now time.Time, baseRTT time.Duration) int64 {
	if now.Sub(s.began) > min(startRounds*baseRTT, maxStart) {
		return 0
	}
	return min(s.first+3*s.moved, maxWindow)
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
	// prober is nil if calls share their connection with the chunks.
	prober fleet.Prober

	mu        sync.Mutex
	window    int64
	inFlight  int64
	flows     fair.Usage // transfers with chunks in flight
	seenCalls uint64
	lastCall  time.Time
	start     start
	holds     int64     // the most bytes that the path has held without a queue
	nextSend  time.Time // beside calls
	probes    probes

	baseRTT     time.Duration // the shortest round trip
	baseRTTAt   time.Time
	meanRTT     time.Duration // over about a window
	drainRounds int           // rounds left in which the window is small, to empty the queue

	// steadyRounds in a row have filled the path beside calls. steadyWindow is the last window that had settled so.
	steadyRounds int
	steadyWindow int64
	steadyAt     time.Time

	roundStart             time.Time
	bestRate               float64 // of this round, in bytes a second
	roundMinRTT            time.Duration
	roundChunks, roundLate int
}

// newPacer takes the nextStart of the route's last pacer, or zero.
func newPacer(calls *atomic.Uint64, first int64) *pacer {
	now, window := time.Now(), max(first, initialWindow)
	return &pacer{
		calls: calls, queueShare: 0.1, seenCalls: calls.Load(), window: window, baseRTTAt: now,
		start: start{began: now, first: window},
	}
}

// nextStart returns the window with which the route's next transfer can begin, unless too little was moved to tell.
func (p *pacer) nextStart() (window int64, known bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	window = min(2*p.holds, p.window, maxFirstWindow)
	return window, window >= p.start.first || p.start.moved >= p.start.first
}

func (p *pacer) yieldsToCalls(now time.Time) bool { return now.Sub(p.lastCall) < callIdleTime }

// callDelay is the queue that a call may have to wait in.
func (p *pacer) callDelay() time.Duration {
	return time.Duration(float64(p.baseRTT)*p.queueShare) + 2*time.Millisecond
}

// schedule returns how long a chunk must wait. Beside calls a window leaves evenly over a round trip. When a lost
// packet or a stalled disk has held it up, much of it would otherwise enter the queue at once.
func (p *pacer) schedule(size int, now time.Time) time.Duration {
	if !p.yieldsToCalls(now) {
		return 0
	}
	if earliest := now.Add(-p.callDelay() / 2); p.nextSend.Before(earliest) {
		p.nextSend = earliest
	}
	wait := p.nextSend.Sub(now)
	roundTrip := max(p.baseRTT, p.meanRTT-p.callDelay())
	p.nextSend = p.nextSend.Add(roundTrip * time.Duration(size) / time.Duration(p.window))
	return wait
}

// sample is one chunk's measure of the path.
type sample struct {
	size  int
	ahead int64 // bytes in flight when it started, its own included
	rtt   time.Duration
}

// observe adjusts the window once in each round trip, by that round's best sample, since jitter makes single
// chunks late. A queue delays them all, and so does steady loss: see probes.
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
	p.holds = max(p.holds, int64(p.bestRate*p.baseRTT.Seconds()))
	usual := min(s.rtt, 4*p.baseRTT) // a chunk may have waited for a new link
	p.meanRTT += (usual - p.meanRTT) * time.Duration(s.size) / time.Duration(max(p.window, int64(s.size)))
	p.roundChunks++
	if s.rtt > p.baseRTT*7/4+p.callDelay() { // to send a packet again takes a round trip
		p.roundLate++
	}
	p.start.moved += int64(s.size)
	if p.lastCall.IsZero() {
		defer func() { p.window = max(p.window, p.start.limit(now, p.baseRTT)) }()
	}
	if p.roundStart.IsZero() { // the first chunk alone says nothing of the rate
		p.roundStart = now
	}
	if now.Add(-s.rtt).Before(p.roundStart) {
		return
	}
	if 3*p.roundLate >= p.roundChunks {
		p.probes.lateAt = now
	}
	switch {
	case p.drainRounds > 0:
		p.drainRounds--
		if p.drainRounds == 1 {
			p.baseRTT, p.baseRTTAt = p.roundMinRTT, now
		}
	case now.Sub(p.baseRTTAt) > baseRTTMaxAge:
		p.drainRounds = 3
	default:
		p.window = p.nextWindow(now)
	}
	p.roundStart = now
	p.bestRate, p.roundMinRTT, p.roundChunks, p.roundLate = 0, 0, 0, 0
}

func (p *pacer) nextWindow(now time.Time) int64 {
	window := p.bestRate * (3*p.baseRTT + 4*time.Millisecond).Seconds()
	if p.yieldsToCalls(now) {
		window = min(window, p.besideCalls(now))
	}
	return min(max(int64(window), p.window/2, minWindow), 3*p.window, maxWindow)
}

func (p *pacer) besideCalls(now time.Time) float64 {
	rate, rtt := p.withProbes(p.bestRate, p.roundMinRTT, now)
	window := rate * (p.baseRTT + p.callDelay()).Seconds()
	full := rtt-p.baseRTT >= p.callDelay()/3
	// Under loss the window is several times what the path holds, so a quarter more would be a long queue.
	underLoss := rate > p.bestRate
	p.probes.foundFull = p.probes.foundFull || underLoss && full
	if !full && (!underLoss || !p.probes.foundFull) {
		window *= 1.25
	}
	if p.toDisk {
		window = p.holdSteady(window, full, now)
	}
	return window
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
	if p.drainRounds > 1 {
		return p.window / 4
	}
	return p.window
}
