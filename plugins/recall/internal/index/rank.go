package index

import (
	"cmp"
	"slices"
)

// BM25's usual constants, and the weight of a title or label.
const (
	saturation = 1.2
	lengthBias = 0.75
	headWeight = 2
)

const (
	// reranked is how many of the best documents are also scored by their best passage.
	reranked = 100
	// passageLength is a few sentences.
	passageLength = 50
	passageWeight = 0.5
	// phraseWeight is for neighbours of the query that are at most phraseReach apart in the text.
	phraseWeight = 0.15
	phraseReach  = 3
)

// Hit is a document that matches.
type Hit[T any] struct {
	Value T
	Score float64
}

type candidate struct {
	number        uint32
	score, factor float64
	matches       []match
}

// match is one occurrence of one clause.
type match struct{ position, clause uint32 }

// Search returns the best hits, the best first. factor scales a document's score; zero leaves it out.
func (ix *Index[T]) Search(q *Query, limit int, factor func(T) float64) []Hit[T] {
	candidates := ix.best(ix.scores(q), max(limit, reranked), factor)
	ix.findMatches(q, candidates)
	counts := make([]int, len(q.clauses))
	for i := range candidates {
		c := &candidates[i]
		passage := bestPassage(q, c.matches, ix.docs[c.number].Head, counts)
		c.score += c.factor * (passageWeight*passage + phraseWeight*phrases(q, c.matches, counts))
	}
	slices.SortFunc(candidates, ix.byScore)
	hits := make([]Hit[T], min(limit, len(candidates)))
	for i := range hits {
		hits[i] = Hit[T]{ix.docs[candidates[i].number].Value, candidates[i].score}
	}
	return hits
}

func (ix *Index[T]) byScore(a, b candidate) int {
	if a.score != b.score {
		return cmp.Compare(b.score, a.score)
	}
	return cmp.Compare(ix.docs[a.number].Key, ix.docs[b.number].Key)
}

func saturated(count, norm float64) float64 {
	return count * (saturation + 1) / (count + saturation*norm)
}

// scores is BM25, by document number.
func (ix *Index[T]) scores(q *Query) []float32 {
	scores := make([]float32, len(ix.docs))
	perLength := lengthBias * float64(ix.texts) / float64(max(ix.length, 1))
	for _, supporting := range []bool{false, true} {
		for _, clause := range q.clauses {
			for c := (cursor{rest: clause.term.Data}); clause.supporting == supporting && c.next(); {
				if !supporting || scores[c.doc] > 0 {
					norm := 1 - lengthBias + perLength*float64(ix.docs[c.doc].Length)
					scores[c.doc] += float32(clause.weight * saturated(float64(c.count), norm))
				}
			}
		}
	}
	return scores
}

func (ix *Index[T]) best(scores []float32, count int, factor func(T) float64) []candidate {
	kept := make([]candidate, 0, 2*count)
	floor := 0.0
	trim := func() {
		slices.SortFunc(kept, ix.byScore)
		if len(kept) > count {
			kept, floor = kept[:count], kept[count-1].score
		}
	}
	for number, score := range scores {
		// No factor is above one, so the floor can be tried first.
		if score == 0 || float64(score) < floor || !ix.docs[number].live() {
			continue
		}
		if f := factor(ix.docs[number].Value); f > 0 {
			kept = append(kept, candidate{number: uint32(number), score: f * float64(score), factor: f})
			if len(kept) == cap(kept) {
				trim()
			}
		}
	}
	trim()
	return kept
}

// findMatches gives each candidate its matches, by position.
func (ix *Index[T]) findMatches(q *Query, candidates []candidate) {
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.number, b.number) })
	var positions []uint32
	for i, clause := range q.clauses {
		rest := candidates
		for c := (cursor{rest: clause.term.Data}); len(rest) > 0 && c.next(); {
			for len(rest) > 0 && rest[0].number < c.doc {
				rest = rest[1:]
			}
			if len(rest) > 0 && rest[0].number == c.doc {
				positions = c.appendPositions(positions[:0])
				for _, position := range positions {
					rest[0].matches = append(rest[0].matches, match{position, uint32(i)})
				}
			}
		}
	}
	for _, c := range candidates {
		slices.SortFunc(c.matches, func(a, b match) int {
			return cmp.Or(int(a.position)-int(b.position), int(a.clause)-int(b.clause))
		})
	}
}

// bestPassage scores the stretch that has most of the query. What is below head belongs to every passage.
func bestPassage(q *Query, matches []match, head uint32, counts []int) (best float64) {
	clear(counts)
	score := 0.0
	first := 0
	change := func(m match, by int) {
		before := saturated(float64(counts[m.clause]), 0.25)
		counts[m.clause] += by
		score += q.clauses[m.clause].weight * (saturated(float64(counts[m.clause]), 0.25) - before)
	}
	for i, m := range matches {
		change(m, 1)
		if m.position < head {
			first = i + 1
		}
		for ; first < i && matches[first].position+passageLength <= m.position; first++ {
			change(matches[first], -1)
		}
		best = max(best, score)
	}
	return best
}

// phrases scores each two neighbours of the query that the text has in that order, once.
func phrases(q *Query, matches []match, counted []int) (score float64) {
	clear(counted)
	for i, m := range matches {
		for j := i - 1; j >= 0 && counted[m.clause] == 0 && matches[j].position+phraseReach >= m.position; j-- {
			before, this := q.clauses[matches[j].clause], q.clauses[m.clause]
			if before.order+1 == this.order && matches[j].position < m.position {
				counted[m.clause] = 1
				score = score + before.weight + this.weight
			}
		}
	}
	return score
}

// pairs returns the positions where second directly follows first. Computing them for each query avoids indexing every
// pair of Chinese characters.
func (ix *Index[T]) pairs(first, second *postings) *postings {
	joined := &postings{}
	a := cursor{rest: first.Data}
	b := cursor{rest: second.Data}
	var left, right []uint32
	var scratch []byte
	for more := a.next() && b.next(); more; {
		switch {
		case a.doc < b.doc:
			more = a.next()
		case a.doc > b.doc:
			more = b.next()
		default:
			left = a.appendPositions(left[:0])
			right = b.appendPositions(right[:0])
			if shared := followed(left, right); len(shared) > 0 {
				scratch = joined.addPositions(a.doc, ix.docs[a.doc].Head, shared, scratch)
			}
			more = a.next() && b.next()
		}
	}
	return joined
}

// followed keeps those of left whose successor is in right.
func followed(left, right []uint32) []uint32 {
	kept := left[:0]
	for _, position := range left {
		for len(right) > 0 && right[0] <= position {
			right = right[1:]
		}
		if len(right) > 0 && right[0] == position+1 {
			kept = append(kept, position)
		}
	}
	return kept
}
