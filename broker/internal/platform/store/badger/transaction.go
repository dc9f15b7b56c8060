package badger

import (
	"context"
	"errors"
	"fmt"

	badgerdb "github.com/dgraph-io/badger/v4"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

// transaction implements store.Tx.
type transaction struct {
	ctx    context.Context
	txn    *badgerdb.Txn
	isView bool
	cost
}

func (tx *transaction) Get(key string) ([]byte, error) {
	// Badger returns a value that it cannot read as empty. If a collection has just moved it, a second try finds it.
	for range 2 {
		item, err := tx.txn.Get([]byte(key))
		if errors.Is(err, badgerdb.ErrKeyNotFound) {
			return nil, store.ErrNotFound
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

func (*transaction) Prefetch([]string) {}

func (tx *transaction) Set(key string, value []byte) error {
	if !tx.replace(key, len(value)) {
		tx.added++
	}
	return tx.txn.Set([]byte(key), value)
}

func (tx *transaction) Delete(key string) error {
	if tx.replace(key, 0) {
		tx.deleted++
	}
	return tx.txn.Delete([]byte(key))
}

// replace counts a write, and reports whether the key had a value.
func (tx *transaction) replace(key string, size int) bool {
	tx.written += int64(len(key) + size)
	old, err := tx.txn.Get([]byte(key))
	if err == nil {
		tx.replaced += old.EstimatedSize()
	}
	return err == nil
}

func (tx *transaction) Raise(priority store.Priority) { tx.raised = priority }

func (tx *transaction) Cap(priority store.Priority) { tx.capped = priority }

func (tx *transaction) Attach(key string, value []byte) error {
	tx.attached += int64(len(key) + len(value))
	return tx.txn.Set([]byte(key), value)
}

func (tx *transaction) Scan(prefix, after string, order store.Order, visit func(string, []byte) (bool, error)) error {
	return tx.scan(prefix, after, order, func(key string, item *badgerdb.Item) (_ bool, err error) {
		var value []byte
		if tx.isView { // elsewhere, visit may have changed the key since the scan began
			value, err = item.ValueCopy(nil)
		}
		if err == nil && len(value) == 0 {
			value, err = tx.Get(key)
		}
		if err != nil {
			return false, err
		}
		return visit(key, value)
	})
}

func (tx *transaction) ScanKeys(prefix, after string, order store.Order, visit func(string) (bool, error)) error {
	return tx.scan(prefix, after, order, func(key string, _ *badgerdb.Item) (bool, error) { return visit(key) })
}

func (tx *transaction) scan(
	prefix, after string, order store.Order, visit func(string, *badgerdb.Item) (bool, error),
) error {
	it := tx.txn.NewIterator(badgerdb.IteratorOptions{Prefix: []byte(prefix), Reverse: order == store.Descending})
	defer it.Close()
	start := prefix
	if order == store.Descending {
		start += store.AfterAll
	}
	if after != "" && after < start == (order == store.Descending) {
		start = after
	}
	for it.Seek([]byte(start)); it.Valid(); it.Next() {
		if err := tx.ctx.Err(); err != nil {
			return err
		}
		item := it.Item()
		key := string(item.Key())
		if key == after {
			continue
		}
		if more, err := visit(key, item); err != nil || !more {
			return err
		}
	}
	return nil
}

// cost is what a transaction does to the disk.
type cost struct {
	// written, attached and replaced are bytes; added and deleted are keys.
	written, attached, replaced int64
	added, deleted              int64
	raised, capped              store.Priority
}

// priority favours a transaction that only amends what exists. Each key that it deletes may leave a small trace.
func (c *cost) priority() store.Priority {
	growth := c.written - c.replaced
	switch {
	case c.added > 0 && c.deleted == 0, growth > smallChange*max(c.deleted, 1):
		return c.raised
	case c.written > smallWrite && growth > -smallWrite:
		return max(c.raised, store.Routine)
	}
	return store.Vital
}
