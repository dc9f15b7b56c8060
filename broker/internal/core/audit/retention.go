package audit

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fair"
)

const (
	pruneInterval  = time.Hour
	pruneBatchSize = 1_000

	// ManagementBytes is the least space that a broker gives management records.
	ManagementBytes = 256 << 20
)

// Retention bounds the log. A holder's oldest records go first.
type Retention struct {
	Age time.Duration
	// Bytes is the fair limit that credentials share, and ManagementBytes is for management records alone.
	Bytes, ManagementBytes int64
}

// usage counts what each holder has stored.
type usage struct {
	Retention
	activity   fair.Usage
	management int64
	// oldest is, for each holder, a time before which it has no chunk.
	oldest map[string]int64
	// start is a time before which nobody has a chunk, and until that of the newest chunk that has been counted.
	start, until int64
}

func newUsage(retention Retention) usage {
	return usage{Retention: retention, oldest: map[string]int64{}}
}

// countUntil adds the chunks that follow those it has, up to a time. After a failure it has none.
func (u *usage) countUntil(ctx context.Context, s store.Store, limit int64) error {
	err := s.View(ctx, func(tx store.Tx) error {
		return tx.ScanKeys(prefix, batchKey(u.until+1), store.Ascending, func(key string) (bool, error) {
			c := parseKey(key)
			if c.at <= limit {
				u.add(c)
			}
			return c.at <= limit, nil
		})
	})
	if err != nil {
		*u = newUsage(u.Retention)
	}
	return err
}

func (u *usage) add(c chunk) {
	if _, known := u.oldest[c.holder]; !known {
		u.oldest[c.holder] = c.at
	}
	u.until = c.at
	u.count(c.holder, c.size)
}

// remove takes a holder's oldest chunk.
func (u *usage) remove(c chunk) {
	u.oldest[c.holder] = c.at + 1
	if u.count(c.holder, -c.size) == 0 {
		delete(u.oldest, c.holder)
	}
}

func (u *usage) count(holder string, size int64) (held int64) {
	if holder == management {
		u.management += size
		return u.management
	}
	u.activity.Add(holder, size)
	return u.activity.Held(holder)
}

// expired returns up to pruneBatchSize chunks that are past the age.
func (u *usage) expired(tx store.Tx) (chunks []chunk, err error) {
	limit := min(time.Now().Add(-u.Age).UnixNano(), u.until+1)
	if limit <= u.start {
		return nil, nil
	}
	// A store may have to step over each key that was deleted lately, so a scan begins at the last one's first key.
	first := u.until + 1
	err = tx.ScanKeys(prefix, batchKey(u.start), store.Ascending, func(key string) (bool, error) {
		c := parseKey(key)
		if first = min(first, c.at); c.at < limit {
			chunks = append(chunks, c)
		}
		return c.at < limit && len(chunks) < pruneBatchSize, nil
	})
	if err == nil {
		u.start = first
	}
	return chunks, err
}

// overQuota returns up to pruneBatchSize of the oldest chunks of the holders that have too much.
func (u *usage) overQuota(tx store.Tx) (chunks []chunk, err error) {
	excess := u.activity.Excess(u.Bytes)
	excess[management] = u.management - u.ManagementBytes
	taken := map[string]int64{} // the time of each holder's last chunk in chunks
	byOldest := func(a, b string) int { return cmp.Compare(u.oldest[a], u.oldest[b]) }
	for _, holder := range slices.SortedFunc(maps.Keys(excess), byOldest) {
		if err != nil || excess[holder] <= 0 || len(chunks) == pruneBatchSize {
			continue
		}
		// On its way the scan serves the holders that come later, which then need none of their own.
		err = tx.ScanKeys(prefix, batchKey(u.oldest[holder]), store.Ascending, func(key string) (bool, error) {
			c := parseKey(key)
			if c.at > u.until {
				return false, nil
			}
			if excess[c.holder] > 0 && c.at > taken[c.holder] {
				chunks = append(chunks, c)
				taken[c.holder] = c.at
				excess[c.holder] -= c.size
			}
			return excess[holder] > 0 && len(chunks) < pruneBatchSize, nil
		})
	}
	return chunks, err
}

// prune is for a single broker. A cluster has keepPruning.
func (l *Log) prune() {
	if l.cluster != nil {
		return
	}
	if err := l.usage.prune(context.Background(), l.store); err != nil {
		l.log.Error().Err(err).Msg("cannot delete old audit records")
	}
}

func (u *usage) prune(ctx context.Context, s store.Store) error {
	return cmp.Or(u.deleteAll(ctx, s, u.expired), u.deleteAll(ctx, s, u.overQuota))
}

func (u *usage) deleteAll(ctx context.Context, s store.Store, find func(store.Tx) ([]chunk, error)) error {
	for {
		var chunks []chunk
		// A scan in the deleting transaction would conflict with other brokers' new batches.
		err := s.View(ctx, func(tx store.Tx) (err error) {
			chunks, err = find(tx)
			return err
		})
		if err != nil || len(chunks) == 0 {
			return err
		}
		err = s.Update(ctx, func(tx store.Tx) (err error) {
			for _, c := range chunks {
				err = cmp.Or(err, tx.Delete(c.key()))
			}
			return err
		})
		if err != nil {
			return err
		}
		for _, c := range chunks {
			u.remove(c)
		}
		if len(chunks) < pruneBatchSize {
			return nil
		}
	}
}
