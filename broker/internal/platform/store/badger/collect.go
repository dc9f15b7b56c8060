package badger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	badgerdb "github.com/dgraph-io/badger/v4"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
)

const (
	checkInterval = 2 * time.Second
	// A collection is due at highStaleBytes, or at lowStaleBytes on a nearly full disk or after collectInterval.
	highStaleBytes  = 32 << 20
	lowStaleBytes   = 1 << 20
	collectInterval = 10 * time.Minute
	// pauseFactor keeps collection to a tenth of the time.
	pauseFactor = 9
	// Keys under scratchPrefix exist only within a collection.
	scratchPrefix = store.TransientPrefix
	flushKey      = scratchPrefix + "flush"

	// deleteBatchSize keys fit in one transaction.
	deleteBatchSize = 500
)

// maintain logs the disk's state and reclaims the space of replaced values, which Badger never does by itself.
func (s *database) maintain(ctx context.Context) {
	s.stale.Add(lowStaleBytes)         // what the last process left is not known
	last, _ := MeasureSpace(s.dataDir) // Open has just measured it
	s.logSpaceChange(Space{}, last)
	collected := time.Now()
	for pause := checkInterval; clock.Sleep(ctx, pause); {
		pause = checkInterval
		space, err := MeasureSpace(s.dataDir)
		if err != nil {
			continue // each write reports it
		}
		s.logSpaceChange(last, space)
		// On a disk that something is filling, the space for a compaction could be gone before it ends.
		safe := !space.NearlyFull() || space.Free >= max(space.Least, last.Free-lowStaleBytes)
		last = space
		stale := s.stale.Load()
		full := space.NearlyFull()
		late := time.Since(collected) > collectInterval
		due := stale >= highStaleBytes || stale >= lowStaleBytes && (full || late) || full && late
		// An open dump still needs the old values, so a compaction would pass them over.
		if !due || !safe || s.dumps.Load() > 0 {
			continue
		}
		s.stale.Add(-stale)
		collected = time.Now()
		if err := s.collect(ctx, full); err != nil {
			s.log.Error().Err(err).Msg("cannot reclaim the space of deleted data")
		}
		pause = max(pause, pauseFactor*time.Since(collected))
	}
}

func (s *database) logSpaceChange(last, now Space) {
	if now.NearlyFull() && !last.NearlyFull() {
		s.log.Error().Str("data_dir", s.dataDir).Int64("free_bytes", now.Free).Int64("needed_bytes", now.Threshold).
			Msg("the disk is nearly full; new data is refused until there is room, and calls go on")
	} else if last.NearlyFull() && !now.NearlyFull() {
		s.log.Info().Msg("the disk has room again")
	}
}

// collect reclaims space. Only a thorough collection includes the value log that is being written.
func (s *database) collect(ctx context.Context, thorough bool) (err error) {
	// Badger tries only the log with the most stale bytes. If each had to be half stale, one that
	// never gets there would keep all smaller ones for ever. So their total size has a target instead.
	live := s.liveLogBytes()
	target := live + live/4 + lowStaleBytes
	if thorough {
		target = live + live/32 + lowStaleBytes/2
	}
	logs, largest := diskUse(s.dataDir, ".vlog")
	// With less free space, the filler itself might have to stay.
	if thorough && logs > target && checkSpace(s.dataDir, largest/2+2*valueLogEntries*largeValue, store.Vital) == nil {
		if err := s.rotateValueLog(); err != nil {
			return err
		}
	}
	if err := s.compact(); err != nil {
		return err
	}
	if left, _ := diskUse(s.dataDir, ".vlog"); left <= target {
		return nil
	}
	err = s.preservingDeletes(func() error { return s.shrinkLogs(ctx, target) })
	// Short of the target, a reader may have held the rest, so another try is worth it.
	if left, _ := diskUse(s.dataDir, ".vlog"); left > target && left < logs {
		s.stale.Add(lowStaleBytes)
	}
	return err
}

// shrinkLogs rewrites value logs until they take target bytes, or none is stale enough.
func (s *database) shrinkLogs(ctx context.Context, target int64) error {
	for ctx.Err() == nil {
		logs, largest := diskUse(s.dataDir, ".vlog")
		space, err := MeasureSpace(s.dataDir)
		if err != nil || logs <= target || space.Free < space.Least {
			return err
		}
		// A log's live values are copied before it is removed, so with little free space it must be almost all stale.
		err = s.db.RunValueLogGC(min(max(1-float64(space.Free-space.Least)/float64(largest), 0.02), 0.95))
		if errors.Is(err, badgerdb.ErrNoRewrite) {
			break
		} else if err != nil {
			return err
		}
	}
	return nil
}

// liveLogBytes adds up the values that the value logs must keep. It reads keys only.
func (s *database) liveLogBytes() (size int64) {
	txn := s.db.NewTransaction(false)
	defer txn.Discard()
	it := txn.NewIterator(badgerdb.IteratorOptions{})
	defer it.Close()
	for it.Rewind(); it.Valid(); it.Next() {
		if it.Item().ValueSize() >= largeValue {
			size += it.Item().EstimatedSize()
		}
	}
	return size
}

// rotateValueLog has badger begin a new value log. Its one way to ask for that is to fill the present one.
func (s *database) rotateValueLog() error {
	filler := make([]byte, largeValue)
	forEach := func(change func(txn *badgerdb.Txn, key []byte) error) error {
		return s.db.Update(func(txn *badgerdb.Txn) (err error) {
			for i := range valueLogEntries + 1 {
				err = cmp.Or(err, change(txn, fmt.Append([]byte(scratchPrefix), i)))
			}
			return err
		})
	}
	fill := func(txn *badgerdb.Txn, key []byte) error { return txn.Set(key, filler) }
	return errors.Join(forEach(fill), forEach((*badgerdb.Txn).Delete))
}

// compact lets badger learn which values are stale. It finds that out only when it merges tables, which by itself
// it does after some 40 MiB of keys: on a small broker, never. Dropping a prefix is its one way to ask for a merge.
func (s *database) compact() error {
	s.writing.Lock() // badger fails the writes that arrive during a drop
	err := s.db.Update(func(txn *badgerdb.Txn) error {
		// Tombstones at both ends make every table take part, also one whose old values a reader held last time.
		return errors.Join(txn.Delete([]byte{0}), txn.Delete([]byte{0xff}), txn.Set([]byte(flushKey), nil))
	})
	if err == nil {
		err = s.db.DropPrefix([]byte(flushKey))
	}
	s.writing.Unlock()
	if err != nil {
		return err
	}
	// A large database has further levels, and merging those may copy them all.
	space, err := MeasureSpace(s.dataDir)
	if err != nil || space.Free < flushSpace+space.tables {
		return err
	}
	return s.db.Flatten(1)
}

// preservingDeletes keeps a rewrite of value logs from undoing deletes. Badger also copies a deleted value that no
// merge has removed yet, and puts the copy above the key's tombstone. A merge that reaches the tombstone first drops
// it, and the value is back. So each such key is deleted again: before the rewrite, so that a tombstone lasts through
// it, and after, so that one lies above the copy.
func (s *database) preservingDeletes(rewrite func() error) error {
	pin := s.db.NewTransaction(false) // no merge drops a tombstone that is newer
	defer pin.Discard()
	if err := s.renewTombstones(); err != nil {
		return err
	}
	return errors.Join(rewrite(), s.renewTombstones())
}

// renewTombstones gives a new tombstone to each deleted key that still has a version in a value log.
func (s *database) renewTombstones() error {
	txn := s.db.NewTransaction(false)
	defer txn.Discard()
	it := txn.NewIterator(badgerdb.IteratorOptions{AllVersions: true})
	defer it.Close()
	var batch []string
	var key string
	var deleted bool
	for it.Rewind(); it.Valid(); it.Next() {
		if version := it.Item(); string(version.Key()) != key { // a key's newest comes first
			key = string(version.Key())
			deleted = version.IsDeletedOrExpired()
		} else if deleted && version.ValueSize() >= largeValue {
			batch = append(batch, key)
			deleted = false
		}
		if len(batch) == deleteBatchSize {
			if err := s.deleteAbsent(batch); err != nil {
				return err
			}
			batch = batch[:0]
		}
	}
	return s.deleteAbsent(batch)
}

// deleteAbsent spares a key that has been given a value meanwhile.
func (s *database) deleteAbsent(keys []string) error {
	return s.Update(context.Background(), func(tx store.Tx) (err error) {
		tx.Raise(store.Vital)
		for _, key := range keys {
			if _, lookup := tx.Get(key); errors.Is(lookup, store.ErrNotFound) {
				err = cmp.Or(err, tx.Delete(key))
			}
		}
		return err
	})
}
