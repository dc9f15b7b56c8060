package notes

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	defaultResults = 8
	maxResults     = 100
	maxQueryBytes  = 1024

	wholeQueryPoints = 12
)

// searchable is a note's title, summary, tags, path and category, folded.
type searchable [5]string

var fieldPoints = [len(searchable{})]int{8, 5, 4, 3, 2}

func searchableOf(m metadata) searchable {
	// What every path has would match every note.
	name := m.Path[len(pathRoot) : len(m.Path)-len(pathExtension)]
	return searchable{
		textutil.Fold(m.Title), textutil.Fold(m.Summary), textutil.Fold(strings.Join(m.Tags, "\n")),
		textutil.Fold(name), textutil.Fold(categoryOf(m.Path)),
	}
}

func (s searchable) score(terms []string, whole string) (score int) {
	bonus := 0
	for i, field := range s {
		for _, term := range terms {
			if strings.Contains(field, term) {
				score += fieldPoints[i]
			}
		}
		if strings.Contains(field, whole) {
			bonus = wholeQueryPoints
		}
	}
	return score + bonus
}

type summary struct {
	reference
	Category       string    `json:"category,omitempty"`
	Title          string    `json:"title,omitempty"`
	Summary        string    `json:"summary,omitempty"`
	Tags           []string  `json:"tags,omitempty"`
	UpdatedAt      time.Time `json:"updated_at"`
	ContainsSecret bool      `json:"contains_secret"`
	Score          int       `json:"score,omitempty"`
}

func (n *note) summarize(score int) summary {
	return summary{n.reference(), categoryOf(n.Path), n.Title, n.Summary, n.Tags, n.UpdatedAt, n.ContainsSecret, score}
}

type searchHits struct {
	envelope
	Query        string    `json:"query"`
	Results      []summary `json:"results"`
	Count        int       `json:"count"`
	MetadataOnly bool      `json:"metadata_only"`
}

// search also finds a note by its id, so that an audit record can be traced.
func (v *vault) search(ctx context.Context, query string, limit int) (searchHits, error) {
	query = oneLine(query)
	if query == "" {
		return searchHits{}, sdk.Errorf(codeMissingQuery, "query is required.")
	}
	whole := textutil.Fold(textutil.Truncate(query, maxQueryBytes))
	terms := strings.FieldsFunc(whole, func(r rune) bool {
		return !unicode.In(r, unicode.Letter, unicode.Digit, unicode.Mark) && r != '-' && r != '_'
	})
	terms = slices.Compact(slices.Sorted(slices.Values(terms)))
	if len(terms) == 0 || len(query) > maxQueryBytes {
		return searchHits{}, sdk.Errorf(codeInvalidQuery,
			"query needs a letter or digit, and may have %d bytes.", maxQueryBytes)
	}
	if limit <= 0 || limit > maxResults {
		limit = defaultResults
	}
	x, err := v.open(ctx)
	if err != nil {
		return searchHits{}, err
	}
	type hit struct {
		*note
		score int
	}
	var hits []hit
	for _, n := range x.byPath {
		if n.id == whole {
			hits = append(hits, hit{n, wholeQueryPoints})
		} else if score := n.searchable.score(terms, whole); score > 0 {
			hits = append(hits, hit{n, score})
		}
	}
	slices.SortFunc(hits, func(a, b hit) int { return cmp.Or(b.score-a.score, strings.Compare(a.Path, b.Path)) })
	found := searchHits{Query: query, Results: []summary{}, Count: min(len(hits), limit), MetadataOnly: true}
	for _, h := range hits[:found.Count] {
		found.Results = append(found.Results, h.summarize(h.score))
	}
	return found, nil
}
