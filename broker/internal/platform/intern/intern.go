// Package intern lets those who need equal values share one.
package intern

import (
	"runtime"
	"sync"
	"weak"
)

// Table has a value for as long as someone else holds it, and so needs no bound of its own.
// It is ready to use as it is.
type Table[K comparable, V any] struct {
	values sync.Map // from K to weak.Pointer[V]
}

// Find returns the value of a key, or nil.
func (t *Table[K, V]) Find(key K) *V {
	found, _ := t.values.Load(key)
	pointer, _ := found.(weak.Pointer[V])
	return pointer.Value()
}

// Share returns the value of a key. If there is none, that is fresh from now on. The key must not refer to it.
func (t *Table[K, V]) Share(key K, fresh *V) *V {
	pointer := weak.Make(fresh)
	for {
		found, taken := t.values.LoadOrStore(key, pointer)
		if !taken {
			table := weak.Make(t) // or else its owner, which may hold the value, could never be freed
			runtime.AddCleanup(fresh, func(key K) {
				if t := table.Value(); t != nil {
					t.values.CompareAndDelete(key, pointer)
				}
			}, key)
			return fresh
		}
		if value := found.(weak.Pointer[V]).Value(); value != nil {
			return value
		}
		t.values.CompareAndDelete(key, found)
	}
}
