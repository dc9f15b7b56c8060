package store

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

	"github.com/dgraph-io/badger/v4"
	"github.com/dgraph-io/badger/v4/options"
	"github.com/gofrs/flock"
	"github.com/rs/zerolog"
)

// These are in every data directory that has been opened.
const (
	LockFile       = "lock"
	DatabaseFolder = "db"
)

const (
	conflictRetries            = 16
	memTableSize, valueLogSize = 8 << 20, 64 << 20
	// A value of largeValue bytes goes to a value log, which holds valueLogEntries at most.
	largeValue, valueLogEntries = 1 << 10, 4096
)

type badgerStore struct {
	db      *badger.DB
	dataDir string
	log     zerolog.Logger
	lock    *flock.Flock
	secret  []byte
	stop    context.CancelFunc
	tending sync.WaitGroup

	writing sync.RWMutex // read-locked by each Update
	// unwritten counts the bytes of commits under way, and stale those replaced since the last collection.
	unwritten, stale atomic.Int64
	dumps            atomic.Int32
}

// Open opens the store in dataDir, or creates it. One process can have it open. Migrate must follow.
func Open(dataDir string, log zerolog.Logger) (_ Store, err error) {
	s := &badgerStore{dataDir: dataDir, log: log}
	if s.lock, err = lockDir(dataDir); err != nil {
		return nil, err
	}
	if _, err = os.Stat(filepath.Join(dataDir, loadingFile)); err == nil {
		err = fmt.Errorf("a restore into %s did not finish; empty the directory, and restore again", dataDir)
	} else {
		s.db, err = openBadger(dataDir, log)
	}
	if err != nil {
		return nil, errors.Join(err, s.lock.Unlock())
	}
	var ctx context.Context
	ctx, s.stop = context.WithCancel(context.Background())
	if s.secret, err = checkFormat(s, dataDir); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	if err := s.deleteAgain(); err != nil { // a crash may have cut a rewrite short
		log.Error().Err(err).Msg("cannot renew the marks of deleted data")
	}
	s.tending.Go(func() { s.tend(ctx) })
	return s, nil
}

func lockDir(dataDir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dataDir, 0o700); err != nil {
		return nil, fmt.Errorf("cannot create the data directory: %w", err)
	}
	lock := flock.New(filepath.Join(dataDir, LockFile))
	if locked, err := lock.TryLock(); err != nil {
		return nil, fmt.Errorf("cannot lock the data directory: %w", err)
	} else if !locked {
		return nil, fmt.Errorf("another nexusd is already running on %s; stop it, or give this one another --data-dir",
			dataDir)
	}
	return lock, nil
}

func openBadger(dataDir string, log zerolog.Logger) (db *badger.DB, err error) {
	dir := filepath.Join(dataDir, DatabaseFolder)
	if err = checkRoom(dataDir, 0, Vital); err == nil {
		err = cmp.Or(os.MkdirAll(dir, 0o700), removeEmptyLogs(dir))
	}
	if err == nil {
		db, err = badger.Open(badgerOptions(dir, log))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open the database in %s: %w", dir, err)
	}
	return db, nil
}

// removeEmptyLogs mends a crash while badger made or removed a log. That leaves an empty file, on which it does not
// open.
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

// badgerOptions trades throughput that a broker does not need for memory. A
// transaction holds 15% of a memtable, counting only values below the threshold:
// enough for a plugin's largest batch twice over, as a migration needs.
func badgerOptions(dir string, log zerolog.Logger) badger.Options {
	return badger.DefaultOptions(dir).
		WithSyncWrites(true).
		WithMemTableSize(memTableSize).WithNumMemtables(2).
		WithCompression(options.None).WithBlockCacheSize(0).
		WithValueLogFileSize(valueLogSize).WithValueLogMaxEntries(valueLogEntries).WithValueThreshold(largeValue).
		WithVerifyValueChecksum(true).
		WithNumCompactors(2).WithNumGoroutines(1).
		WithMetricsEnabled(false).
		WithLogger(badgerLog{log})
}

func (s *badgerStore) View(read func(Tx) error) error {
	return s.db.View(func(txn *badger.Txn) error { return read(&badgerTx{txn: txn}) })
}

func (s *badgerStore) Update(change func(Tx) error) (err error) {
	for range conflictRetries {
		if err = s.tryUpdate(change); !errors.Is(err, badger.ErrConflict) {
			break
		}
	}
	return err
}

func (s *badgerStore) tryUpdate(change func(Tx) error) error {
	s.writing.RLock() // first, since a transaction that waited would keep old values from the compaction
	defer s.writing.RUnlock()
	tx := &badgerTx{txn: s.db.NewTransaction(true)}
	defer tx.txn.Discard()
	err := change(tx)
	size := tx.written + tx.attached
	if err != nil || size == 0 {
		return err
	}
	defer s.unwritten.Add(-size)
	err = checkRoom(s.dataDir, s.unwritten.Add(size), tx.priority())
	if err == nil {
		err = tx.txn.Commit()
	}
	if err == nil {
		s.stale.Add(tx.replaced)
	}
	return err
}

func (s *badgerStore) Dump(fixed func() error, visit func(key string, value []byte) error) error {
	s.dumps.Add(1)
	defer s.dumps.Add(-1)
	return s.View(func(tx Tx) error {
		if err := fixed(); err != nil {
			return err
		}
		return tx.Scan("", "", Ascending, func(key string) (bool, error) {
			value, err := tx.Get(key)
			if err == nil && !strings.HasPrefix(key, scratch) {
				err = visit(key, value)
			}
			return true, err
		})
	})
}

func (s *badgerStore) Key(purpose string) []byte { return Sign(s.secret, purpose) }

func (s *badgerStore) SealingKey() string { return string(s.secret) }

func (s *badgerStore) Close() error {
	s.stop()
	s.tending.Wait()
	if checkRoom(s.dataDir, 0, Vital) != nil { // closing writes a table
		s.log.Warn().Msg("the disk is too full to close the database; nothing is lost, and the next start needs room")
		return s.lock.Unlock()
	}
	return errors.Join(s.db.Close(), s.lock.Unlock())
}

// badgerLog passes on warnings and errors only.
type badgerLog struct{ log zerolog.Logger }

func (l badgerLog) write(level zerolog.Level, format string, args []any) {
	l.log.WithLevel(level).Str("from", "database").Msg(strings.TrimSpace(fmt.Sprintf(format, args...)))
}

func (l badgerLog) Errorf(format string, args ...any)   { l.write(zerolog.ErrorLevel, format, args) }
func (l badgerLog) Warningf(format string, args ...any) { l.write(zerolog.WarnLevel, format, args) }
func (badgerLog) Infof(string, ...any)                  {}
func (badgerLog) Debugf(string, ...any)                 {}
