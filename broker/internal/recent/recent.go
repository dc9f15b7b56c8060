// Package recent has a map that cannot grow without bound.
package recent

import "sync"

// Map remembers at least the last size keys that were set, and at most twice as many.
type Map[K comparable, V any] struct {
	size int

	mu         sync.RWMutex
	young, old map[K]V
}

// NewMap returns an empty Map.
func NewMap[K comparable, V any](size int) *Map[K, V] {
	return &Map[K, V]{size: size, young: map[K]V{}}
}

// Get returns the value of key, if it is remembered.
func (m *Map[K, V]) Get(key K) (V, bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	value, ok := m.young[key]
	if !ok {
		value, ok = m.old[key]
	}
	return value, ok
}

// Set remembers value under key.
func (m *Map[K, V]) Set(key K, value V) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.young[key] = value; len(m.young) >= m.size {
		m.young, m.old = map[K]V{}, m.young
	}
}
