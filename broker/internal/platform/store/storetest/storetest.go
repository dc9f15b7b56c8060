// Package storetest holds the contract of a store, and gives tests a temporary one.
package storetest

import (
	"errors"
	"path/filepath"
	"testing"

	badgerdb "github.com/dgraph-io/badger/v4"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
)

// New returns an empty store that is closed with the test.
func New(tb testing.TB) store.Store {
	tb.Helper()
	s, err := badger.Open(tb.TempDir(), zerolog.Nop())
	check(tb, err)
	tb.Cleanup(func() { check(tb, s.Close()) })
	return s
}

func check(tb testing.TB, errs ...error) {
	tb.Helper()
	if err := errors.Join(errs...); err != nil {
		tb.Fatal(err)
	}
}

// Transactions returns what each transaction of a closed store wrote, with no value for a delete.
// The store must be too young to have been compacted.
func Transactions(dataDir string) (map[uint64]map[string][]byte, error) {
	db, err := badgerdb.Open(badgerdb.DefaultOptions(filepath.Join(dataDir, badger.DatabaseFolder)).WithLogger(nil))
	if err != nil {
		return nil, err
	}
	byVersion := map[uint64]map[string][]byte{}
	err = db.View(func(txn *badgerdb.Txn) (err error) {
		it := txn.NewIterator(badgerdb.IteratorOptions{AllVersions: true})
		defer it.Close()
		for it.Rewind(); it.Valid() && err == nil; it.Next() {
			item := it.Item()
			if byVersion[item.Version()] == nil {
				byVersion[item.Version()] = map[string][]byte{}
			}
			byVersion[item.Version()][string(item.Key())], err = item.ValueCopy(nil)
		}
		return err
	})
	return byVersion, errors.Join(err, db.Close())
}
