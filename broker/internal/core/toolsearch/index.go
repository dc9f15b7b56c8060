// Package toolsearch ranks tool definitions for a request in everyday words. It needs no model and no network:
// the score is BM25F, and a thesaurus connects the words of requests with those of definitions.
// See docs/internals/ranking.md.
package toolsearch

import (
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/nexusd/nexusd/sdk/textutil"
	"github.com/nexusd/nexusd/sdk/words"
)

// The parameters of BM25F, k1 and b.
const (
	saturation    = 1
	lengthPenalty = 0.7
)

// commonActionWeight is for verbs that tools of every kind have. What a request acts on says more.
const commonActionWeight = 0.6

var fieldWeights = [fieldCount]float32{
	nameField: 2.2, titleField: 0.6, serverField: 1, summaryField: 2, detailField: 0.5, argumentField: 0.7,
	argumentDetailField: 0.35,
}

// Index never changes, so it is safe for concurrent use.
type Index struct {
	// terms is by stem, and spellings by the word as a definition has it.
	terms, spellings map[string]*term
	// sorted has the keys of spellings.
	sorted []string
	// names are the listed names, by position.
	names []string
	// readOnly is by position too.
	readOnly []bool
	// named has the documents by the nameKey of their listed names and their own.
	named map[string][]int32
	// tallies lends the *tally of a search.
	tallies sync.Pool
}

// term is a stem, with the documents that have it in order of position.
type term struct {
	rarity   float32
	postings []posting
}

type posting struct {
	document int32
	// strength is between 0 and 1. It grows with the term's occurrences and the weights of their fields.
	strength float32
	// nameShare is how much of the document's name the term is.
	nameShare float32
}

// occurrence is one use of a term.
type occurrence struct {
	term     *term
	field    field
	compound bool
}

// NewIndex indexes documents, and keeps only their names.
func NewIndex(documents []Document) *Index {
	ix := &Index{terms: map[string]*term{}, spellings: map[string]*term{}, named: map[string][]int32{}}
	ix.tallies.New = func() any { return &tally{scores: make([]score, len(ix.names))} }
	var (
		texts fieldTexts
		found []occurrence
		names = make([][]*term, len(documents))
	)
	for i, d := range documents {
		ix.addNames(int32(i), d)
		ix.readOnly = append(ix.readOnly, d.Definition.Object("annotations").Flag("readOnlyHint"))
		texts.read(d)
		found = found[:0]
		for f, text := range texts.text {
			found = ix.appendOccurrences(found, field(f), string(text))
		}
		names[i] = post(int32(i), found)
	}
	thesaurus := loadThesaurus()
	for stem, t := range ix.terms {
		count := float64(len(t.postings))
		// A root of BM25's usual weight: among a few tools, a rare word is often one that is there by chance.
		t.rarity = float32(math.Sqrt(math.Log(1 + (float64(len(documents))-count+0.5)/(count+0.5))))
		if thesaurus.is(commonAction, stem) {
			t.rarity *= commonActionWeight
		}
		for i := range t.postings {
			p := &t.postings[i]
			p.strength /= p.strength + saturation
		}
	}
	for i, name := range names {
		shareName(int32(i), name)
	}
	maps.DeleteFunc(ix.spellings, func(_ string, t *term) bool { return t == nil })
	ix.sorted = slices.Sorted(maps.Keys(ix.spellings))
	return ix
}

func (ix *Index) addNames(document int32, d Document) {
	ix.names = append(ix.names, d.Name)
	listed := nameKey(d.Name)
	ix.named[listed] = append(ix.named[listed], document)
	if own := nameKey(d.Definition.Text("name")); own != listed && own != "" {
		ix.named[own] = append(ix.named[own], document)
	}
}

// nameKey is the same for git_status, gitStatus and "Git status".
func nameKey(name string) string {
	var key []byte
	for token := range words.Tokens(textutil.Truncate(name, maxQueryBytes)) {
		if token.Kind != words.Compound {
			key = append(key, token.Text...)
		}
	}
	return string(key)
}

func (ix *Index) appendOccurrences(found []occurrence, f field, text string) []occurrence {
	for word, kind := range split(text) {
		t, known := ix.spellings[string(word)]
		if !known {
			t = ix.addSpelling(string(word))
		}
		if t != nil {
			found = append(found, occurrence{t, f, kind == words.Compound})
		}
	}
	return found
}

// addSpelling returns nil for a stop word.
func (ix *Index) addSpelling(word string) (t *term) {
	if !words.IsStop(word) {
		stem := words.Stem(word)
		if t = ix.terms[stem]; t == nil {
			t = &term{}
			ix.terms[stem] = t
		}
	}
	ix.spellings[word] = t
	return t
}

// usualLengths are in words. They are fixed, and not the averages of the index, so that a server of very long or
// very short definitions does not change the order of another's tools.
var usualLengths = [fieldCount]float32{
	nameField: 2.5, titleField: 3, serverField: 4, summaryField: 7, detailField: 20, argumentField: 6,
	argumentDetailField: 25,
}

// post adds a document to the postings of its terms, and returns the terms of its name.
func post(document int32, found []occurrence) (name []*term) {
	var lengths [fieldCount]float32
	for _, o := range found {
		if !o.compound {
			lengths[o.field]++
		}
	}
	for _, o := range found {
		t := o.term
		if len(t.postings) == 0 || t.postings[len(t.postings)-1].document != document {
			t.postings = append(t.postings, posting{document: document})
		}
		t.postings[len(t.postings)-1].strength += fieldWeights[o.field] /
			(1 - lengthPenalty + lengthPenalty*lengths[o.field]/usualLengths[o.field])
		if o.field == nameField && !o.compound {
			name = append(name, t)
		}
	}
	return name
}

// shareName divides a name among its terms by their rarity, so that a prefix of many tools counts for little.
func shareName(document int32, name []*term) {
	var whole float32
	for _, t := range name {
		whole += t.rarity
	}
	for _, t := range name {
		at, _ := slices.BinarySearchFunc(t.postings, document, func(p posting, document int32) int {
			return int(p.document - document)
		})
		t.postings[at].nameShare += t.rarity / whole
	}
}
