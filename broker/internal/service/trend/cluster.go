package trend

import (
	"context"
	"errors"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	// The sum of all brokers is read again when it is maxAge old, unless the database has been silent for maxLag.
	maxAge = 250 * time.Millisecond
	maxLag = 2 * time.Second
)

const askToSave cluster.Method[struct{}, struct{}] = "trend/save"

// Join is Open for a broker that may be one of several. Such a broker holds only the counts that it has yet to add to
// the store's, and whoever reads has all of them do that first.
func Join(s store.Store, c *cluster.Cluster, log zerolog.Logger) *Trend {
	if c == nil {
		return Open(s, log)
	}
	t := New()
	t.store, t.cluster, t.log, t.sum = s, c, log, New()
	askToSave.Handle(c, func(context.Context, struct{}) (struct{}, error) {
		t.Save()
		return struct{}{}, nil
	})
	return t
}

// whole returns the counts of all brokers.
func (t *Trend) whole() *Trend {
	if t.cluster == nil {
		return t
	}
	t.summing.Lock()
	defer t.summing.Unlock()
	if time.Since(t.summed) > maxAge && t.cluster.Lag() < maxLag {
		askToSave.Gather(context.Background(), t.cluster, struct{}{})
		t.Save()
		if sum := New(); sum.load(t.store) == nil {
			t.sum = sum
		}
		t.summed = time.Now()
	}
	return t.sum
}

// addToStore moves this broker's counts into the store.
func (t *Trend) addToStore() (err error) {
	taken := New()
	t.mu.Lock()
	t.counts, taken.counts = taken.counts, t.counts
	t.mu.Unlock()
	for _, hour := range taken.unsavedHours() {
		record := taken.takeHour(hour)
		if err == nil {
			err = t.store.Update(context.Background(), func(tx store.Tx) error { return addHour(tx, record) })
		}
		if err != nil {
			t.mu.Lock()
			t.add(record)
			t.markUnsaved(hour)
			t.mu.Unlock()
		}
	}
	return err
}

func addHour(tx store.Tx, added storedHour) error {
	hour, sum := hourOf(added.Start), New()
	stored, err := store.GetJSON[storedHour](tx, keyOf(hour))
	if err != nil && !errors.Is(err, store.ErrNotFound) || stored.Start.After(added.Start) {
		return err
	}
	if stored.Start.Equal(added.Start) {
		sum.add(stored)
	}
	sum.add(added)
	return store.SetJSON(tx, keyOf(hour), sum.takeHour(hour))
}
