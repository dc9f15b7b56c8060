package event

import (
	"context"
	"crypto/rand"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/sdk/protocol"
)

// Sink is where events go.
type Sink interface {
	// Wants reports, without blocking, whether anyone listens for this type.
	Wants(eventType string) bool
	// Accept takes events in their order, and may wait for the disk.
	Accept([]Event)
}

// Bus passes events from those who must not wait to a Sink. A nil Bus drops them.
type Bus struct {
	log   zerolog.Logger
	ready chan struct{}

	flushing sync.Mutex // keeps the order

	mu     sync.Mutex
	sink   Sink
	queue  []Event
	counts map[string]int // by type, with those that did not fit
}

// NewBus returns a Bus that drops events until Connect.
func NewBus(log zerolog.Logger) *Bus {
	return &Bus{log: log, ready: make(chan struct{}, 1), counts: map[string]int{}}
}

// Connect sets the sink. Run must follow.
func (b *Bus) Connect(sink Sink) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sink = sink
}

// Wants reports whether anyone listens for this type.
func (b *Bus) Wants(eventType string) bool {
	if b == nil {
		return false
	}
	b.mu.Lock()
	sink := b.sink
	b.mu.Unlock()
	return sink != nil && sink.Wants(eventType)
}

// Publish never blocks. Each type has its own bound, so a flood of one loses none of another.
func (b *Bus) Publish(e Event) {
	if !b.Wants(e.Type) {
		return
	}
	e.ID, e.Time = "evt_"+strings.ToLower(rand.Text()), time.Now().UTC()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.counts[e.Type]++; b.counts[e.Type] <= protocol.MaxWaitingEvents {
		b.queue = append(b.queue, e)
	}
	select {
	case b.ready <- struct{}{}:
	default:
	}
}

// Flush returns when the sink has all that was published before.
func (b *Bus) Flush() {
	b.flushing.Lock()
	defer b.flushing.Unlock()
	b.mu.Lock()
	sink, queue, counts := b.sink, b.queue, b.counts
	b.queue, b.counts = nil, map[string]int{}
	b.mu.Unlock()
	for eventType, count := range counts {
		if dropped := count - protocol.MaxWaitingEvents; dropped > 0 {
			b.log.Warn().Str("type", eventType).Int("count", dropped).Msg("events came too fast, and were dropped")
		}
	}
	if len(queue) > 0 {
		sink.Accept(queue)
	}
}

// Run passes events on until ctx ends, and then those that are left.
func (b *Bus) Run(ctx context.Context) {
	for ctx.Err() == nil {
		select {
		case <-b.ready:
		case <-ctx.Done():
		}
		b.Flush()
	}
	b.Flush()
}
