package badger

import (
	"cmp"
	"context"
	"errors"

	badgerdb "github.com/dgraph-io/badger/v4"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

// deleteBatchSize keys fit in one transaction.
const deleteBatchSize = 500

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
