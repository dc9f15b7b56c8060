package trend

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	// An hour's record replaces that of the same hour of the day before, so none needs deleting.
	keyPrefix = "trend/"
	// saveInterval is the most that a crash loses.
	saveInterval = 30 * time.Second
)

type storedHour struct {
	Start   time.Time      `json:"start"`
	Minutes []storedMinute `json:"minutes"`
	Tools   []storedTool   `json:"tools"`
	Callers []storedCaller `json:"callers"`
}

type storedMinute struct {
	Minute    int             `json:"minute"`
	Calls     int             `json:"calls"`
	Errors    int             `json:"errors,omitzero"`
	Durations [buckets]uint32 `json:"durations"`
}

type storedTool struct {
	Listing uint64 `json:"listing,omitzero"`
	Central string `json:"central,omitzero"`
	Calls   uint32 `json:"calls"`
}

type storedCaller struct {
	callerKey
	Calls uint32 `json:"calls"`
}

// Open goes on from the counts that s holds. Charts are no reason to refuse a start, so damaged ones are only logged.
func Open(s store.Store, log zerolog.Logger) *Trend {
	t := New()
	t.store, t.log = s, log
	if err := t.load(s); err != nil {
		log.Warn().Err(err).Msg("cannot read all of the console's charts")
	}
	return t
}

func keyOf(hour uint32) string { return fmt.Sprint(keyPrefix, hour%hours) }

func (t *Trend) load(s store.Store) error {
	stored, err := store.ReadAllJSON[storedHour](context.Background(), s, keyPrefix)
	for _, hour := range stored {
		t.add(hour)
	}
	return err
}

// add needs t.mu, once t is in use.
func (t *Trend) add(hour storedHour) {
	for _, m := range hour.Minutes {
		start := hour.Start.Add(time.Duration(m.Minute) * time.Minute)
		t.periodOf(start).add(&Period{start, m.Calls, m.Errors, m.Durations})
	}
	for _, tool := range hour.Tools {
		t.tools.add(audit.ToolKey{Listing: tool.Listing, Central: tool.Central}, hourOf(hour.Start), tool.Calls)
	}
	for _, caller := range hour.Callers {
		t.callers.add(caller.callerKey, hourOf(hour.Start), caller.Calls)
	}
}

// Run saves at intervals, so that no call waits for a write, until ctx ends.
func (t *Trend) Run(ctx context.Context) {
	ticker := time.NewTicker(saveInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			t.Save()
		}
	}
}

// Save stores the hours that have had calls since the last time.
func (t *Trend) Save() {
	t.saving.Lock()
	defer t.saving.Unlock()
	save := t.replaceInStore
	if t.cluster != nil {
		save = t.addToStore
	}
	if err := save(); err != nil {
		t.log.Warn().Err(err).Msg("cannot save the console's charts")
	}
}

func (t *Trend) replaceInStore() error {
	for _, hour := range t.unsavedHours() {
		record := t.takeHour(hour)
		err := store.Detached(t.store)(func(tx store.Tx) error { return store.SetJSON(tx, keyOf(hour), record) })
		if err != nil {
			t.mu.Lock()
			t.markUnsaved(hour)
			t.mu.Unlock()
			return err
		}
	}
	return nil
}

func (t *Trend) unsavedHours() []uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Sorted(maps.Keys(t.unsaved))
}

func (t *Trend) markUnsaved(hour uint32) {
	t.unsaved[hour] = true
	delete(t.unsaved, hour-hours) // which has the same key
}

func (t *Trend) takeHour(hour uint32) storedHour {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.unsaved, hour)
	record := storedHour{Start: time.Unix(int64(hour)*3600, 0).UTC()}
	for minute := range 60 {
		start := record.Start.Add(time.Duration(minute) * time.Minute)
		if p := t.ring[slot(start)]; p != nil && p.Start.Equal(start) {
			record.Minutes = append(record.Minutes, storedMinute{minute, p.Calls, p.Errors, p.durations})
		}
	}
	for tool, calls := range t.tools.in(hour) {
		record.Tools = append(record.Tools, storedTool{tool.Listing, tool.Central, calls})
	}
	for caller, calls := range t.callers.in(hour) {
		record.Callers = append(record.Callers, storedCaller{caller, calls})
	}
	return record
}
