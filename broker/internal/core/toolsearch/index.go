// Package toolsearch ranks tool definitions for a request in everyday words.
package toolsearch

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/words"
)

// Document is one tool.
type Document struct {
	// Name is the name under which it is listed.
	Name string
	// Servers has the entry names and program names of its servers.
	Servers []string
	// Definition supplies the title, the description, the input schema and the tool's own name.
	Definition mcp.Object
}

// Index never changes, so it is safe for concurrent use.
type Index struct {
	size     int
	postings map[string]map[int]float64
}

// NewIndex indexes documents, and keeps no reference to them.
func NewIndex(documents []Document) *Index {
	ix := &Index{size: len(documents), postings: map[string]map[int]float64{}}
	for i, d := range documents {
		text := append([]string{d.Name, d.Name, d.Definition.Text("name"), d.Definition.Text("title"),
			d.Definition.Text("description")}, d.Servers...)
		for token := range words.Tokens(strings.Join(text, " ")) {
			stem := words.Stem(string(token.Text))
			if ix.postings[stem] == nil {
				ix.postings[stem] = map[int]float64{}
			}
			ix.postings[stem][i]++
		}
	}
	return ix
}

// Search returns the positions of the limit best documents, best first and ties by position, and the number of all
// that match. Only documents that keep accepts count; keep may be nil. A query without words matches nothing.
func (ix *Index) Search(query string, keep func(document int) bool, limit int) (best []int, total int) {
	scores := map[int]float64{}
	for token := range words.Tokens(query) {
		if words.IsStop(string(token.Text)) {
			continue
		}
		postings := ix.postings[words.Stem(string(token.Text))]
		for document, count := range postings {
			scores[document] += math.Log(1+float64(ix.size)/float64(len(postings))) * count / (count + 1.2)
		}
	}
	for document := range scores {
		if keep == nil || keep(document) {
			best = append(best, document)
		}
	}
	slices.SortFunc(best, func(a, b int) int { return cmp.Or(cmp.Compare(scores[b], scores[a]), a-b) })
	return best[:min(max(limit, 0), len(best))], len(best)
}
