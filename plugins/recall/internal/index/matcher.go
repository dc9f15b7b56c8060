package index

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/plugins/recall/internal/words"
)

// A snippet has about this many characters, of which snippetLead come before the match.
const (
	snippetLength = 280
	snippetLead   = 70
)

// Matcher finds a query's words in texts. One goroutine may use it.
type Matcher struct {
	typed   []string
	weights []float64
	byStem  map[string]int
	// beginnings are those of the words that can match, by their first byte.
	beginnings [256][]string
	// bySpelling saves stemming a word twice. It holds -1 for one that does not match.
	bySpelling map[string]int
}

// Found is where one of a query's words is in a text.
type Found struct{ Start, End, clause int }

// Matcher returns one that needs the index no more.
func (q *Query) Matcher() *Matcher {
	m := &Matcher{byStem: map[string]int{}, bySpelling: map[string]int{}}
	for _, c := range q.clauses {
		if !c.supporting {
			m.byStem[c.stem] = len(m.typed)
			m.typed = append(m.typed, c.typed)
			m.weights = append(m.weights, c.weight)
			for _, beginning := range words.Beginnings(c.stem) {
				m.beginnings[beginning[0]] = append(m.beginnings[beginning[0]], beginning)
			}
		}
	}
	return m
}

// Find returns the matches in text, by their end.
func (m *Matcher) Find(text string) (found []Found) {
	var previous words.Token
	for token := range words.Tokens(text) {
		if token.Kind == words.Character && previous.Kind == words.Character && previous.End == token.Start {
			if clause, ok := m.byStem[text[previous.Start:token.End]]; ok {
				found = append(found, Found{previous.Start, token.End, clause})
			}
		}
		previous = token
		if m.mayMatch(token.Text) {
			if clause := m.clauseOf(token.Text); clause >= 0 {
				found = append(found, Found{token.Start, token.End, clause})
			}
		}
	}
	return found
}

func (m *Matcher) mayMatch(token []byte) bool {
	for _, beginning := range m.beginnings[token[0]] {
		if len(token) >= len(beginning) && string(token[:len(beginning)]) == beginning {
			return true
		}
	}
	return false
}

func (m *Matcher) clauseOf(token []byte) int {
	clause, known := m.bySpelling[string(token)]
	if !known {
		spelling := string(token)
		clause, known = m.byStem[words.Stem(spelling)]
		if !known {
			clause = -1
		}
		m.bySpelling[spelling] = clause
	}
	return clause
}

// Terms returns the query's words that were found, in its order.
func (m *Matcher) Terms(found []Found) (terms []string) {
	matched := make([]bool, len(m.typed))
	for _, f := range found {
		matched[f.clause] = true
	}
	for clause, typed := range m.typed {
		if matched[clause] && !slices.Contains(terms, typed) {
			terms = append(terms, typed)
		}
	}
	return terms
}

// Densest returns the start of the matches that lie close together and weigh most.
func (m *Matcher) Densest(found []Found) (start int) {
	counts, first := make([]int, len(m.typed)), 0
	var score, best float64
	for _, f := range found {
		counts[f.clause]++
		if counts[f.clause] == 1 {
			score += m.weights[f.clause]
		}
		for ; found[first].End+snippetLength-snippetLead < f.End; first++ {
			counts[found[first].clause]--
			if counts[found[first].clause] == 0 {
				score -= m.weights[found[first].clause]
			}
		}
		if score > best*1.001 { // not for a rounding error
			best, start = score, found[first].Start
		}
	}
	return start
}

// Snippet cuts text around a byte, between words where it can.
func Snippet(text string, around int) string {
	const slack = 20
	start := min(around, len(text))
	for n := 0; start > 0 && n < snippetLead+slack; n++ {
		r, size := utf8.DecodeLastRuneInString(text[:start])
		if n >= snippetLead && unicode.IsSpace(r) {
			break
		}
		start -= size
	}
	end := start
	for n := 0; end < len(text) && n < snippetLength+2*slack; n++ {
		r, size := utf8.DecodeRuneInString(text[end:])
		if n >= snippetLength+slack && unicode.IsSpace(r) {
			break
		}
		end += size
	}
	snippet := strings.TrimSpace(text[start:end])
	if start > 0 {
		snippet = "…" + snippet
	}
	if strings.TrimSpace(text[end:]) != "" {
		snippet += "…"
	}
	return snippet
}
