package lifecycle

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	defaultLimit = 20
	maxLimit     = 100
	// maxAnswer keeps an answer within the 4 MiB that a node reads.
	maxAnswer = 4<<20 - 4<<10
	// maxSearched is more than the longest statement takes.
	maxSearched = 16 << 10
	// A field that has all of the query in a row, or is the query, beats scattered words.
	phraseBonus = 100
	exactBonus  = 100_000
)

// Query selects records. An empty field selects all.
type Query struct {
	Text     string   `json:"query"`
	ID       string   `json:"evolution_id,omitempty"`
	Statuses []string `json:"statuses,omitempty"`
	Types    []string `json:"types,omitempty"`
	Scope    string   `json:"scope,omitempty"`
	Project  string   `json:"project,omitempty"`
	Device   string   `json:"device,omitempty"`
	Limit    int      `json:"limit,omitempty"`
}

// Found holds the best records first.
type Found struct {
	Records []Record `json:"records"`
	Count   int      `json:"count"`
}

func (q Query) selects(r Record) bool {
	is := func(wanted, value string) bool { return wanted == "" || wanted == value }
	among := func(wanted []string, value string) bool { return len(wanted) == 0 || slices.Contains(wanted, value) }
	return is(q.ID, r.ID) && is(q.Scope, r.Scope) && is(q.Project, r.Project) && is(q.Device, r.Device) &&
		among(q.Statuses, r.Status) && among(q.Types, r.Type)
}

// Heads returns the records that q selects, best first, without their evidence
// and operations, and without regard to its limit.
func Heads(ctx context.Context, q Query) ([]Record, error) {
	if len(q.Statuses) > maxLimit || len(q.Types) > maxLimit {
		return nil, sdk.Invalidf("statuses and types may hold %d values each.", maxLimit)
	}
	for _, status := range q.Statuses {
		if err := checkStatus(status); err != nil {
			return nil, err
		}
	}
	type hit struct {
		head          Record
		score, status int
		updated       time.Time
	}
	var hits []hit
	text := newSearch(q.Text)
	for e, err := range entries(ctx) {
		if err != nil {
			return nil, err
		}
		if !q.selects(e.Head) {
			continue
		}
		if score := text.score(e.Head); score > 0 {
			updated, _ := time.Parse(time.RFC3339, e.Head.UpdatedAt) // checked when it was stored
			hits = append(hits, hit{e.Head, score, slices.Index(Statuses, e.Head.Status), updated})
		}
	}
	slices.SortStableFunc(hits, func(a, b hit) int {
		return cmp.Or(b.score-a.score, a.status-b.status, b.updated.Compare(a.updated))
	})
	heads := make([]Record, len(hits))
	for i, h := range hits {
		heads[i] = h.head
	}
	return heads, nil
}

// Find returns whole records, as many as q's limit and the size of an answer allow.
func Find(ctx context.Context, q Query) (Found, error) {
	heads, err := Heads(ctx, q)
	if err != nil {
		return Found{}, err
	}
	limit := min(cmp.Or(max(q.Limit, 0), defaultLimit), maxLimit, len(heads))
	records := []Record{}
	budget := maxAnswer
	for _, head := range heads[:limit] {
		s, err := load(ctx, head.ID)
		if err != nil {
			return Found{}, err
		}
		if s.exists() && q.selects(s.Record) && s.size <= budget { // it may have changed since the scan
			records = append(records, s.Record)
			budget -= s.size
		}
	}
	return Found{records, len(records)}, nil
}

// search is a text in the forms in which it is compared.
type search struct {
	folded, phrase string
	terms          map[string]bool
}

func unspaced(r rune) bool {
	return r >= utf8.RuneSelf && unicode.In(r, unicode.Han, unicode.Hiragana, unicode.Katakana)
}

// newSearch takes words as terms, and pairs of characters where no space ends a word.
func newSearch(text string) search {
	text = strings.TrimSpace(text[:min(len(text), maxSearched)])
	s := search{folded: textutil.Fold(text), terms: map[string]bool{}}
	var spaced strings.Builder
	var previous rune
	for _, r := range s.folded {
		switch {
		case unspaced(r):
			spaced.WriteString(" " + string(r) + " ")
			if unspaced(previous) {
				s.terms[string([]rune{previous, r})] = true
			}
		case unicode.IsLetter(r) || unicode.IsNumber(r) || unicode.IsMark(r):
			spaced.WriteRune(r)
		default:
			spaced.WriteByte(' ')
		}
		previous = r
	}
	words := strings.Fields(spaced.String())
	for _, word := range words {
		if first, _ := utf8.DecodeRuneInString(word); !unspaced(first) {
			s.terms[word] = true
		}
	}
	if len(words) > 0 {
		s.phrase = " " + strings.Join(words, " ") + " "
	}
	return s
}

// score is zero for a record that has nothing of the text. An empty text finds all alike.
func (s search) score(r Record) int {
	if s.folded == "" {
		return 1
	}
	points := 5*s.in(r.CanonicalKey) + 4*s.in(r.Title) + 3*s.in(r.Statement) + 2*s.in(strings.Join(r.Tags, " "))
	if s.terms[strings.TrimPrefix(r.ID, "evo_")] { // without the prefix, which every record shares
		points += phraseBonus
	}
	return points
}

func (s search) in(text string) (points int) {
	field := newSearch(text)
	for term := range field.terms {
		if s.terms[term] {
			points++
		}
	}
	if field.folded == s.folded {
		points += exactBonus
	} else if s.phrase != "" && strings.Contains(field.phrase, s.phrase) {
		points += phraseBonus
	}
	return points
}
