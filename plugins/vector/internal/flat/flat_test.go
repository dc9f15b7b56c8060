package flat

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"gonum.org/v1/gonum/floats"

	"github.com/nexusd/nexusd/sdk/vectors"
)

// exactVector has sixteenths, whose products add up without rounding, and often tie.
func exactVector(random *rand.Rand) []float32 {
	vector := make([]float32, 19)
	for i := range vector {
		vector[i] = float32(random.IntN(5)-2) / 16
	}
	return vector
}

func naive(items map[string]Item, rows map[Row][]float32, vector []float32, query vectors.Query) (hits []vectors.Hit) {
	var cosines []float64
	for id, item := range items {
		best := vectors.Hit{ID: id, Cosine: math.Inf(-1), Sequence: item.Sequence}
		for n, section := range item.Sections {
			sum := 0.0
			for i := range vector {
				sum += float64(vector[i] * rows[section.Row][i])
			}
			if sum > best.Cosine {
				best.Cosine, best.Offset = sum, section.Offset
				best.Length = min(len(item.Sections)-1-n, 1) // the offsets count up
			}
		}
		if len(item.Sections) > 0 {
			cosines = append(cosines, best.Cosine)
		}
		if len(item.Sections) > 0 && strings.HasPrefix(id, query.Prefix) &&
			!strings.HasPrefix(id, query.ExcludePrefix) {
			hits = append(hits, best)
		}
	}
	baseline := 0.8
	if slices.Sort(cosines); len(cosines) > 1 {
		baseline = floats.Sum(cosines[:len(cosines)-1]) / float64(len(cosines)-1)
	}
	for i := range hits {
		hits[i].Closeness = max(0, hits[i].Cosine-baseline) / (1 - min(baseline, 0.8))
	}
	slices.SortFunc(hits, func(a, b vectors.Hit) int {
		return cmp.Or(cmp.Compare(b.Cosine, a.Cosine), cmp.Compare(a.ID, b.ID))
	})
	return hits[:min(len(hits), query.Limit)]
}

func TestNearestEqualsANaiveScan(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	index, items, rows := &Index{}, map[string]Item{}, map[Row][]float32{}
	for step := range 3000 {
		item := Item{ID: fmt.Sprint(random.IntN(150)), Sequence: uint64(step)}
		old := items[item.ID]
		if random.IntN(3) == 0 {
			index.Delete(item.ID)
			delete(items, item.ID)
		} else {
			for offset := range random.IntN(7) {
				vector := exactVector(random)
				row := index.AddVector(vector)
				if rows[row] != nil {
					t.Fatalf("step %d: row %d is in use", step, row)
				}
				rows[row] = vector
				item.Sections = append(item.Sections, Section{offset, row})
			}
			index.Put(item)
			items[item.ID] = item
		}
		for _, section := range old.Sections {
			index.DropVector(section.Row)
			delete(rows, section.Row)
		}
		vector := exactVector(random)
		query := vectors.Query{
			Prefix: "1"[:random.IntN(2)], ExcludePrefix: fmt.Sprint(random.IntN(20)), Limit: random.IntN(30),
		}
		if got, want := index.Nearest(vector, query), naive(items, rows, vector, query); !slices.Equal(got, want) {
			t.Fatalf("step %d: got %v, want %v", step, got, want)
		}
	}
	if hits := index.Nearest([]float32{1}, vectors.Query{Limit: 10}); len(hits) > 0 {
		t.Fatalf("another dimension matches %v", hits)
	}
}

func TestClosenessDoesNotDependOnAModelsRange(t *testing.T) {
	for name, c := range map[string]struct {
		cosines []float64
		want    float64
	}{
		"a model that puts unrelated texts at 0":    {[]float64{0.5, 0.1, -0.1}, 0.5},
		"a model that puts unrelated texts at 0.75": {[]float64{0.875, 0.74, 0.76}, 0.5},
		"a model that cannot read the texts":        {[]float64{0.99, 0.98, 0.98}, 0.05},
		"texts that are all the same":               {[]float64{1, 1, 1}, 0},
		"one text, which may be unrelated":          {[]float64{0.78}, 0},
		"one text, which is near for any model":     {[]float64{0.9}, 0.5},
	} {
		var index Index
		for i, cosine := range c.cosines {
			row := index.AddVector([]float32{float32(cosine), float32(math.Sqrt(1 - cosine*cosine))})
			index.Put(Item{ID: fmt.Sprint(i), Sections: []Section{{Row: row}}})
		}
		got := index.Nearest([]float32{1, 0}, vectors.Query{Prefix: "0", Limit: 1})[0].Closeness
		if !(math.Abs(got-c.want) < 1e-5) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func BenchmarkNearest(b *testing.B) {
	const (
		count     = 100_000
		dimension = 768
	)
	random := rand.New(rand.NewPCG(5, 6))
	randomVector := func() []float32 {
		vector := make([]float32, dimension)
		for i := range vector {
			vector[i] = float32(random.NormFloat64() / math.Sqrt(dimension))
		}
		return vector
	}
	index := &Index{}
	vector := randomVector()
	var items []Item
	for i := range count {
		items = append(items,
			Item{ID: fmt.Sprintf("recall/notes/%d.md", i), Sections: []Section{{Row: index.AddVector(randomVector())}}})
	}
	// After a restart, the order of the items is not that of their vectors in memory.
	random.Shuffle(count, func(i, j int) { items[i], items[j] = items[j], items[i] })
	for _, item := range items {
		index.Put(item)
	}
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	for b.Loop() {
		if hits := index.Nearest(vector, vectors.Query{Limit: 50}); len(hits) != 50 {
			b.Fatalf("%d hits", len(hits))
		}
	}
	b.ReportMetric(float64(memory.HeapAlloc)/(1<<20), "MiB")
}
