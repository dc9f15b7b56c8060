package sdktest

import (
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nexusd/nexusd/internal/hostcore"
)

// memory is a hostcore.KV that lasts as long as its test.
type memory struct {
	mu     sync.RWMutex
	values map[string][]byte
	uses   atomic.Int64
}

// transaction sees its own changes, in which nil is a deletion.
type transaction struct {
	values, changes map[string][]byte
}

func (m *memory) View(read func(hostcore.Tx) error) error {
	m.uses.Add(1)
	m.mu.RLock()
	defer m.mu.RUnlock()
	return read(transaction{values: m.values})
}

func (m *memory) Update(change func(hostcore.Tx) error) error {
	m.uses.Add(1)
	m.mu.Lock()
	defer m.mu.Unlock()
	tx := transaction{m.values, map[string][]byte{}}
	if err := change(tx); err != nil {
		return err
	}
	for key, value := range tx.changes {
		m.values[key] = value
		if value == nil {
			delete(m.values, key)
		}
	}
	return nil
}

func (tx transaction) Get(key string) ([]byte, error) {
	value, changed := tx.changes[key]
	if !changed {
		value = tx.values[key]
	}
	return slices.Clone(value), nil
}

func (tx transaction) Set(key string, value []byte) error {
	tx.changes[key] = value
	return nil
}

func (tx transaction) Delete(key string) error { return tx.Set(key, nil) }

// Scan is never used after a change in the same transaction.
func (tx transaction) Scan(prefix, after string, reverse bool, visit func(string) (bool, error)) error {
	keys := slices.DeleteFunc(slices.Collect(maps.Keys(tx.values)), func(key string) bool {
		passed := after != "" && (key == after || key < after != reverse)
		return passed || !strings.HasPrefix(key, prefix)
	})
	slices.Sort(keys)
	if reverse {
		slices.Reverse(keys)
	}
	for _, key := range keys {
		if more, err := visit(key); err != nil || !more {
			return err
		}
	}
	return nil
}
