package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dgraph-io/badger/v4"

	"github.com/nexusd/nexusd/internal/clock"
)

const (
	lookEvery = 2 * time.Second
	// muchStale bytes are collected at once. So are someStale on a nearly full disk, and otherwise after collectEvery.
	muchStale, someStale = 32 << 20, 1 << 20
	collectEvery         = 10 * time.Minute
	// restFactor keeps collection to a tenth of the time.
	restFactor = 9
	// Keys under scratch exist only within a collection.
	scratch  = "~"
	flushKey = scratch + "flush"
)

// tend reports on the disk, and gives it back the space of replaced values, which badger never does unasked.
func (s *badgerStore) tend(ctx context.Context) {
	s.stale.Add(someStale)     // what the last process left is not known
	last, _ := Room(s.dataDir) // Open has just measured it
	s.report(Space{}, last)
	collected := time.Now()
	for pause := lookEvery; clock.Sleep(ctx, pause); {
		pause = lookEvery
		space, err := Room(s.dataDir)
		if err != nil {
			continue // each write reports it
		}
		s.report(last, space)
		// On a disk that something is filling, the room for a compaction could be gone before it ends.
		safe := !space.NearlyFull() || space.Free >= max(space.Least, last.Free-someStale)
		last = space
		stale, full, late := s.stale.Load(), space.NearlyFull(), time.Since(collected) > collectEvery
		due := stale >= muchStale || stale >= someStale && (full || late) || full && late
		// An open dump still needs the old values, so a compaction would pass them over.
		if !due || !safe || s.dumps.Load() > 0 {
			continue
		}
		s.stale.Add(-stale)
		collected = time.Now()
		if err := s.collect(ctx, full); err != nil {
			s.log.Error().Err(err).Msg("cannot reclaim the space of deleted data")
		}
		pause = max(pause, restFactor*time.Since(collected))
	}
}

func (s *badgerStore) report(last, now Space) {
	if now.NearlyFull() && !last.NearlyFull() {
		s.log.Error().Str("data_dir", s.dataDir).Int64("free_bytes", now.Free).Int64("needed_bytes", now.Threshold).
			Msg("the disk is nearly full; new data is refused until there is room, and calls go on")
	} else if last.NearlyFull() && !now.NearlyFull() {
		s.log.Info().Msg("the disk has room again")
	}
}

// collect leaves out the value log that is being written, unless it is to be thorough.
func (s *badgerStore) collect(ctx context.Context, thorough bool) (err error) {
	// Badger tries only the log with the most stale bytes. If each had to be half stale, one that
	// never gets there would keep all smaller ones for ever. So the whole is given a target instead.
	live := s.liveLogBytes()
	target := live + live/4 + someStale
	if thorough {
		target = live + live/32 + someStale/2
	}
	logs, largest := diskUse(s.dataDir, ".vlog")
	// With less room, the filler itself might have to stay.
	if thorough && logs > target && checkRoom(s.dataDir, largest/2+2*valueLogEntries*largeValue, Vital) == nil {
		err = s.endLog()
	}
	if err == nil {
		err = s.compact()
	}
	if err != nil {
		return err
	}
	if left, _ := diskUse(s.dataDir, ".vlog"); left <= target {
		return nil
	}
	err = s.keepingDeletes(func() error { return s.shrinkLogs(ctx, target) })
	// Short of the target, a reader may have held the rest, so another try is worth it.
	if left, _ := diskUse(s.dataDir, ".vlog"); left > target && left < logs {
		s.stale.Add(someStale)
	}
	return err
}

// shrinkLogs rewrites value logs until they take target bytes, or none is stale enough.
func (s *badgerStore) shrinkLogs(ctx context.Context, target int64) error {
	for ctx.Err() == nil {
		logs, largest := diskUse(s.dataDir, ".vlog")
		space, err := Room(s.dataDir)
		if err != nil || logs <= target || space.Free < space.Least {
			return err
		}
		// A log's live values are copied before it is removed, so with little room it must be almost all stale.
		err = s.db.RunValueLogGC(min(max(1-float64(space.Free-space.Least)/float64(largest), 0.02), 0.95))
		if errors.Is(err, badger.ErrNoRewrite) {
			break
		} else if err != nil {
			return err
		}
	}
	return nil
}

// liveLogBytes reads keys only.
func (s *badgerStore) liveLogBytes() (size int64) {
	txn := s.db.NewTransaction(false)
	defer txn.Discard()
	it := txn.NewIterator(badger.IteratorOptions{})
	defer it.Close()
	for it.Rewind(); it.Valid(); it.Next() {
		if it.Item().ValueSize() >= largeValue {
			size += it.Item().EstimatedSize()
		}
	}
	return size
}

// endLog has badger begin a new value log. Its one way to ask for that is to fill the present one.
func (s *badgerStore) endLog() error {
	filler := make([]byte, largeValue)
	forEach := func(change func(txn *badger.Txn, key []byte) error) error {
		return s.db.Update(func(txn *badger.Txn) (err error) {
			for i := range valueLogEntries + 1 {
				err = cmp.Or(err, change(txn, fmt.Append([]byte(scratch), i)))
			}
			return err
		})
	}
	return errors.Join(forEach(func(txn *badger.Txn, key []byte) error {
		return txn.Set(key, filler)
	}), forEach((*badger.Txn).Delete))
}

// compact lets badger learn which values are stale. It finds that out only when it merges tables, which by itself
// it does after some 40 MiB of keys: on a small broker, never. Dropping a prefix is its one way to ask for a merge.
func (s *badgerStore) compact() error {
	s.writing.Lock() // badger fails the writes that arrive during a drop
	err := s.db.Update(func(txn *badger.Txn) error {
		// Marks at both ends make every table take part, also one whose old values a reader held last time.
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
	space, err := Room(s.dataDir)
	if err != nil || space.Free < flushRoom+space.tables {
		return err
	}
	return s.db.Flatten(1)
}
