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

// blockRows lets the matrix grow without being copied.
const blockRows = 256

// Row is a vector's position in an Index.
type Row int

// Section is an embedded part of an item.
type Section struct {
	Offset int
	Row    Row
}

// Item is one text.
type Item struct {
	ID       string
	Sequence uint64
	Sections []Section
}

// Index is safe for concurrent use. The zero value is empty.
type Index struct {
	mu        sync.RWMutex
	items     []Item
	positions map[string]int

	// blocks are a matrix of the vectors. Reading them in that order is over four times as fast as item by item.
	blocks          [][]float32
	rows, dimension int
	free            []Row
}

func (x *Index) at(row Row) []float32 {
	start := int(row) % blockRows * x.dimension
	return x.blocks[row/blockRows][start : start+x.dimension]
}

// AddVector copies a vector of length one, for a Section to name. Until Clear, all
// must have the dimension of the first.
func (x *Index) AddVector(vector []float32) (row Row) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.dimension = cmp.Or(x.dimension, len(vector))
	if last := len(x.free) - 1; last >= 0 {
		row, x.free = x.free[last], x.free[:last]
	} else {
		if x.rows%blockRows == 0 {
			x.blocks = append(x.blocks, make([]float32, blockRows*x.dimension))
		}
		row = Row(x.rows)
		x.rows++
	}
	copy(x.at(row), vector)
	return row
}

// DropVector frees a row that no item names.
func (x *Index) DropVector(row Row) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.free = append(x.free, row)
}

// Put adds or replaces an item.
func (x *Index) Put(item Item) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if position, known := x.positions[item.ID]; known {
		x.items[position] = item
		return
	}
	if x.positions == nil {
		x.positions = map[string]int{}
	}
	x.positions[item.ID] = len(x.items)
	x.items = append(x.items, item)
}

// Delete removes an item, if it is there.
func (x *Index) Delete(id string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	position, known := x.positions[id]
	if !known {
		return
	}
	last := len(x.items) - 1
	x.items[position], x.positions[x.items[last].ID] = x.items[last], position
	x.items = slices.Delete(x.items, last, last+1)
	delete(x.positions, id)
}

// Clear removes every item and vector.
func (x *Index) Clear() {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.items, x.positions, x.blocks, x.free = nil, nil, nil, nil
	x.rows, x.dimension = 0, 0
}

// Empty reports whether there are no items.
func (x *Index) Empty() bool {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return len(x.items) == 0
}

// Has reports whether the ID of any item starts with prefix.
func (x *Index) Has(prefix string) bool {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return slices.ContainsFunc(x.items, func(item Item) bool { return strings.HasPrefix(item.ID, prefix) })
}

// Nearest returns the best items for a vector of length one, within the query's
// prefixes and its limit. One of another dimension matches nothing.
func (x *Index) Nearest(vector []float32, query vectors.Query) []vectors.Hit {
	x.mu.RLock()
	defer x.mu.RUnlock()
	hits := []vectors.Hit{}
	if len(vector) != x.dimension {
		return hits
	}
	cosines := make([]float32, x.rows)
	for row := range cosines { // rounding could take one just past 1
		cosines[row] = max(-1, min(gonum.Implementation{}.Sdot(x.dimension, vector, 1, x.at(Row(row)), 1), 1))
	}
	var all spread // of the whole source, since a narrow folder may hold nothing unrelated
	for _, item := range x.items {
		hit, found := item.nearest(cosines)
		if !found {
			continue
		}
		all.add(hit.Cosine)
		if strings.HasPrefix(item.ID, query.Prefix) &&
			(query.ExcludePrefix == "" || !strings.HasPrefix(item.ID, query.ExcludePrefix)) {
			hits = keepBest(hits, hit, query.Limit)
		}
	}
	for i := range hits {
		hits[i].Closeness = all.closeness(hits[i].Cosine)
	}
	return hits
}

// highBaseline is about the highest cosine that models give to unrelated texts which they can read.
const highBaseline = 0.8

// spread sums up the cosines of the items.
type spread struct {
	count        int
	sum, nearest float64
}

func (s *spread) add(cosine float64) {
	if s.count == 0 || cosine > s.nearest {
		s.nearest = cosine
	}
	s.count++
	s.sum += cosine
}

// closeness is how much of the way from the average item to the query a cosine has come. Unrelated texts have a cosine
// of 0.05 with one model and 0.77 with another, so the cosine alone says little. A z-score would do the same, but it
// also magnifies noise when nothing is near.
func (s *spread) closeness(cosine float64) float64 {
	baseline := highBaseline
	if s.count > 1 {
		baseline = (s.sum - s.nearest) / float64(s.count-1)
	}
	// To a model that cannot read them, all texts look alike. Their small differences must stay small.
	return max(0, cosine-baseline) / (1 - min(baseline, highBaseline))
}

func (item Item) nearest(cosines []float32) (hit vectors.Hit, found bool) {
	for i, section := range item.Sections {
		if cosine := float64(cosines[section.Row]); !found || cosine > hit.Cosine {
			hit = vectors.Hit{ID: item.ID, Cosine: cosine, Offset: section.Offset, Sequence: item.Sequence}
			if i+1 < len(item.Sections) {
				hit.Length = item.Sections[i+1].Offset - section.Offset
			}
			found = true
		}
	}
	return hit, found
}

func keepBest(hits []vectors.Hit, hit vectors.Hit, limit int) []vectors.Hit {
	if limit < 1 || len(hits) == limit && hit.Cosine < hits[limit-1].Cosine {
		return hits
	}
	position, _ := slices.BinarySearchFunc(hits, hit, func(a, b vectors.Hit) int {
		return cmp.Or(cmp.Compare(b.Cosine, a.Cosine), strings.Compare(a.ID, b.ID))
	})
	hits = slices.Insert(hits, position, hit)
	return hits[:min(len(hits), limit)]
}
