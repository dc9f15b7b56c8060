package transfer

import (
	"math/bits"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/wire"
)

// flow is one transfer's part of a pacer.
type flow struct {
	pacer      *pacer
	credential string
	chunks     int // in flight; guarded by pacer.mu

	// A slow client needs no deep queue. Only the transfer's goroutine uses these.
	readAhead int64
	since     time.Time
	taken     int64
	waited    time.Duration // for the node
	baseRTT   time.Duration
	start     start
}

func newFlow(p *pacer, credential string) *flow {
	now, first := time.Now(), p.start.first
	return &flow{pacer: p, credential: credential, readAhead: first, since: now, start: start{began: now, first: first}}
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
	if p.baseRTT == 0 && f.chunks == 0 { // the first measures the unloaded round trip
		return total, wire.MinChunk
	}
	return total, min(max(int64(1)<<bits.Len64(uint64(total/16)), wire.MinChunk), wire.MaxChunk)
}

// chunkStarted returns how long the chunk must wait before it leaves.
func (f *flow) chunkStarted(size int) time.Duration {
	p := f.pacer
	p.mu.Lock()
	defer p.mu.Unlock()
	f.chunks++
	if f.chunks == 1 {
		p.flows.Add(f.credential, 1)
	}
	return p.schedule(size, time.Now())
}

// chunkLeaves returns the bytes that are then in flight.
func (f *flow) chunkLeaves(size int) (ahead int64) {
	p := f.pacer
	p.mu.Lock()
	defer p.mu.Unlock()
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

// consumed notes that size bytes have left the transfer's queue. The read-ahead may be what the client
// takes in a few round trips. Waits for the node are left out, or a lossy link would pass for a slow client.
func (f *flow) consumed(size int) {
	f.taken += int64(size)
	f.start.moved += int64(size)
	if elapsed := time.Since(f.since); elapsed >= max(f.baseRTT, 5*time.Millisecond) {
		rate := float64(f.taken) / max(elapsed-f.waited, elapsed/4).Seconds()
		f.readAhead = max(int64(rate*(4*f.baseRTT+3*time.Millisecond).Seconds()), f.readAhead*3/4, minReserved)
		f.since, f.taken, f.waited = time.Now(), 0, 0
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
