package toolsearch

import (
	"cmp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	// answersQuestion is what a read-only tool gains, as a part of its score, if the query is a question.
	answersQuestion = 0.3
	// furtherReadings is what a clause's readings count for, other than the best one that a document has.
	furtherReadings = 0.45
	// wholeName is what a document gains, as a part of its score, if the query has all of its name.
	wholeName = 0.4
)

// Scores that no words reach.
const (
	sameNameScore    = 1e6
	literalNameScore = 2e6
)

// score is a document's state during one search.
type score struct {
	sum float32
	// best is the best reading so far of the clause numbered clause, from 1.
	best   float32
	clause int32
	// name is how much of the name the query has.
	name float32
}

// tally has a score for each document. All but those of matched are zero.
type tally struct {
	scores  []score
	matched []int32
	ranked  []match
	// clause counts the clauses that were added.
	clause int32
}

type match struct {
	document int32
	score    float32
}

// Search returns the positions of the limit best documents, best first and ties by position, and the number of all
// that match. Only documents that keep accepts count; keep may be nil. A query without words matches nothing.
func (ix *Index) Search(query string, keep func(document int) bool, limit int) (best []int, total int) {
	text := strings.TrimSpace(textutil.Truncate(query, maxQueryBytes))
	t := ix.tallies.Get().(*tally)
	q := ix.parse(text)
	for _, c := range q.clauses {
		t.add(c, true)
	}
	for _, c := range q.hints {
		t.add(c, false)
	}
	if q.isQuestion {
		for _, document := range t.matched {
			if ix.readOnly[document] {
				t.scores[document].sum *= 1 + answersQuestion
			}
		}
	}
	key := nameKey(text)
	for _, document := range ix.named[key] {
		if text != "" && ix.names[document] == text {
			t.raise(document, literalNameScore)
		} else if key != "" {
			t.raise(document, sameNameScore)
		}
	}
	best, total = t.take(keep, max(limit, 0))
	ix.tallies.Put(t)
	return best, total
}

// add scores a clause. Unless it may match, it adds only to documents that have matched.
func (t *tally) add(c clause, mayMatch bool) {
	t.clause++
	number := t.clause
	for _, r := range c {
		weight, nameWeight := r.weight*r.term.rarity, float32(0)
		if r.strongest {
			nameWeight = r.weight
		}
		for _, p := range r.term.postings {
			s := &t.scores[p.document]
			if s.clause == 0 {
				if !mayMatch {
					continue
				}
				t.matched = append(t.matched, p.document)
			}
			if s.clause != number {
				s.clause, s.best = number, 0
			}
			gain := weight * p.strength
			if gain > s.best {
				s.sum += gain - s.best
				gain, s.best = s.best, gain
			}
			s.sum += furtherReadings * gain
			s.name += nameWeight * p.nameShare
		}
	}
}

func (t *tally) raise(document int32, to float32) {
	if t.scores[document].clause == 0 {
		t.matched = append(t.matched, document)
	}
	t.scores[document] = score{sum: to, clause: 1}
}

// take returns the best matches, and clears the tally.
func (t *tally) take(keep func(document int) bool, limit int) (best []int, total int) {
	ranked := t.ranked[:0]
	var floor float32
	for _, document := range t.matched {
		s := t.scores[document]
		t.scores[document] = score{}
		if keep != nil && !keep(int(document)) {
			continue
		}
		total++
		if value := s.sum * (1 + wholeName*s.name); value >= floor && limit > 0 {
			// Sorting only when twice the limit has gathered keeps the cost linear in the matches.
			if ranked = append(ranked, match{document, value}); len(ranked)/2 >= limit {
				ranked = first(ranked, limit)
				floor = ranked[limit-1].score
			}
		}
	}
	ranked = first(ranked, limit)
	best = make([]int, len(ranked))
	for i, m := range ranked {
		best[i] = int(m.document)
	}
	t.matched, t.ranked, t.clause = t.matched[:0], ranked, 0
	return best, total
}

func first(matches []match, limit int) []match {
	slices.SortFunc(matches, func(a, b match) int {
		return cmp.Or(cmp.Compare(b.score, a.score), int(a.document-b.document))
	})
	return matches[:min(limit, len(matches))]
}
