// Package monitor publishes an event when a bad condition begins, such as a node that stays offline. It looks at the
// broker's state from outside, so links and calls do no work for it, and it looks only for what a plugin listens for.
package monitor

import (
	"context"
	"iter"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	keyPrefix = "reported/"
	// maxConditions bounds those of one check. Any more are reported as earlier ones end.
	maxConditions = 20_000
)

// Check finds the conditions of one type of event.
type Check struct {
	Type string
	// Find yields a key for each condition that holds now, and a function that describes it. That is nil for a
	// condition that may still hold, but cannot be seen at present.
	Find iter.Seq2[string, func() event.Event]
	// After is how long a condition must be known before it is reported.
	After time.Duration
	// Forget is how long it must be absent to count as over, so that one that comes and goes is reported once.
	Forget time.Duration
	// Repeat, unless it is zero, is the time between reminders.
	Repeat time.Duration
}

type condition struct{ firstSeen, lastSeen, reported time.Time }

type tracker struct {
	Check
	conditions map[string]*condition
}

// Monitor runs the checks.
type Monitor struct {
	store    store.Store
	events   *event.Bus
	log      zerolog.Logger
	trackers []*tracker
}

// Open loads what has been reported, so that a restart repeats nothing.
func Open(db store.Store, events *event.Bus, log zerolog.Logger, checks ...Check) (*Monitor, error) {
	m := &Monitor{store: db, events: events, log: log}
	for _, check := range checks {
		m.trackers = append(m.trackers, &tracker{Check: check})
	}
	return m, m.load(context.Background())
}

func (m *Monitor) load(ctx context.Context) error {
	stored, err := store.ReadAllJSON[map[string]time.Time](ctx, m.store, keyPrefix)
	for _, t := range m.trackers {
		t.conditions = map[string]*condition{}
		for key, reported := range stored[keyPrefix+t.Type] {
			t.conditions[key] = &condition{lastSeen: time.Now(), reported: reported}
		}
	}
	return err
}

// Look runs each check once.
func (m *Monitor) Look(now time.Time) {
	for _, t := range m.trackers {
		var changed bool
		if m.events.Wants(t.Type) {
			changed = m.look(t, now)
		} else { // whoever listens next has heard of nothing
			changed = t.forget(func(*condition) bool { return true })
		}
		if !changed {
			continue
		}
		m.events.Flush() // a crash in between then repeats an event, rather than losing it
		if err := m.save(t); err != nil {
			m.log.Warn().Err(err).Str("type", t.Type).Msg("cannot store what was reported; a restart may repeat it")
		}
	}
}

// eventsPerLook leaves the rest of a flood for later looks, so that it does not overflow the plugins' queues.
const eventsPerLook = 100

// look reports whether there is something new to save.
func (m *Monitor) look(t *tracker, now time.Time) bool {
	published := 0
	for key, describe := range t.Find {
		c := t.conditions[key]
		if c == nil && (describe == nil || len(t.conditions) >= maxConditions) {
			continue
		} else if c == nil {
			c = &condition{firstSeen: now}
			t.conditions[key] = c
		}
		c.lastSeen = now
		if describe != nil && t.due(c, now) && published < eventsPerLook {
			e := describe()
			e.Type = t.Type
			m.events.Publish(e)
			c.reported = now
			published++
		}
	}
	return t.forget(func(c *condition) bool { return now.Sub(c.lastSeen) > t.Forget }) || published > 0
}

func (t *tracker) due(c *condition, now time.Time) bool {
	if c.reported.IsZero() {
		return now.Sub(c.firstSeen) >= t.After
	}
	return t.Repeat > 0 && now.Sub(c.reported) >= t.Repeat
}

// forget reports whether any of the conditions that it removes had been reported.
func (t *tracker) forget(over func(*condition) bool) (changed bool) {
	for key, c := range t.conditions {
		if over(c) {
			changed = changed || !c.reported.IsZero()
			delete(t.conditions, key)
		}
	}
	return changed
}

func (m *Monitor) save(t *tracker) error {
	reported := map[string]time.Time{}
	for key, c := range t.conditions {
		if !c.reported.IsZero() {
			reported[key] = c.reported.UTC().Truncate(time.Second)
		}
	}
	return m.store.Update(context.Background(), func(tx store.Tx) error {
		if len(reported) == 0 {
			return tx.Delete(keyPrefix + t.Type)
		}
		return store.SetJSON(tx, keyPrefix+t.Type, reported)
	})
}
