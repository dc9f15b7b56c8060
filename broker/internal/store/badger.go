package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/dgraph-io/badger/v4"
	"github.com/dgraph-io/badger/v4/options"
	"github.com/gofrs/flock"
	"github.com/rs/zerolog"
)

// LockFile is in every data directory that has been opened.
const LockFile = "lock"

const (
	conflictRetries = 16
	collectEvery    = 10 * time.Minute
)

type badgerStore struct {
	db        *badger.DB
	lock      *flock.Flock
	secret    []byte
	stop      context.CancelFunc
	collector sync.WaitGroup
}

// Open opens the store in dataDir, or creates it. One process can have it open.
func Open(dataDir string, log zerolog.Logger) (_ Store, err error) {
	dbDir := filepath.Join(dataDir, "db")
	if err := os.MkdirAll(dbDir, 0o700); err != nil {
		return nil, fmt.Errorf("cannot create the data directory: %w", err)
	}
	s := &badgerStore{lock: flock.New(filepath.Join(dataDir, LockFile))}
	if locked, err := s.lock.TryLock(); err != nil {
		return nil, fmt.Errorf("cannot lock the data directory: %w", err)
	} else if !locked {
		return nil, fmt.Errorf("another nexusd is already running on %s; stop it, or give this one another --data-dir", dataDir)
	}
	if s.db, err = badger.Open(badgerOptions(dbDir, log)); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot open the database in %s: %w", dbDir, err), s.lock.Unlock())
	}
	var ctx context.Context
	ctx, s.stop = context.WithCancel(context.Background())
	if s.secret, err = checkFormat(s, dataDir); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	s.collector.Go(func() { s.collect(ctx) })
	return s, nil
}

// badgerOptions trades throughput that a broker does not need for memory. A
// transaction holds 15% of a memtable, counting only values below the threshold:
// enough for a plugin's largest batch twice over, as a migration needs.
func badgerOptions(dir string, log zerolog.Logger) badger.Options {
	return badger.DefaultOptions(dir).
		WithSyncWrites(true).
		WithMemTableSize(8 << 20).WithNumMemtables(2).
		WithCompression(options.None).WithBlockCacheSize(0).
		WithValueLogFileSize(64 << 20).WithValueThreshold(1 << 10).
		WithNumCompactors(2).WithNumGoroutines(1).
		WithMetricsEnabled(false).
		WithLogger(badgerLog{log})
}

// collect reclaims the space of large deleted values, which badger never does unasked.
func (s *badgerStore) collect(ctx context.Context) {
	for {
		select {
		case <-time.After(collectEvery):
		case <-ctx.Done():
			return
		}
		for ctx.Err() == nil {
			if s.db.RunValueLogGC(0.5) != nil {
				break // nothing is left to rewrite
			}
		}
	}
}

func (s *badgerStore) View(read func(Tx) error) error {
	return s.db.View(func(txn *badger.Txn) error { return read(badgerTx{txn}) })
}

func (s *badgerStore) Update(change func(Tx) error) (err error) {
	for range conflictRetries {
		err = s.db.Update(func(txn *badger.Txn) error { return change(badgerTx{txn}) })
		if !errors.Is(err, badger.ErrConflict) {
			break
		}
	}
	return err
}

func (s *badgerStore) Key(purpose string) []byte { return Sign(s.secret, purpose) }

func (s *badgerStore) Close() error {
	s.stop()
	s.collector.Wait()
	return errors.Join(s.db.Close(), s.lock.Unlock())
}

type badgerTx struct{ txn *badger.Txn }

func (tx badgerTx) Get(key string) ([]byte, error) {
	item, err := tx.txn.Get([]byte(key))
	if errors.Is(err, badger.ErrKeyNotFound) {
		return nil, ErrNotFound
	}
	if err != nil {
		return nil, err
	}
	return item.ValueCopy(nil)
}

func (tx badgerTx) Set(key string, value []byte) error { return tx.txn.Set([]byte(key), value) }

func (tx badgerTx) Delete(key string) error { return tx.txn.Delete([]byte(key)) }

func (tx badgerTx) Scan(prefix, after string, order Order, visit func(string) (bool, error)) error {
	it := tx.txn.NewIterator(badger.IteratorOptions{Prefix: []byte(prefix), Reverse: order == Descending})
	defer it.Close()
	start := prefix
	if order == Descending {
		start += "\xff" // no UTF-8 key sorts after this
	}
	if after != "" && after < start == (order == Descending) {
		start = after
	}
	for it.Seek([]byte(start)); it.Valid(); it.Next() {
		key := string(it.Item().Key())
		if key == after {
			continue
		}
		if more, err := visit(key); err != nil || !more {
			return err
		}
	}
	return nil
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
