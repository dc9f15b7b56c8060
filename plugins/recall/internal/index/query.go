package index

import (
	"bytes"
	"cmp"
	"math"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk/words"
)

const (
	// maxTokens is how many tokens of a query count.
	maxTokens = 256
	// maxGuessed bounds the unknown words of a query that the vocabulary is scanned for.
	maxGuessed = 8
	maxGuesses = 4
	// Shorter words are one edit away from too many others.
	minTypoLength   = 5
	minPrefixLength = 4

	// What a clause counts for, beside a plain word.
	guessWeight     = 0.6
	partWeight      = 0.4
	characterWeight = 0.5

	// A snippet has about this many characters, of which snippetLead come before the match.
	snippetLength = 280
	snippetLead   = 70
)

// clause is one thing that a query looks for.
type clause struct {
	// typed is the query's word for it.
	typed string
	stem  string
	term  *postings
	// weight includes the term's rarity.
	weight float64
	// A supporting clause adds to a hit's score, but makes no hit by itself.
	supporting bool
	// order is its position among the query's tokens.
	order int
}

// Query is a question in one index's terms. It is valid until that changes; its Matcher lasts.
type Query struct {
	clauses []clause
	// Guesses has the words that stand in for each word that no document has.
	Guesses map[string][]string
}

type queryToken struct {
	words.Token
	text string
}

func tokensOf(text string) (tokens []queryToken) {
	for token := range words.Tokens(text) {
		tokens = append(tokens, queryToken{token, string(token.Text)})
		if len(tokens) == maxTokens {
			break
		}
	}
	// IT and US are no stop words, unless all is in capitals. Characters stay, for their pairs.
	allCaps := text == strings.ToUpper(text)
	isStop := func(t queryToken) bool {
		typed := text[t.Start:t.End]
		return t.Kind != words.Character && words.IsStop(t.text) &&
			(allCaps || len(typed) == 1 || typed != strings.ToUpper(typed))
	}
	if significant := slices.DeleteFunc(slices.Clone(tokens), isStop); len(significant) > 0 {
		return significant
	}
	return tokens
}

// Rarity is the weight of a word that so many documents have.
func (ix *Index[T]) Rarity(documents float64) float64 {
	return math.Log(1 + (float64(ix.texts)-documents+0.5)/(documents+0.5))
}

// Parse prepares a query.
func (ix *Index[T]) Parse(text string) *Query {
	tokens := tokensOf(text)
	q := &Query{Guesses: map[string][]string{}}
	seen := map[string]bool{}
	add := func(stem string, c clause) bool {
		c.stem = stem
		if seen[stem] {
			return true
		}
		frequency := float64(ix.frequency(c.term))
		seen[stem] = frequency > 0
		if seen[stem] {
			c.weight *= ix.Rarity(frequency)
			q.clauses = append(q.clauses, c)
		}
		return seen[stem]
	}
	guessed := 0
	for i, token := range tokens {
		stem := words.Stem(token.text)
		c := clause{typed: strings.ToLower(text[token.Start:token.End]), term: ix.term(stem), weight: 1, order: i}
		if token.Kind == words.Character {
			before := i > 0 && adjacent(tokens[i-1], token)
			after := i+1 < len(tokens) && adjacent(token, tokens[i+1])
			if before && c.term != nil && ix.term(tokens[i-1].text) != nil && !seen[tokens[i-1].text+stem] {
				pair := c
				pair.typed = tokens[i-1].text + stem
				pair.term = ix.pairs(ix.term(tokens[i-1].text), c.term)
				add(pair.typed, pair)
			}
			if before || after {
				c.weight, c.supporting = characterWeight, true
			}
		}
		switch {
		case add(stem, c) && token.Kind == words.Compound:
			q.discountParts(tokens, i)
		case !seen[stem] && token.Kind != words.Character && guessed < maxGuessed:
			guessed++
			for _, guess := range ix.guesses(token.text) {
				c.term = ix.term(words.Stem(guess))
				c.weight = guessWeight
				add(words.Stem(guess), c)
				q.Guesses[c.typed] = append(q.Guesses[c.typed], guess)
			}
		}
	}
	q.freeCharacters(tokens)
	return q
}

// freeCharacters lets a character make a hit by itself where it seems to be a word: in a
// longer run, with no neighbour that forms a pair with it in any document.
func (q *Query) freeCharacters(tokens []queryToken) {
	paired := map[int]bool{}
	for _, c := range q.clauses {
		token := tokens[c.order]
		isPair := token.Kind == words.Character && c.stem != token.text
		if isPair && !words.IsStop(token.text) && !words.IsStop(tokens[c.order-1].text) {
			paired[c.order-1], paired[c.order] = true, true
		}
	}
	joined := func(i int) bool { return i >= 0 && i+1 < len(tokens) && adjacent(tokens[i], tokens[i+1]) }
	for i, c := range q.clauses {
		at := c.order
		inLongerRun := joined(at-2) && joined(at-1) || joined(at-1) && joined(at) || joined(at) && joined(at+1)
		if c.supporting && inLongerRun && !paired[at] && !words.IsStop(c.stem) {
			q.clauses[i].supporting = false
		}
	}
}

func adjacent(a, b queryToken) bool {
	return a.Kind == words.Character && b.Kind == words.Character && a.Position+1 == b.Position
}

// discountParts lets an identifier that a document has outweigh its pieces.
func (q *Query) discountParts(tokens []queryToken, compound int) {
	for i := range q.clauses {
		if c := &q.clauses[i]; c.order < compound && tokens[c.order].Start >= tokens[compound].Start {
			c.weight *= partWeight
		}
	}
}

// guesses returns the commonest words that are a typo away from word, or start with it.
func (ix *Index[T]) guesses(word string) []string {
	singular, plural := strings.CutSuffix(word, "s") // such as gpus
	if plural && len(singular) > 1 && ix.frequency(ix.term(singular)) > 0 {
		return []string{singular}
	}
	length := utf8.RuneCountInString(word)
	if length < minPrefixLength {
		return nil
	}
	// A number that differs is another number.
	mayBeTypo := length >= minTypoLength && !strings.ContainsFunc(word, unicode.IsDigit)
	var near []string
	frequency := map[string]int{}
	typed := []byte(word)
	bare := words.TrimEnding(typed)
	bareCounts := utf8.RuneCount(bare) >= minTypoLength
	for spelling := range eachSpelling(ix.spellings) {
		if bytes.HasPrefix(spelling, typed) || mayBeTypo &&
			(oneEditApart(typed, spelling) || bareCounts && oneEditApart(bare, words.TrimEnding(spelling))) {
			if documents := ix.frequency(ix.termSpelled(spelling)); documents > 0 {
				near = append(near, string(spelling))
				frequency[string(spelling)] = documents
			}
		}
	}
	slices.SortFunc(near, func(a, b string) int { return cmp.Or(frequency[b]-frequency[a], cmp.Compare(a, b)) })
	return near[:min(len(near), maxGuesses)]
}

// oneEditApart reports whether a letter added, dropped, changed or swapped with the next makes a into b.
func oneEditApart(a, b []byte) bool {
	if len(a) > len(b)+utf8.UTFMax || len(b) > len(a)+utf8.UTFMax {
		return false
	}
	for {
		x, xSize := utf8.DecodeRune(a)
		y, ySize := utf8.DecodeRune(b)
		restA, restB := a[xSize:], b[ySize:]
		if x != y || xSize == 0 {
			return bytes.Equal(restA, restB) || bytes.Equal(restA, b) || bytes.Equal(a, restB) ||
				bytes.HasPrefix(restA, b[:ySize]) && bytes.HasPrefix(restB, a[:xSize]) &&
					bytes.Equal(restA[ySize:], restB[xSize:])
		}
		a, b = restA, restB
	}
}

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
	counts := make([]int, len(m.typed))
	first := 0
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
