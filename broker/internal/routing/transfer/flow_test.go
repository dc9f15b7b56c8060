package transfer

import (
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/internal/wire"
)

// simulate runs a pacer against a path with one bottleneck, on a made-up clock.
// It returns the share of the rate that was used, and the usual round trip, over the second half.
func simulate(
	rate float64, baseRTT func(time.Duration) time.Duration, jitter time.Duration, calling bool,
) (used float64, roundTrip time.Duration) {
	const length, size = 60 * time.Second, wire.MinChunk
	type read struct {
		sample
		arrives time.Time
	}
	var calls atomic.Uint64
	p, random := newPacer(&calls), rand.New(rand.NewPCG(1, 1))
	start := time.Now()
	now, free := start, start
	var reads []read
	var count int64
	for now.Sub(start) < length {
		for len(reads) == 0 || p.inFlight+size/2 <= p.currentWindow() {
			p.inFlight += size
			earliest := now.Add(baseRTT(now.Sub(start)) + time.Duration(random.Int64N(int64(jitter)+1)))
			if earliest.After(free) {
				free = earliest
			}
			free = free.Add(time.Duration(size / rate * float64(time.Second)))
			reads = append(reads, read{sample{size, p.inFlight, free.Sub(now)}, free})
		}
		if calling {
			calls.Add(1)
		}
		now, p.inFlight = reads[0].arrives, p.inFlight-size
		p.observe(reads[0].sample, now)
		if now.Sub(start) > length/2 {
			count, roundTrip = count+1, roundTrip+reads[0].rtt
		}
		reads = reads[1:]
	}
	return float64(count*size) / (length / 2).Seconds() / rate, roundTrip / time.Duration(count)
}

func TestThePacerFillsAPathWithoutFloodingIt(t *testing.T) {
	const ms, megabit = time.Millisecond, 125_000.0
	fixed := func(baseRTT time.Duration) func(time.Duration) time.Duration {
		return func(time.Duration) time.Duration { return baseRTT }
	}
	rerouted := func(at time.Duration) time.Duration {
		if at < 5*time.Second {
			return 10 * ms
		}
		return 100 * ms
	}
	for name, c := range map[string]struct {
		rate    float64
		baseRTT func(time.Duration) time.Duration
		jitter  time.Duration
		calling bool
		minUsed float64
		maxRTT  time.Duration
	}{
		"alone":               {100 * megabit, fixed(50 * ms), 0, false, 0.97, 170 * ms},
		"alone and far":       {200 * megabit, fixed(300 * ms), 0, false, 0.9, 1000 * ms},
		"beside calls":        {100 * megabit, fixed(50 * ms), 0, true, 0.95, 65 * ms},
		"beside calls, slow":  {5 * megabit, fixed(40 * ms), 0, true, 0.9, 110 * ms},
		"beside calls, shaky": {50 * megabit, fixed(30 * ms), 15 * ms, true, 0.6, 60 * ms},
		"after a new route":   {100 * megabit, rerouted, 0, true, 0.9, 125 * ms},
	} {
		used, roundTrip := simulate(c.rate, c.baseRTT, c.jitter, c.calling)
		if used < c.minUsed || roundTrip > c.maxRTT {
			t.Errorf("%s: %.0f%% of the rate, at a round trip of %v", name, 100*used, roundTrip)
		}
	}
}

func TestCredentialsGetEqualPartsOfANodesWindow(t *testing.T) {
	p := newPacer(new(atomic.Uint64))
	many := newFlow(p, "a")
	many.chunkStarted(1)
	for range 15 {
		newFlow(p, "a").chunkStarted(1)
	}
	ofMany, _ := many.allowance()
	single, _ := newFlow(p, "b").allowance()
	if ofMany != p.window/16 || single != p.window/2 {
		t.Fatalf("of a window of %d, one of 16 downloads gets %d and another credential's only one %d", p.window,
			ofMany, single)
	}
}

func TestTheBudgetIsNeverExceededAndLeavesMemoryForNewcomers(t *testing.T) {
	b, random := budget{total: 4 << 20}, rand.New(rand.NewPCG(1, 1))
	var held []int64
	for range 20_000 {
		if len(held) < 16 && random.IntN(100) == 0 || len(held) == 0 {
			if !b.admit("a") {
				t.Fatalf("no memory for download %d", len(held)+1)
			}
			held = append(held, 0)
		}
		i, sum := random.IntN(len(held)), int64(0)
		to := max(held[i]+[]int64{wire.MinChunk, wire.MaxChunk, -wire.MaxChunk}[random.IntN(3)], 0)
		if b.resize("a", held[i], to) {
			held[i] = to
		} else if to <= max(held[i], minReserved) {
			t.Fatalf("refused %d bytes to a download that holds %d", to, held[i])
		}
		for _, bytes := range held {
			sum += bytes
		}
		if sum > b.total {
			t.Fatalf("%d bytes are held", sum)
		}
	}
	for _, bytes := range held {
		b.resize("a", bytes, 0)
		b.release("a")
	}
	if b.usage.Total() != 0 {
		t.Fatalf("%d bytes were never given back", b.usage.Total())
	}
}

func TestAStalledDiskDoesNotWidenAnUploadsWindowBesideCalls(t *testing.T) {
	var calls atomic.Uint64
	p := newPacer(&calls)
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
	p := newPacer(&calls)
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
