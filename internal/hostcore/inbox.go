package hostcore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/internal/clock"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	eventLifetime = 24 * time.Hour
	eventTimeout  = 30 * time.Second
	// An event that fails every time must not hold up the later ones for long.
	maxEventAttempts = 10
	firstEventPause  = 100 * time.Millisecond
	eventsPerWrite   = 256
)

// inbox has the events that wait for a plugin. The KV has copies for the broker's next start. They are only copies,
// because the news of a full disk must arrive too.
type inbox struct {
	ready chan struct{}

	adding sync.Mutex // keeps the order
	last   uint64     // the number in the latest key

	mu     sync.Mutex
	queue  []*waitingEvent
	counts map[string]int // by type
}

type waitingEvent struct {
	*pb.Event
	key      string
	attempts int // by any of the plugin's processes
}

// push returns the oldest event of the same type if that had to give way.
func (b *inbox) push(e *waitingEvent) (dropped *waitingEvent) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queue = append(b.queue, e)
	if b.counts[e.GetType()]++; b.counts[e.GetType()] > protocol.MaxWaitingEvents {
		dropped = b.removeFirst(func(other *waitingEvent) bool { return other.GetType() == e.GetType() })
	}
	clock.Wake(b.ready)
	return dropped
}

// removeFirst needs b.mu.
func (b *inbox) removeFirst(chosen func(*waitingEvent) bool) *waitingEvent {
	at := slices.IndexFunc(b.queue, chosen)
	if at < 0 {
		return nil
	}
	e := b.queue[at]
	b.queue = slices.Delete(b.queue, at, at+1)
	b.counts[e.GetType()]--
	return e
}

func (b *inbox) remove(e *waitingEvent) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.removeFirst(func(other *waitingEvent) bool { return other == e })
}

// next waits for an event, and leaves it in the queue. It returns nil when ctx has ended.
func (b *inbox) next(ctx context.Context) *waitingEvent {
	for ctx.Err() == nil {
		b.mu.Lock()
		if len(b.queue) > 0 {
			defer b.mu.Unlock()
			return b.queue[0]
		}
		b.mu.Unlock()
		select {
		case <-b.ready:
		case <-ctx.Done():
		}
	}
	return nil
}

// loadEvents queues the stored events that come after the last one.
func (s *State) loadEvents() (displaced []*waitingEvent, err error) {
	err = s.KV.View(func(tx Tx) error {
		return tx.Scan(eventPrefix, eventKey(s.inbox.last), false, func(key string) (bool, error) {
			e := &waitingEvent{Event: &pb.Event{}, key: key}
			data, err := tx.Get(key)
			if err != nil {
				return false, err
			}
			_ = proto.Unmarshal(data, e.Event) // a damaged one has no time, and so has expired
			s.inbox.last, _ = strconv.ParseUint(strings.TrimPrefix(key, eventPrefix), 16, 64)
			if old := s.inbox.push(e); old != nil {
				displaced = append(displaced, old)
			}
			return true, nil
		})
	})
	return displaced, err
}

// WaitingEvents counts the events that the plugin has not handled yet.
func (s *State) WaitingEvents() int {
	s.inbox.mu.Lock()
	defer s.inbox.mu.Unlock()
	return len(s.inbox.queue)
}

// AddEvents queues events for the plugin, whether it runs or not, and counts the older ones that gave way.
// After an error they are queued all the same, but would not outlast the broker.
func (s *State) AddEvents(events []*pb.Event) (dropped int, err error) {
	s.inbox.adding.Lock()
	defer s.inbox.adding.Unlock()
	for chunk := range slices.Chunk(events, eventsPerWrite) {
		var added, displaced []*waitingEvent
		for _, e := range chunk {
			s.inbox.last++
			added = append(added, &waitingEvent{Event: plainEvent(e), key: eventKey(s.inbox.last)})
		}
		err = cmp.Or(err, s.storeEvents(added))
		for _, e := range added {
			if old := s.inbox.push(e); old != nil {
				displaced = append(displaced, old)
			}
		}
		if len(displaced) > 0 {
			dropped += len(displaced)
			err = cmp.Or(err, s.deleteEvents(displaced...))
		}
	}
	return dropped, err
}

func (s *State) storeEvents(events []*waitingEvent) error {
	return s.KV.Update(func(tx Tx) error {
		for _, e := range events {
			data, err := proto.Marshal(e.Event)
			if err := cmp.Or(err, tx.Set(e.key, data)); err != nil {
				return err
			}
		}
		return nil
	})
}

func (s *State) deleteEvents(events ...*waitingEvent) error {
	return s.KV.Update(func(tx Tx) (err error) {
		for _, e := range events {
			err = errors.Join(err, tx.Delete(e.key))
		}
		return err
	})
}

// DeliverEvents gives the plugin its events, one at a time and in order, until ctx ends. Only one Instance of a plugin
// may do so at a time. report gets each failure.
func (in *Instance) DeliverEvents(ctx context.Context, report func(error)) {
	box := &in.state.inbox
	for e := box.next(ctx); e != nil; e = box.next(ctx) {
		if err := in.deliver(ctx, e.Event); err != nil {
			if ctx.Err() != nil {
				return
			}
			if e.attempts++; e.attempts < maxEventAttempts {
				report(fmt.Errorf("the event %s will be sent again: %w", e.GetType(), err))
				clock.Sleep(ctx, firstEventPause<<(e.attempts-1))
				continue
			}
			report(fmt.Errorf("the event %s is dropped after %d attempts: %w", e.GetType(), e.attempts, err))
		}
		if err := in.state.deleteEvents(e); err != nil {
			report(err)
		}
		box.remove(e)
	}
}

func (in *Instance) deliver(ctx context.Context, e *pb.Event) error {
	// It may have been queued for another version.
	if !in.Hears(e.GetType()) || time.Since(time.UnixMilli(e.GetUnixMillis())) > eventLifetime {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, eventTimeout)
	defer cancel()
	return in.withHandle(ctx, in.state.Self, func(ctx context.Context, self *pb.Caller) error {
		_, err := in.client.OnEvent(ctx, &pb.EventDelivery{Caller: self, Event: e})
		return optional(err)
	})
}
