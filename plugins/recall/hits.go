package recall

import (
	"context"
	"math"
	"net/url"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/index"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
)

// hit is one result of a search.
type hit struct {
	ID            string            `json:"id"`
	Path          string            `json:"path"`
	Title         string            `json:"title"`
	URL           string            `json:"url"`
	Author        string            `json:"author,omitempty"`
	Snippet       string            `json:"snippet"`
	FrontMatter   map[string]string `json:"frontmatter"`
	MatchedTerms  []string          `json:"matched_terms,omitempty"`
	MatchedFields []string          `json:"matched_fields,omitempty"`
	// The ranks and the cosine are given where vectors had a say.
	LexicalRank int     `json:"lexical_rank,omitempty"`
	VectorRank  int     `json:"vector_rank,omitempty"`
	Cosine      float64 `json:"cosine,omitempty"`

	ranked *ranked
	// section is the heading over the part that is nearest in meaning, and sectionStart that part's first words.
	section, sectionStart string
}

func describeHits(ctx context.Context, ranking []*ranked, matcher *index.Matcher, query string) ([]hit, error) {
	paths := make([]string, len(ranking))
	for i, item := range ranking {
		paths[i] = item.Path
	}
	hits := make([]hit, 0, len(ranking))
	for d, err := range library.GetMany(ctx, paths) {
		if err != nil {
			return nil, err
		}
		item := ranking[0]
		ranking = ranking[1:]
		if d.Exists() {
			h := describeHit(d, item, matcher, query)
			h.URL = sdk.PublicURL(ctx) + "?path=" + url.QueryEscape(d.Path) + "#recall/library"
			hits = append(hits, h)
		}
	}
	return hits, nil
}

func describeHit(d library.Document, item *ranked, matcher *index.Matcher, query string) hit {
	p := catalog.Parse(d.Path, d.Text())
	h := hit{ID: d.Path, Path: d.Path, Title: p.Title(), Author: d.Author, FrontMatter: p.Fields, ranked: item}
	if item.vector > 0 {
		h.LexicalRank, h.VectorRank, h.Cosine = item.lexical, item.vector, math.Round(1000*item.near.Cosine)/1000
	}
	body, around := p.Body(), 0
	if item.near.Sequence == d.Sequence {
		around = item.near.Offset
		h.section, h.sectionStart = sectionAt(body, around)
	}
	if item.lexical > 0 {
		var all, found []index.Found
		for _, field := range [][2]string{
			{"filename", p.Name()}, {"frontmatter", p.Labels()}, {"title", h.Title}, {"path", p.Folders()},
			{"body", body},
		} {
			found = matcher.Find(field[1])
			if len(found) > 0 {
				all, h.MatchedFields = append(all, found...), append(h.MatchedFields, field[0])
			}
		}
		h.MatchedTerms = matcher.Terms(all)
		if len(found) > 0 {
			around = matcher.Densest(found)
		}
		if strings.Contains(strings.ToLower(body), strings.ToLower(strings.TrimSpace(query))) {
			h.MatchedFields = append(h.MatchedFields, "exact_query")
		}
	}
	h.Snippet = index.Snippet(body, around)
	return h
}

// sectionAt returns the last heading that starts at or before a byte, and the words after both.
func sectionAt(body string, offset int) (heading, start string) {
	const maxHeading, maxStart = 120, 200
	end := 0
	for h := range markdown.Headings(body) {
		if h.Start > offset {
			break
		}
		heading, end = h.Text, h.End
	}
	return markdown.OneLine(heading, maxHeading), markdown.OneLine(body[min(max(offset, end), len(body)):], maxStart)
}
