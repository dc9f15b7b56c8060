// Package storetest lets tests see what a Store does not show.
package storetest

import (
	"errors"
	"path/filepath"

	"github.com/dgraph-io/badger/v4"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

// Transactions returns what each transaction of a closed store wrote, with no value for a delete.
// The store must be too young to have been compacted.
func Transactions(dataDir string) (map[uint64]map[string][]byte, error) {
	db, err := badger.Open(badger.DefaultOptions(filepath.Join(dataDir, store.DatabaseFolder)).WithLogger(nil))
	if err != nil {
		return nil, err
	}
	byVersion := map[uint64]map[string][]byte{}
	err = db.View(func(txn *badger.Txn) (err error) {
		it := txn.NewIterator(badger.IteratorOptions{AllVersions: true})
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
