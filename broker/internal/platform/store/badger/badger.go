// Package badger keeps a store in a data directory, with the Badger database. It also keeps that directory's disk
// from filling up.
package badger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	badgerdb "github.com/dgraph-io/badger/v4"
	"github.com/dgraph-io/badger/v4/options"
	"github.com/gofrs/flock"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/datadir"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	conflictRetries = 16
	memTableSize    = 8 << 20
	valueLogSize    = 64 << 20
	// A value of largeValue bytes goes to a value log, which holds valueLogEntries at most.
	largeValue      = 1 << 10
	valueLogEntries = 4096
)

// database implements store.Store.
type database struct {
	db          *badgerdb.DB
	dataDir     string
	log         zerolog.Logger
	lock        *flock.Flock
	keys        keyring.Keyring
	stop        context.CancelFunc
	maintenance sync.WaitGroup

	writing sync.RWMutex // read-locked by each Update
	// unwritten counts the bytes of commits under way, and stale those replaced since the last collection.
	unwritten, stale atomic.Int64
	dumps            atomic.Int32
}

// Open opens the store in dataDir, or creates it. One process can have it open. store.Migrate must follow.
func Open(dataDir string, log zerolog.Logger) (_ store.Store, err error) {
	s := &database{dataDir: dataDir, log: log}
	if s.lock, err = datadir.Lock(dataDir); err != nil {
		return nil, err
	}
	if _, err = os.Stat(filepath.Join(dataDir, loadingFile)); err == nil {
		err = fmt.Errorf("a restore into %s did not finish; empty the directory, and restore again", dataDir)
	} else if err = datadir.CheckNotMember(dataDir); err == nil {
		s.db, err = openBadger(dataDir, log)
	}
	if err != nil {
		return nil, errors.Join(err, s.lock.Unlock())
	}
	var ctx context.Context
	ctx, s.stop = context.WithCancel(context.Background())
	if s.keys, err = store.Init(ctx, s, dataDir, filepath.Join(dataDir, keyring.File)); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	if err := s.renewTombstones(); err != nil { // a crash may have cut a rewrite short
		log.Error().Err(err).Msg("cannot renew the marks of deleted data")
	}
	s.maintenance.Go(func() { s.maintain(ctx) })
	return s, nil
}

func openBadger(dataDir string, log zerolog.Logger) (db *badgerdb.DB, err error) {
	dir := filepath.Join(dataDir, datadir.DatabaseFolder)
	if err = checkSpace(dataDir, 0, store.Vital); err == nil {
		err = cmp.Or(os.MkdirAll(dir, 0o700), removeEmptyLogs(dir))
	}
	if err == nil {
		db, err = badgerdb.Open(badgerOptions(dir, log))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open the database in %s: %w", dir, err)
	}
	return db, nil
}

// removeEmptyLogs removes the empty files that a crash can leave, with which Badger does not open.
func removeEmptyLogs(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		kind := filepath.Ext(entry.Name())
		if info, _ := entry.Info(); info != nil && info.Size() == 0 && (kind == ".mem" || kind == ".vlog") {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

// badgerOptions trades throughput that a broker does not need for memory. A transaction holds 15% of a memtable,
// counting only values below the threshold: enough for a plugin's largest batch twice over, as a migration needs.
func badgerOptions(dir string, log zerolog.Logger) badgerdb.Options {
	return badgerdb.DefaultOptions(dir).
		WithSyncWrites(true).
		WithMemTableSize(memTableSize).WithNumMemtables(2).
		WithCompression(options.None).WithBlockCacheSize(0).
		WithValueLogFileSize(valueLogSize).WithValueLogMaxEntries(valueLogEntries).WithValueThreshold(largeValue).
		WithVerifyValueChecksum(true).
		WithNumCompactors(2).WithNumGoroutines(1).
		WithMetricsEnabled(false).
		// datadir.Lock guards the directory. Badger frees its own lock by closing the file, so a child process that
		// is being started at that moment would keep the lock until its exec.
		WithBypassLockGuard(true).
		WithLogger(logAdapter{log})
}

func (s *database) View(ctx context.Context, read func(store.Tx) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return s.db.View(func(txn *badgerdb.Txn) error { return read(&transaction{ctx: ctx, txn: txn, isView: true}) })
}

func (s *database) Update(ctx context.Context, change func(store.Tx) error) (err error) {
	for range conflictRetries {
		if err = s.tryUpdate(ctx, change); !errors.Is(err, badgerdb.ErrConflict) {
			break
		}
	}
	return err
}

func (s *database) tryUpdate(ctx context.Context, change func(store.Tx) error) error {
	s.writing.RLock() // first, since a transaction that waited would keep old values from the compaction
	defer s.writing.RUnlock()
	tx := &transaction{ctx: ctx, txn: s.db.NewTransaction(true), cost: cost{capped: store.Vital}}
	defer tx.txn.Discard()
	err := cmp.Or(change(tx), ctx.Err())
	size := tx.written + tx.attached
	if err != nil || size == 0 {
		return err
	}
	defer s.unwritten.Add(-size)
	if err := checkSpace(s.dataDir, s.unwritten.Add(size), min(tx.priority(), tx.capped)); err != nil {
		return err
	}
	if err := tx.txn.Commit(); err != nil {
		return err
	}
	s.stale.Add(tx.replaced)
	return nil
}

// Follow only loads, since no other process has the directory open.
func (s *database) Follow(f store.Follower) error {
	if f.Load == nil {
		return nil
	}
	return s.View(context.Background(), f.Load)
}

func (s *database) Change(change func() error) error { return change() }

func (s *database) Dump(ctx context.Context, taken func() error, visit func(key string, value []byte) error) error {
	s.dumps.Add(1)
	defer s.dumps.Add(-1)
	return s.View(ctx, func(tx store.Tx) error {
		if err := taken(); err != nil {
			return err
		}
		return tx.Scan("", "", store.Ascending, func(key string, value []byte) (bool, error) {
			if strings.HasPrefix(key, scratchPrefix) {
				return true, nil
			}
			return true, visit(key, value)
		})
	})
}

func (s *database) Keyring() keyring.Keyring { return s.keys }

func (s *database) Close() error {
	s.stop()
	s.maintenance.Wait()
	if checkSpace(s.dataDir, 0, store.Vital) != nil { // closing writes a table
		s.log.Warn().Msg("the disk is too full to close the database; nothing is lost, and the next start needs room")
		return s.lock.Unlock()
	}
	return errors.Join(s.db.Close(), s.lock.Unlock())
}

// logAdapter passes on warnings and errors only.
type logAdapter struct{ log zerolog.Logger }

func (l logAdapter) write(level zerolog.Level, format string, args []any) {
	l.log.WithLevel(level).Str("from", "database").Msg(strings.TrimSpace(fmt.Sprintf(format, args...)))
}

func (l logAdapter) Errorf(format string, args ...any)   { l.write(zerolog.ErrorLevel, format, args) }
func (l logAdapter) Warningf(format string, args ...any) { l.write(zerolog.WarnLevel, format, args) }
func (logAdapter) Infof(string, ...any)                  {}
func (logAdapter) Debugf(string, ...any)                 {}
