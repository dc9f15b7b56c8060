package recall

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk/vectors"
)

func (s *standIn) reranks(hits ...vectors.Hit) {
	s.answer.Store(&vectors.Answer{Status: vectors.Status{State: vectors.Ready}, Hits: hits, Reranks: true})
}

func TestARerankerReordersOnlyTheFirstResults(t *testing.T) {
	vector := newStandIn()
	m := newMemory(t, vector.Plugin)
	for i := range rerankDepth + 5 {
		word := "some"
		if i == 7 || i == rerankDepth+2 {
			word = "best"
		}
		m.put(fmt.Sprintf("recall/%02d.md", i), word+" car"+strings.Repeat(" filler", i))
	}
	search := func(a args) (paths []string, note string) {
		a["max_results"] = 100
		out := m.call("recall_search", a)
		return out.each("results", "path"), out.text("note")
	}
	vector.finds()
	plain, _ := search(args{"query": "car"})
	vector.reranks()
	lexical, _ := search(args{"query": "car", "mode": "lexical"})
	equal(t, "in lexical mode", lexical, plain)
	equal(t, "nothing was sent so far", vector.asked.Load() == nil, true)

	reranked, _ := search(args{"query": "car"})
	equal(t, "reranked", reranked, slices.Concat(plain[7:8], plain[:7], plain[8:]))
	equal(t, "beyond the results that are asked for",
		m.call("recall_search", args{"query": "car", "max_results": 1}).each("results", "path"), plain[7:8])
	contains(t, m.visit(vectorPage+"?q=car"), "The reranking model adds 20.0")

	fallback, note := search(args{"query": "car fail"})
	equal(t, "with the reranker down", fallback, plain)
	contains(t, note, "not reranked", "Because.")
	contains(t, m.visit(vectorPage+"?q=car+fail"), "not reranked")
}

func TestARerankerReadsThePassageByWordsAndTheNearestSection(t *testing.T) {
	vector := newStandIn()
	m := newMemory(t, vector.Plugin)
	filler := strings.Repeat("填充。", 200)
	long := "# Long\n\n" + filler + "a car " + filler + "an automobile" + filler
	m.put("recall/long.md", long, "recall/changed.md", "# Changed\n\nA lorry."+filler)
	vector.reranks(
		vectors.Hit{ID: "recall/long.md", Cosine: 1, Closeness: 1, Sequence: 1,
			Offset: strings.Index(long, "an automobile"), Length: len("an automobile")},
		vectors.Hit{ID: "recall/changed.md", Cosine: 1, Closeness: 1, Sequence: 99, Offset: 1 << 20})
	m.found("car")
	asked := *vector.asked.Load()
	equal(t, "passages", len(asked), 3)
	contains(t, asked[0], "Long\n", "。a car 填充")
	equal(t, "the section", asked[1], "Long\nan automobile")
	contains(t, asked[2], "Changed\n", "A lorry.")
	for _, passage := range asked {
		equal(t, passage, len(passage) < 520 && !strings.ContainsRune(passage, utf8.RuneError), true)
	}
}
