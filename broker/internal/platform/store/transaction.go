package store

import (
	"errors"
	"fmt"

	"github.com/dgraph-io/badger/v4"
)

// badgerTx is a Tx that counts what it will do to the disk.
type badgerTx struct {
	txn *badger.Txn
	cost
}

func (tx *badgerTx) Get(key string) ([]byte, error) {
	// Badger gives a value that it cannot read as an empty one. If a collection has just moved it, a second look finds
	// it.
	for range 2 {
		item, err := tx.txn.Get([]byte(key))
		if errors.Is(err, badger.ErrKeyNotFound) {
			return nil, ErrNotFound
		}
		if err != nil {
			return nil, err
		}
		if value, err := item.ValueCopy(nil); err != nil || len(value) > 0 || item.ValueSize() == 0 {
			return value, err
		}
	}
	return nil, fmt.Errorf("the record %q is damaged on disk; restore a backup", key)
}

func (tx *badgerTx) Set(key string, value []byte) error {
	if !tx.replace(key, len(value)) {
		tx.added++
	}
	return tx.txn.Set([]byte(key), value)
}

func (tx *badgerTx) Delete(key string) error {
	if tx.replace(key, 0) {
		tx.deleted++
	}
	return tx.txn.Delete([]byte(key))
}

// replace counts a write, and reports whether the key had a value.
func (tx *badgerTx) replace(key string, size int) bool {
	tx.written += int64(len(key) + size)
	old, err := tx.txn.Get([]byte(key))
	if err == nil {
		tx.replaced += old.EstimatedSize()
	}
	return err == nil
}

func (tx *badgerTx) Raise(priority Priority) { tx.raised = priority }

func (tx *badgerTx) Cap(priority Priority) { tx.capped = &priority }

func (tx *badgerTx) Attach(key string, value []byte) error {
	tx.attached += int64(len(key) + len(value))
	return tx.txn.Set([]byte(key), value)
}

func (tx *badgerTx) Scan(prefix, after string, order Order, visit func(string) (bool, error)) error {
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
