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
	values transaction
	uses   atomic.Int64
}

// transaction is the values as one View or Update sees them.
type transaction map[string][]byte

func (m *memory) View(read func(hostcore.Tx) error) error {
	m.uses.Add(1)
	m.mu.RLock()
	defer m.mu.RUnlock()
	return read(m.values)
}

func (m *memory) Update(change func(hostcore.Tx) error) error {
	m.uses.Add(1)
	m.mu.Lock()
	defer m.mu.Unlock()
	tx := maps.Clone(m.values) // so that a failure leaves nothing behind
	if err := change(tx); err != nil {
		return err
	}
	m.values = tx
	return nil
}

func (tx transaction) Get(key string) ([]byte, error) { return slices.Clone(tx[key]), nil }

func (tx transaction) Set(key string, value []byte) error {
	tx[key] = value
	return nil
}

func (tx transaction) Delete(key string) error {
	delete(tx, key)
	return nil
}

func (tx transaction) Scan(prefix, after string, reverse bool, visit func(string) (bool, error)) error {
	keys := slices.DeleteFunc(slices.Collect(maps.Keys(tx)), func(key string) bool {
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
