package store

import (
	"cmp"
	"errors"

	"github.com/dgraph-io/badger/v4"
)

// deletesAtOnce keys fit in one transaction.
const deletesAtOnce = 500

// keepingDeletes keeps a rewrite of value logs from undoing deletes. Badger also copies a deleted value that no merge
// has removed yet, and puts the copy above the mark of its delete. A merge that reaches the mark first drops it, and
// the value is back. So each such key is deleted again: before the rewrite, so that a mark lasts through
// it, and after, so that one lies above the copy.
func (s *badgerStore) keepingDeletes(rewrite func() error) error {
	pin := s.db.NewTransaction(false) // no merge drops a mark that is newer
	defer pin.Discard()
	if err := s.deleteAgain(); err != nil {
		return err
	}
	return errors.Join(rewrite(), s.deleteAgain())
}

// deleteAgain gives a new mark to each deleted key that still has a version in a value log. It reads keys only.
func (s *badgerStore) deleteAgain() error {
	txn := s.db.NewTransaction(false)
	defer txn.Discard()
	it := txn.NewIterator(badger.IteratorOptions{AllVersions: true})
	defer it.Close()
	var batch []string
	key, deleted := "", false
	for it.Rewind(); it.Valid(); it.Next() {
		if version := it.Item(); string(version.Key()) != key { // a key's newest comes first
			key, deleted = string(version.Key()), version.IsDeletedOrExpired()
		} else if deleted && version.ValueSize() >= largeValue {
			batch, deleted = append(batch, key), false
		}
		if len(batch) == deletesAtOnce {
			if err := s.deleteAbsent(batch); err != nil {
				return err
			}
			batch = batch[:0]
		}
	}
	return s.deleteAbsent(batch)
}

// deleteAbsent spares a key that has been given a value meanwhile.
func (s *badgerStore) deleteAbsent(keys []string) error {
	return s.Update(func(tx Tx) (err error) {
		tx.Raise(Vital)
		for _, key := range keys {
			if _, lookup := tx.Get(key); errors.Is(lookup, ErrNotFound) {
				err = cmp.Or(err, tx.Delete(key))
			}
		}
		return err
	})
}
