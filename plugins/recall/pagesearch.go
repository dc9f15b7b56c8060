package recall

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/index"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
	"github.com/nexusd/nexusd/sdk/vectors"
)

// statusTimeout keeps a frozen vector plugin from holding up a page.
const statusTimeout = 3 * time.Second

// piece is a part of a text, which is Marked if it matches the query.
type piece struct {
	Text   string
	Marked bool
}

// highlight joins matches that overlap, as a word and its parts do.
func highlight(matcher *index.Matcher, text string) (pieces []piece) {
	found := matcher.Find(text)
	done := 0
	slices.SortFunc(found, func(a, b index.Found) int { return cmp.Compare(a.Start, b.Start) })
	for len(found) > 0 {
		start, end := found[0].Start, found[0].End
		for ; len(found) > 0 && found[0].Start <= end; found = found[1:] {
			end = max(end, found[0].End)
		}
		pieces = append(pieces, piece{text[done:start], false}, piece{text[start:end], true})
		done = end
	}
	return append(pieces, piece{text[done:], false})
}

// hitView is a result with the reasons for its rank. A rank is zero if that ranking does not have it.
type hitView struct {
	*ranked
	Title, Snippet []piece
	Words, Fields  string
	Cosine         float64
}

var fieldNames = strings.NewReplacer("filename", "file name", "frontmatter", "front matter", "path", "folders",
	"exact_query", "as a phrase")

var (
	headingLine = textutil.NewRegexp(`(?m)^#{1,6} +(.*)\n+`)
	inlineLink  = textutil.NewRegexp(`\[([^\[\]]+)\]\([^()\s]*\)`)
)

func hitViewOf(h hit, matcher *index.Matcher) hitView {
	// The snippet loses the title, and the marks of Markdown that disturb most.
	snippet := strings.TrimPrefix(h.Snippet, "# "+h.Title+"\n")
	snippet = inlineLink.ReplaceAllString(headingLine.ReplaceAllString(snippet, "$1 · "), "$1")
	return hitView{
		ranked: h.ranked, Title: highlight(matcher, h.Title), Snippet: highlight(matcher, snippet), Cosine: h.Cosine,
		Words: strings.Join(h.MatchedTerms, ", "), Fields: fieldNames.Replace(strings.Join(h.MatchedFields, ", ")),
	}
}

type searchView struct {
	searchInput
	// Searched is false without a query, and after a refusal.
	Searched bool
	Hits     []hitView
	// Full is a list that was cut at its usual length.
	Full    bool
	Guesses map[string][]string
	Note    string
	Vectors vectors.Status
}

// searchFor runs the request's query as recall_search would.
func (r *recall) searchFor(req *http.Request) (searchView, error) {
	view := searchView{searchInput: searchInput{
		Query: req.FormValue("q"), Kind: req.FormValue("kind"), Prefix: req.FormValue("path"),
		MaxResults: number(req, "most"),
	}}
	if isBlank(view.Query) {
		return view, nil
	}
	out, err := r.search(req.Context(), view.searchInput)
	for _, h := range out.Results {
		view.Hits = append(view.Hits, hitViewOf(h, out.matcher))
	}
	view.Searched = err == nil
	view.Full = view.MaxResults == 0 && out.Count == defaultResults
	view.Guesses, view.Note, view.Vectors = out.Guesses, out.Note, out.vectors
	return view, err
}

func (r *recall) showSearch(w http.ResponseWriter, req *http.Request) error {
	view, err := r.searchFor(req)
	return templates().For(req).ShowProblem(w, "search.html", view, err)
}

func (r *recall) showRanking(w http.ResponseWriter, req *http.Request) error {
	view, err := r.searchFor(req)
	if !view.Searched {
		ctx, cancel := context.WithTimeoutCause(req.Context(), statusTimeout,
			sdk.Errorf(sdk.Unavailable, "The vector plugin does not answer."))
		defer cancel()
		view.Vectors = r.vectors.Status(ctx, false)
	}
	return templates().For(req).ShowProblem(w, "ranking.html", view, err)
}
