package recall

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/index"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// standIn plays the vector plugin.
type standIn struct {
	*sdk.Plugin
	answer atomic.Pointer[vectors.Answer]
	// asked has the last passages to be reranked. The reranker likes "best", and is down for "fail".
	asked atomic.Pointer[[]string]
}

func newStandIn() *standIn {
	s := &standIn{Plugin: sdk.New(vectors.Plugin)}
	sdk.AddMethod(s.Plugin, vectors.SearchMethod, func(_ context.Context, q vectors.Query) (vectors.Answer, error) {
		answer := *s.answer.Load()
		if q.Text == "" {
			answer.Hits = nil
		}
		return answer, nil
	})
	sdk.AddMethod(s.Plugin, vectors.RerankMethod, func(_ context.Context, p vectors.Passages) (vectors.Rating, error) {
		s.asked.Store(&p.Texts)
		if strings.Contains(p.Query, "fail") {
			return vectors.Rating{Reason: "Because."}, nil
		}
		var rating vectors.Rating
		for _, text := range p.Texts {
			rating.Scores = append(rating.Scores, float64(10*strings.Count(text, "best")-11))
		}
		return rating, nil
	})
	return s
}

func (s *standIn) finds(hits ...vectors.Hit) {
	s.answer.Store(&vectors.Answer{Status: vectors.Status{State: vectors.Ready}, Hits: hits})
}

func near(name string, closeness float64) vectors.Hit {
	return vectors.Hit{ID: "recall/" + name + ".md", Cosine: 0.8 + closeness/5, Closeness: closeness, Offset: 1 << 20}
}

func TestSearchAddsMeaningToWords(t *testing.T) {
	vector := newStandIn()
	m := newMemory(t, vector.Plugin)
	m.put("recall/a.md", "car car", "recall/b.md", "a car, among other things", "recall/c.md", "automobile",
		"recall/d.md", "cabbage", "recall/old.md", "---\nstatus: deprecated\n---\nmotorcar", "recall/gone.md", "x")
	m.write("delete", "recall/gone.md")

	vector.finds(near("gone", 1), near("b", 0.5), near("c", 0.49), near("d", 0.2), near("a", 0))
	out := m.call("recall_search", args{"query": "car"})
	equal(t, "a model that is sure", fmt.Sprint(out.text("search_mode"), out.each("results", "path"),
		out.each("results", "vector_rank")), "hybrid[recall/b.md recall/c.md recall/a.md] [1 2 4]")

	vector.finds(near("c", 0.02), near("b", 0.01), near("d", 0), near("a", 0))
	equal(t, "a model that is not", m.found("car"), "a b c")

	vector.finds(near("old", 0.9), near("c", 0.5), near("d", 0))
	equal(t, "a retired one", m.found("vehicle"), "c old")
}

func TestADocumentWithNoVectorYetKeepsItsRankByWords(t *testing.T) {
	vector := newStandIn()
	m := newMemory(t, vector.Plugin)
	m.put("recall/a.md", "car car", "recall/b.md", "a red car", "recall/c.md", "a car, among other things",
		"recall/d.md", "a car, among a great many other things", "recall/e.md", "cabbage")
	hits := []vectors.Hit{near("d", 0.9), near("b", 0.5), near("e", 0)}
	vector.answer.Store(&vectors.Answer{Status: vectors.Status{State: vectors.Building}, Hits: hits})
	equal(t, "while a and c may have no vectors", m.found("car"), "a d c b")
	vector.finds(hits...)
	equal(t, "once they are known to be far off", m.found("car"), "d b a c")
}

func TestAModelThatTellsNothingApartAddsOnlyOneResult(t *testing.T) {
	vector := newStandIn()
	m := newMemory(t, vector.Plugin)
	m.put("recall/a.md", "apple", "recall/b.md", "bread", "recall/c.md", "car", "recall/d.md", "dog")
	vector.finds(near("a", 0), near("b", 0), near("c", 0), near("d", 0))
	equal(t, "results", m.found("car"), "c a")
}

func TestAModeChoosesOneRankingAndANoteExplainsAFallback(t *testing.T) {
	vector := newStandIn()
	m := newMemory(t, vector.Plugin)
	m.put("recall/a.md", "car", "recall/b.md", "automobile", "recall/c.md", "cabbage")
	search := func(mode string) string {
		out := m.call("recall_search", args{"query": "car", "mode": mode})
		paths := strings.NewReplacer("recall/", "", ".md", "").Replace(fmt.Sprint(out.each("results", "path")))
		return fmt.Sprint(out.text("search_mode"), paths, strings.Contains(out.text("note"), "Because."))
	}
	vector.finds(near("b", 0.9), near("c", 0.1))
	equal(t, "hybrid", search("hybrid"), "hybrid[b a]false")
	equal(t, "lexical", search("lexical"), "lexical[a]false")
	equal(t, "vector", search("vector"), "vector[b c]false")

	for _, state := range []vectors.State{vectors.NotConfigured, vectors.Building, vectors.Unavailable} {
		vector.answer.Store(&vectors.Answer{Status: vectors.Status{State: state, Reason: "Because."}})
		equal(t, "hybrid when "+string(state), search("hybrid"),
			fmt.Sprint("lexical[a]", state != vectors.NotConfigured))
		equal(t, "lexical when "+string(state), search("lexical"), "lexical[a]false")
		equal(t, "vector when "+string(state), search("vector"), "lexical[a]true")
	}
}

func TestFusionKeepsEveryWordMatchAndEveryClearLead(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 1))
	for round := range 1000 {
		building := round%2 == 1
		entries := make([]*catalog.Entry, 30)
		for i := range entries {
			entries[i] = &catalog.Entry{}
			entries[i].Path = fmt.Sprint(i)
		}
		var byWords []index.Hit[*catalog.Entry]
		for i, score := 0, 100.0; i < random.IntN(30); i, score = i+1, score*random.Float64() {
			byWords = append(byWords, index.Hit[*catalog.Entry]{Value: entries[i], Score: score})
		}
		var nearest []*ranked
		rareWord := 10 * random.Float64()
		top := random.Float64()
		closeness := top
		for _, i := range random.Perm(30)[:random.IntN(30)] {
			nearest = append(nearest, &ranked{Entry: entries[i], near: vectors.Hit{Closeness: closeness}})
			closeness *= random.Float64()
		}
		all := fuse(catalog.Found{Hits: byWords, RareWord: rareWord}, nearest, building)
		matches := slices.DeleteFunc(slices.Clone(all), func(r *ranked) bool { return r.WordRank == 0 })
		if len(matches) != len(byWords) || len(all)-len(matches) > maxVectorOnly {
			t.Fatalf("%d word matches became %d of %d results", len(byWords), len(matches), len(all))
		}
		for i, ahead := range all {
			if building && !slices.Contains(nearest, ahead) && ahead.WordRank != i+1 {
				t.Fatalf("%+v has no vector, and has moved to %d", ahead, i+1)
			}
			for _, behind := range all[i+1:] {
				if behind.Entry == ahead.Entry || behind.Score() > ahead.Score()+1e-9 ||
					behind.WordScore > ahead.WordScore+min(20, 4*rareWord)*top+1e-9 {
					t.Fatalf("%+v is ahead of %+v", ahead, behind)
				}
			}
		}
	}
}
