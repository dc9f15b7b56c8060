package recall

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/index"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// docs/internals/ranking.md has the measurements behind these.
const (
	// rerankDepth is how many documents are reranked, with up to two passages each.
	rerankDepth = vectors.MaxPassages / 2
	// rerankWeight is what a unit of the reranker's log-odds adds to a score.
	rerankWeight = 2
	// The passage around the query's words has this many bytes before their start, and after it.
	passageLead, passageRest = 80, 300
	maxPassage               = 500
)

// rerank lets the reranking model's opinion reorder the first of a ranking. If there is none, it leaves the ranking as
// it is, and returns a note that says why.
func (r *recall) rerank(
	ctx context.Context, ranking []*ranked, matcher *index.Matcher, query string,
) (note string, err error) {
	if len(ranking) < 2 {
		return "", nil
	}
	ranking = ranking[:min(len(ranking), rerankDepth)]
	var passages []string
	var owners []*ranked
	at := 0
	for d, err := range library.GetMany(ctx, pathsOf(ranking)) {
		if err != nil {
			return "", err
		}
		for _, passage := range passagesOf(d, ranking[at], matcher) {
			passages, owners = append(passages, passage), append(owners, ranking[at])
		}
		at++
	}
	if len(passages) == 0 {
		return "", nil
	}
	rated := r.vectors.Rerank(ctx, vectors.Passages{Query: query, Texts: passages})
	if len(rated.Scores) != len(passages) {
		return "These results are not reranked, since the reranking model is unavailable. " + rated.Reason, nil
	}
	// From the worst up, so that no document falls behind those that were not reranked.
	worst := slices.Min(rated.Scores)
	for i, item := range owners {
		item.RerankScore = max(item.RerankScore, rerankWeight*(rated.Scores[i]-worst)*statusFactor(item.Entry))
	}
	sortByScore(ranking)
	return "", nil
}

// passagesOf returns a document's best passage by words and its nearest section, each under its title.
func passagesOf(d library.Document, item *ranked, matcher *index.Matcher) (passages []string) {
	if !d.Exists() {
		return nil
	}
	p := catalog.Parse(d.Path, d.Text())
	body := p.Body()
	if found := matcher.Find(body); len(found) > 0 {
		at := matcher.Densest(found)
		passages = append(passages, p.Title()+"\n"+wordsBetween(body, at-passageLead, at+passageRest))
	}
	start, length := 0, maxPassage // without a vector and without words, the start must do
	if item.near.Sequence == d.Sequence {
		start, length = min(item.near.Offset, len(body)), min(cmp.Or(item.near.Length, length), length)
	} else if passages != nil {
		return passages
	}
	section := strings.ToValidUTF8(body[start:min(start+length, len(body))], "")
	return append(passages, p.Title()+"\n"+strings.TrimSpace(section))
}

// wordsBetween cuts text at two bytes, and drops the words that this breaks, unless they are very long.
func wordsBetween(text string, start, end int) string {
	const maxWord = 40
	part := text[max(start, 0):min(end, len(text))]
	if at := strings.IndexByte(part, ' '); start > 0 && at >= 0 && at < maxWord {
		part = part[at+1:]
	}
	if at := strings.LastIndexByte(part, ' '); end < len(text) && at >= 0 && len(part)-at < maxWord {
		part = part[:at]
	}
	return strings.ToValidUTF8(part, "")
}
