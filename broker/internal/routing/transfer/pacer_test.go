package transfer

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"sort"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

const ms, megabit = time.Millisecond, 125_000.0

// network is a path with one bottleneck.
type network struct {
	rate    float64 // bytes a second
	baseRTT time.Duration
	// laterRTT, if set, replaces baseRTT after 5 s.
	laterRTT, jitter time.Duration
	loss             float64 // of packets
	calling          bool
}

// simulation runs a pacer on a made-up clock. A lost packet takes another round trip, and holds up its connection.
type simulation struct {
	network
	pacer      *pacer
	calls      atomic.Uint64
	random     *rand.Rand
	began, now time.Time
	events     []event

	free      time.Time                    // when the bottleneck has sent all that it has
	delivered [1 + wire.MaxLanes]time.Time // by connection, of which the link itself is the first
	window    []*bool                      // whether each chunk has arrived
	unsent    int                          // chunks

	// These count from measureFrom on.
	measureFrom time.Time
	bytes       int
	probes      int
	callDelays  []time.Duration
}

type event struct {
	at time.Time
	do func()
}

func newSimulation(n network, first int64) *simulation {
	s := &simulation{network: n, random: rand.New(rand.NewPCG(1, 1)), unsent: math.MaxInt}
	s.pacer = newPacer(&s.calls, first)
	s.pacer.prober = s
	s.began = s.pacer.start.began
	s.now = s.began
	return s
}

func (*simulation) Probe(context.Context) error { panic("the simulation sends its own") }

func (s *simulation) at(at time.Time, do func()) {
	i := sort.Search(len(s.events), func(i int) bool { return s.events[i].at.After(at) })
	s.events = slices.Insert(s.events, i, event{at, do})
}

// run returns after length, or when the file has arrived.
func (s *simulation) run(length time.Duration) {
	s.measureFrom = s.began.Add(length / 2)
	s.fill()
	if s.calling {
		s.call()
	}
	for len(s.window) > 0 && s.now.Sub(s.began) < length {
		next := s.events[0]
		s.events, s.now = s.events[1:], next.at
		next.do()
	}
}

func (s *simulation) call() {
	s.calls.Add(1)
	if s.now.After(s.measureFrom) {
		s.callDelays = append(s.callDelays, max(s.free.Sub(s.now), 0))
	}
	s.at(s.now.Add(10*ms), s.call)
}

// carry returns when the answer to a request that leaves now has arrived.
func (s *simulation) carry(connection, size int) time.Time {
	rtt := s.baseRTT
	if s.laterRTT != 0 && s.now.Sub(s.began) > 5*time.Second {
		rtt = s.laterRTT
	}
	s.free = later(s.free, s.now).Add(time.Duration(float64(size) / s.rate * float64(time.Second)))
	arrives := s.free.Add(rtt + time.Duration(s.random.Int64N(int64(s.jitter)+1)))
	for range 1 + size/1400 {
		for again := s.free.Add(rtt); s.random.Float64() < s.loss; {
			again = again.Add(rtt * 5 / 4)
			arrives = later(arrives, again)
		}
	}
	s.delivered[connection] = later(s.delivered[connection], arrives)
	return s.delivered[connection]
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func (s *simulation) fill() {
	const size = wire.MinChunk
	p := s.pacer
	for len(s.window) > 0 && *s.window[0] {
		s.window = s.window[1:]
	}
	for ; s.unsent > 0 && (len(s.window) == 0 || int64(len(s.window)*size+size/2) <= p.currentWindow()); s.unsent-- {
		arrived, lane := new(bool), 1+s.unsent%wire.MaxLanes
		s.window = append(s.window, arrived)
		s.at(s.now.Add(max(p.schedule(size, s.now), 0)), func() {
			p.inFlight += size
			ahead, left := p.inFlight, s.now
			s.at(s.carry(lane, size), func() {
				*arrived = true
				p.inFlight -= size
				p.observe(sample{size, ahead, s.now.Sub(left)}, s.now)
				if s.now.After(s.measureFrom) {
					s.bytes += size
				}
				s.probe()
				s.fill()
			})
		})
	}
}

func (s *simulation) probe() {
	if sent, due := s.pacer.startProbe(s.now); due {
		if s.now.After(s.measureFrom) {
			s.probes++
		}
		// The packets of a few calls are ahead of it.
		s.at(s.carry(0, 4*1400), func() { s.pacer.finishProbe(sent, true, s.now) })
	}
}

func TestThePacerFillsAPathWithoutFloodingIt(t *testing.T) {
	const length = 24 * time.Second
	for name, c := range map[string]struct {
		network
		minUsed float64
		// maxQueue bounds the wait of 95% of the calls, or without calls the queue at the end.
		maxQueue time.Duration
	}{
		"alone":         {network{rate: 100 * megabit, baseRTT: 50 * ms}, 0.97, 120 * ms},
		"alone and far": {network{rate: 200 * megabit, baseRTT: 300 * ms}, 0.9, 700 * ms},
		"beside calls":  {network{rate: 100 * megabit, baseRTT: 50 * ms, calling: true}, 0.95, 15 * ms},
		"slow":          {network{rate: 5 * megabit, baseRTT: 40 * ms, calling: true}, 0.9, 70 * ms},
		"shaky":         {network{rate: 50 * megabit, baseRTT: 30 * ms, jitter: 15 * ms, calling: true}, 0.6, 25 * ms},
		"a new route": {
			network{rate: 100 * megabit, baseRTT: 10 * ms, laterRTT: 100 * ms, calling: true}, 0.9, 25 * ms,
		},
		"lossy":          {network{rate: 400 * megabit, baseRTT: 50 * ms, loss: 0.02, calling: true}, 0.6, 50 * ms},
		"lossy and slow": {network{rate: 20 * megabit, baseRTT: 50 * ms, loss: 0.02, calling: true}, 0.7, 50 * ms},
		"seldom lossy":   {network{rate: 100 * megabit, baseRTT: 50 * ms, loss: 0.001, calling: true}, 0.7, 35 * ms},
	} {
		s := newSimulation(c.network, 0)
		s.run(length)
		used, queue := float64(s.bytes)/(length/2).Seconds()/c.rate, s.free.Sub(s.now)
		if slices.Sort(s.callDelays); c.calling {
			queue = s.callDelays[len(s.callDelays)*95/100]
		}
		t.Logf("%s: %.0f%% of the rate, a queue of %v and %d probes", name, 100*used, queue, s.probes)
		if used < c.minUsed || queue > c.maxQueue || c.loss == 0 && c.jitter == 0 && s.probes > 0 {
			t.Errorf("%s: want %.0f%%, a queue of %v, and no probes on a steady path", name, 100*c.minUsed, c.maxQueue)
		}
	}
}

func TestATransferStartsWithWhatThePathHasHeld(t *testing.T) {
	var first int64
	roundTrips := func(n network, size int) int {
		s := newSimulation(n, first)
		s.unsent = size / wire.MinChunk
		s.run(time.Hour)
		if window, known := s.pacer.nextStart(); known {
			first = window
		}
		return int(s.now.Sub(s.began) / n.baseRTT)
	}
	fast := network{rate: 1000 * megabit, baseRTT: 100 * ms}
	cold := roundTrips(fast, 2<<20)
	roundTrips(fast, wire.MinChunk)
	if warm := roundTrips(fast, 2<<20); cold != 3 || warm != 1 {
		t.Errorf("2 MiB took %d round trips, and after a tiny file %d", cold, warm)
	}

	// The path slows down, and many small files must not make it look wide again.
	slow := network{rate: 2 * megabit, baseRTT: 50 * ms}
	roundTrips(slow, maxFirstWindow)
	for range 20 {
		roundTrips(slow, 200<<10)
	}
	if first > initialWindow {
		t.Errorf("on a slow path the next transfer starts with %d bytes", first)
	}
}

func TestAStalledDiskDoesNotWidenAnUploadsWindowBesideCalls(t *testing.T) {
	var calls atomic.Uint64
	p := newPacer(&calls, 0)
	p.toDisk = true
	now := time.Now()
	round := func(rate float64, rtt time.Duration) {
		calls.Add(1)
		now = now.Add(100 * time.Millisecond)
		p.observe(sample{size: wire.MinChunk, ahead: int64(rate * rtt.Seconds()), rtt: rtt}, now)
	}
	round(12e6, 50*time.Millisecond)
	for range 10 {
		round(12e6, 57*time.Millisecond)
	}
	full := p.window
	for range 3 {
		round(16e6, 50*time.Millisecond)
	}
	if p.window > full*103/100 {
		t.Errorf("a burst took the window from %d to %d", full, p.window)
	}
	for range 10 {
		round(16e6, 50*time.Millisecond)
	}
	if p.window < full*4/3 {
		t.Errorf("a path that stays wider took the window only from %d to %d", full, p.window)
	}
}

func TestJitterDoesNotHoldAnUploadsWindowDown(t *testing.T) {
	var calls atomic.Uint64
	p := newPacer(&calls, 0)
	p.toDisk = true
	now := time.Now()
	for round := range 40 { // on a path that is never full
		calls.Add(1)
		now = now.Add(60 * time.Millisecond)
		rtt := 50*time.Millisecond + time.Duration(round%4/3)*8*time.Millisecond
		p.observe(sample{size: wire.MinChunk, ahead: p.window, rtt: rtt}, now)
	}
	if p.window < maxWindow*9/10 {
		t.Errorf("the window is only %d", p.window)
	}
}

func TestAProbeWidensTheWindowOnlyUnderLoss(t *testing.T) {
	const rate = 12e6
	believed := func(meanRTT time.Duration) float64 {
		p, now := newPacer(new(atomic.Uint64), 0), time.Now()
		p.baseRTT, p.roundMinRTT, p.meanRTT = 50*ms, 57*ms, meanRTT
		p.probes.answers[0] = probe{window: 1e6, sent: now, rtt: 50 * ms}
		got, _ := p.withProbes(rate, p.roundMinRTT, now)
		return got
	}
	if queued, lossy := believed(65*ms), believed(110*ms); queued != rate || lossy != 20e6 {
		t.Errorf("the rate is taken to be %.0f behind a queue, and %.0f under loss", queued, lossy)
	}
}
