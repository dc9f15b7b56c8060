package recall

import (
	"cmp"
	"slices"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// docs/internals/ranking.md has the measurements behind these.
const (
	// fusionDepth is how many documents each ranking offers, at least.
	fusionDepth = 100
	// A closeness of 1 adds meaningWeight to the score by words. In a library of under about 200 documents words
	// score less, so there it adds as much as meaningWords rare ones.
	meaningWeight = 20
	meaningWords  = 4
	// maxVectorOnly is the worst vector rank of a document that is listed though it shares no word with the query.
	maxVectorOnly = 10
)

// ranked is a document with its rank in each ranking, from 1, or zero if it is absent.
type ranked struct {
	*catalog.Entry
	WordRank, VectorRank                 int
	WordScore, MeaningScore, RerankScore float64
	// Section is the heading over the part that is nearest in meaning, and SectionStart that part's first words.
	Section, SectionStart string
	near                  vectors.Hit
}

// Score orders the results.
func (r *ranked) Score() float64 { return r.WordScore + r.MeaningScore + r.RerankScore }

// nearest ranks the vector plugin's hits, without those that have gone since.
func (r *recall) nearest(hits []vectors.Hit, within scope) (nearest []*ranked) {
	for _, hit := range hits {
		entry := r.catalog.Lookup(hit.ID)
		if entry != nil && !entry.Deleted() && hit.Cosine > 0 && within.has(hit.ID) {
			nearest = append(nearest, &ranked{Entry: entry, VectorRank: len(nearest) + 1, near: hit})
		}
	}
	return nearest
}

// fuse adds up the scores of both rankings, and returns the best first. Unlike ranks, scores show how sure each side
// is: a document that is far ahead by its words stays ahead, whatever the model makes of it.
//
// While vectors are being built, a document may be missing from nearest only because it has none yet. It then keeps its
// rank by words, or all that were embedded before it would overtake it.
func fuse(byWords catalog.Found, nearest []*ranked, building bool) (all []*ranked) {
	weight := min(meaningWeight, meaningWords*byWords.RareWord)
	byPath := map[string]*ranked{}
	// A document that is not among the nearest is taken to be as close as the last of them. In a large library that is
	// well above zero.
	unlisted := 0.0
	for _, item := range nearest {
		item.MeaningScore = weight * item.near.Closeness * statusFactor(item.Entry)
		byPath[item.Path], unlisted = item, item.near.Closeness
	}
	var unrated []*ranked
	for i, hit := range byWords.Hits {
		item, listed := byPath[hit.Value.Path]
		if !listed {
			item = &ranked{Entry: hit.Value, MeaningScore: weight * unlisted * statusFactor(hit.Value)}
		}
		item.WordRank, item.WordScore = i+1, hit.Score
		if building && !listed {
			unrated = append(unrated, item)
		} else {
			all = append(all, item)
		}
	}
	for i, item := range nearest[:min(len(nearest), maxVectorOnly)] {
		// Something is always nearest, so any other document that shares no word must be more than half as close.
		if item.WordRank == 0 && (i == 0 || item.near.Closeness > nearest[0].near.Closeness/2) {
			all = append(all, item)
		}
	}
	sortByScore(all)
	for _, item := range unrated {
		at := item.WordRank - 1
		item.MeaningScore = 0
		if at < len(all) { // it draws level with the one that it displaces, so that reranking starts from this order
			item.MeaningScore = max(0, all[at].Score()-item.WordScore)
		}
		all = slices.Insert(all, at, item)
	}
	return all
}

func sortByScore(all []*ranked) {
	slices.SortStableFunc(all, func(a, b *ranked) int { return cmp.Compare(b.Score(), a.Score()) })
}

func pathsOf(ranking []*ranked) []string {
	paths := make([]string, len(ranking))
	for i, item := range ranking {
		paths[i] = item.Path
	}
	return paths
}

func currentFirst(all []*ranked) []*ranked {
	slices.SortStableFunc(all, func(a, b *ranked) int {
		return cmp.Compare(statusFactor(b.Entry), statusFactor(a.Entry))
	})
	return all
}
