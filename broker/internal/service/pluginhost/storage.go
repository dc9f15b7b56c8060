package pluginhost

import (
	"context"
	"errors"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/hostcore"
)

// storage is the part of the store under one plugin's prefix. A name has no
// slash, so no key leads from one prefix to another.
type storage struct {
	store  store.Store
	prefix string
}

func storageOf(db store.Store, name string) storage { return storage{db, "plugin-data/" + name + "/"} }

func (s storage) View(read func(hostcore.Tx) error) error {
	return s.store.View(context.Background(), s.within(read))
}

func (s storage) Update(change func(hostcore.Tx) error) error {
	return s.store.Update(context.Background(), s.within(change))
}

// within turns a use of the plugin's part into one of the whole store. Nil stays nil.
func (s storage) within(use func(hostcore.Tx) error) func(store.Tx) error {
	if use == nil {
		return nil
	}
	return func(tx store.Tx) error { return use(storageTx{tx, s.prefix}) }
}

type storageTx struct {
	tx     store.Tx
	prefix string
}

func (t storageTx) Get(key string) ([]byte, error) {
	value, err := t.tx.Get(t.prefix + key)
	if errors.Is(err, store.ErrNotFound) {
		return nil, nil
	}
	return value, err
}

func (t storageTx) Set(key string, value []byte) error { return t.tx.Set(t.prefix+key, value) }

func (t storageTx) Delete(key string) error { return t.tx.Delete(t.prefix + key) }

func (t storageTx) Scan(prefix, after string, reverse bool, visit func(string) (bool, error)) error {
	if after != "" {
		after = t.prefix + after
	}
	return t.tx.ScanKeys(t.prefix+prefix, after, store.Order(reverse), func(key string) (bool, error) {
		return visit(strings.TrimPrefix(key, t.prefix))
	})
}
