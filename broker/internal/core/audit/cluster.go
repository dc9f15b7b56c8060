package audit

import (
	"context"
	"errors"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
)

// Brokers add batches under their own clocks, and do not wait for each other. A batch could thus land before one that a
// reader has seen, so a reader first raises the floor, below which nobody adds any more.
const floorKey = store.TransientPrefix + "audit/floor"

const (
	// A broker of a cluster keeps maxWaiting records of any holders while it cannot write. Past that, holders share
	// room for twice maxQueued more.
	maxWaiting = 100_000
	// clusterInterval is the pause between two prunings, and before a failed write is tried again.
	clusterInterval = time.Second
)

const askToFlush cluster.Method[struct{}, struct{}] = "audit/flush"

// join starts what only a broker of a cluster does.
func (l *Log) join() error {
	askToFlush.Handle(l.cluster, func(context.Context, struct{}) (struct{}, error) {
		l.flush()
		return struct{}{}, nil
	})
	if err := l.takeUpLeftovers(); err != nil {
		return err
	}
	var ctx context.Context
	ctx, l.stopPruning = context.WithCancel(context.Background())
	l.pruning.Go(func() { l.cluster.Lead(ctx, "audit", l.keepPruning) })
	return nil
}

func readFloor(tx store.Tx) (int64, error) {
	floor, err := store.GetJSON[int64](tx, floorKey)
	if errors.Is(err, store.ErrNotFound) {
		return 0, nil
	}
	return floor, err
}

// freeTime returns the first time from at on that is above the floor, and that no batch has.
func freeTime(tx store.Tx, at int64) (int64, error) {
	floor, err := readFloor(tx)
	at = max(at, floor+1)
	for taken := true; taken && err == nil; {
		taken = false
		err = tx.ScanKeys(batchKey(at), "", store.Ascending, func(string) (bool, error) {
			at, taken = at+1, true
			return false, nil
		})
	}
	return at, err
}

// raiseFloor returns a time up to which the log is complete, and which is past all that has been written.
func (l *Log) raiseFloor(ctx context.Context) (int64, error) {
	var floor, newest int64
	err := l.store.View(ctx, func(tx store.Tx) (err error) {
		if floor, err = readFloor(tx); err != nil {
			return err
		}
		return tx.ScanKeys(prefix, "", store.Descending, func(key string) (bool, error) {
			newest = parseKey(key).at
			return false, nil
		})
	})
	if err != nil || newest <= floor {
		return floor, err
	}
	return newest, l.store.Update(ctx, func(tx store.Tx) error {
		if floor, err := readFloor(tx); err != nil || floor >= newest {
			return err
		}
		return store.SetJSON(tx, floorKey, newest)
	})
}

// keepPruning applies the retention for all brokers. Only the holder of the lease deletes, so its counts stay right.
func (l *Log) keepPruning(ctx context.Context) {
	u := newUsage(l.usage.Retention)
	for failing := false; clock.Sleep(ctx, clusterInterval); {
		floor, err := l.raiseFloor(ctx)
		if err == nil && floor > u.until {
			err = u.countUntil(ctx, l.store, floor)
		}
		if err == nil {
			if err = u.prune(ctx, l.store); err != nil { // it is not known what was deleted
				u = newUsage(u.Retention)
			}
		}
		if err != nil && !failing && ctx.Err() == nil {
			l.log.Error().Err(err).Msg("cannot delete old audit records")
		}
		failing = err != nil
	}
}

// admit says whether a broker of a cluster has room for a record. It needs l.mu.
func (l *Log) admit(e *entry) bool {
	if len(l.queued)+l.taken < maxWaiting || l.overflow.Take(maxQueued, e.holder(), 1) {
		return true
	}
	l.dropped++
	return false
}

// doubt is a batch of the first queued records that the database may have taken without saying so.
type doubt struct {
	Key   string `json:"key"`
	Count int    `json:"count"`
}

// skipWritten leaves out the entries that a write which seemed to fail has stored after all.
func (l *Log) skipWritten(entries []entry) ([]entry, error) {
	if l.doubt.Count == 0 {
		return entries, nil
	}
	err := l.store.View(context.Background(), func(tx store.Tx) error {
		return tx.ScanKeys(l.doubt.Key, "", store.Ascending, func(string) (bool, error) {
			entries, l.doubt = entries[l.doubt.Count:], doubt{}
			return false, nil
		})
	})
	if err == nil {
		l.doubt = doubt{}
	}
	return entries, err
}
