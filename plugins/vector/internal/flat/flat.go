// Package flat finds the nearest items by comparing a query with every vector.
package flat

import (
	"cmp"
	"slices"
	"strings"
	"sync"

	"gonum.org/v1/gonum/blas/gonum"

	"github.com/nexusd/nexusd/sdk/vectors"
)

// Section is an embedded part of an item. Its Vector has length one.
type Section struct {
	Offset int
	Vector []float32
}

// Item is one text.
type Item struct {
	ID       string
	Sequence uint64
	Sections []Section
}

// Index is safe for concurrent use. The zero value is empty.
type Index struct {
	mu     sync.RWMutex
	items  []Item // a slice, so that a scan follows the order of allocation
	places map[string]int
}

// Put adds or replaces an item.
func (x *Index) Put(item Item) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if place, known := x.places[item.ID]; known {
		x.items[place] = item
		return
	}
	if x.places == nil {
		x.places = map[string]int{}
	}
	x.places[item.ID] = len(x.items)
	x.items = append(x.items, item)
}

// Delete removes an item, if it is there.
func (x *Index) Delete(id string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	place, known := x.places[id]
	if !known {
		return
	}
	last := len(x.items) - 1
	x.items[place], x.places[x.items[last].ID] = x.items[last], place
	x.items = slices.Delete(x.items, last, last+1)
	delete(x.places, id)
}

// Clear removes every item.
func (x *Index) Clear() {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.items, x.places = nil, nil
}

// Empty reports whether there are no items.
func (x *Index) Empty() bool {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return len(x.items) == 0
}

// Nearest returns the best items for a vector of length one, within the query's
// prefixes and its limit. Vectors of another dimension match nothing.
func (x *Index) Nearest(vector []float32, query vectors.Query) []vectors.Hit {
	x.mu.RLock()
	defer x.mu.RUnlock()
	hits := []vectors.Hit{}
	for _, item := range x.items {
		if !strings.HasPrefix(item.ID, query.Prefix) || query.ExcludePrefix != "" && strings.HasPrefix(item.ID, query.ExcludePrefix) {
			continue
		}
		if hit, found := item.nearest(vector); found {
			hits = keepBest(hits, hit, query.Limit)
		}
	}
	return hits
}

func (item Item) nearest(vector []float32) (hit vectors.Hit, found bool) {
	for _, section := range item.Sections {
		if len(section.Vector) != len(vector) {
			continue
		}
		cosine := float64(gonum.Implementation{}.Sdot(len(vector), vector, 1, section.Vector, 1))
		if cosine = max(-1, min(cosine, 1)); !found || cosine > hit.Cosine {
			hit, found = vectors.Hit{ID: item.ID, Cosine: cosine, Offset: section.Offset, Sequence: item.Sequence}, true
		}
	}
	return hit, found
}

func keepBest(hits []vectors.Hit, hit vectors.Hit, limit int) []vectors.Hit {
	if limit < 1 || len(hits) == limit && hit.Cosine < hits[limit-1].Cosine {
		return hits
	}
	place, _ := slices.BinarySearchFunc(hits, hit, func(a, b vectors.Hit) int {
		return cmp.Or(cmp.Compare(b.Cosine, a.Cosine), strings.Compare(a.ID, b.ID))
	})
	hits = slices.Insert(hits, place, hit)
	return hits[:min(len(hits), limit)]
}
