package toolsearch

import (
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk/words"
)

// What is read of a query, however long it is.
const (
	maxQueryBytes = 1024
	maxQueryWords = 48
)

// What a word counts for, where an ordinary one counts 1.
const (
	// valueWeight is for the words within a URL, a path, a quotation or another value.
	valueWeight    = 0.25
	vagueWeight    = 0.45
	compoundWeight = 0.5
	// verbWeight is for the first word, which in a command is the action.
	verbWeight = 1.15
	// repeatWeight is for a term that another clause has with a greater weight.
	repeatWeight = 0.5
)

// maxParticleGap is how many words may part a verb from its particle, as in "turn the hall light off".
const maxParticleGap = 3

// query is a request in the terms of one Index.
type query struct {
	clauses []clause
	// hints are too vague to make a document match, and only order those that do.
	hints []clause
	// isQuestion is set if the request asks for information.
	isQuestion bool
}

// clause has the terms that one word, phrase or value may stand for.
type clause []reading

type reading struct {
	term   *term
	weight float32
	// strongest is set in one reading of each term of a query.
	strongest bool
}

func (c *clause) add(t *term, weight float32) {
	if t == nil {
		return
	}
	if at := slices.IndexFunc(*c, func(r reading) bool { return r.term == t }); at >= 0 {
		(*c)[at].weight = max((*c)[at].weight, weight)
	} else {
		*c = append(*c, reading{term: t, weight: weight})
	}
}

type queryWord struct {
	text, stem string
	weight     float32
	// literal is set for a word of a value, which stands only for itself.
	literal bool
}

type parser struct {
	query
	index     *Index
	thesaurus *thesaurus
	words     []queryWord
	// room is how many more words and values are read.
	room   int
	quoted bool
}

func (ix *Index) parse(text string) query {
	p := parser{index: ix, thesaurus: loadThesaurus(), words: make([]queryWord, 0, 16), room: maxQueryWords}
	for piece := range strings.FieldsSeq(text) {
		if p.room > 0 {
			p.readPiece(piece)
		}
	}
	p.isQuestion = len(p.words) > 0 && p.thesaurus.is(questionWord, p.words[0].stem)
	if len(p.words) > 1 {
		p.words[0].weight *= verbWeight
	}
	for i := range p.words {
		p.addPhrase(p.words[i:])
	}
	for i, w := range p.words {
		p.addWord(w)
		if i > 0 && !w.literal { // "check out" may be "checkout"
			p.addTerm(ix.spellings[p.words[i-1].text+w.text], compoundWeight)
		}
	}
	p.discountRepeats()
	return p.query
}

// readPiece reads what lies between two spaces.
func (p *parser) readPiece(piece string) {
	const opening, closing = "\"'“‘", "\"'”’"
	piece = strings.TrimRight(strings.TrimLeft(piece, "`(<["), "`)>].,;:!?")
	first, _ := utf8.DecodeRuneInString(piece)
	last, _ := utf8.DecodeLastRuneInString(piece)
	// A query that starts with a quotation mark is no quotation within a request.
	quoted := p.quoted || len(p.words) > 0 && strings.ContainsRune(opening, first)
	p.quoted = quoted && !strings.ContainsRune(closing, last)
	piece = strings.TrimRight(strings.TrimLeft(piece, opening), closing)

	kind, extension := kindOfValue(piece)
	if kind != "" {
		p.room--
		p.addRelated(&p.clauses, kind, 1)
	} else if len(p.words) > 0 && isCapitalized(piece) && !p.knows(strings.ToLower(piece)) {
		p.addRelated(&p.hints, properName, 1)
	}
	for word, tokenKind := range split(piece) {
		if p.room--; p.room < 0 {
			return
		}
		w := queryWord{text: string(word), weight: 1}
		w.stem = words.Stem(w.text)
		if (kind != "" || quoted) && w.text != extension {
			w.weight, w.literal = valueWeight, true
		}
		if tokenKind == words.Compound {
			p.addTerm(p.index.terms[w.stem], compoundWeight)
		} else if !p.thesaurus.is(determiner, w.stem) {
			p.words = append(p.words, w)
		}
	}
}

func (p *parser) knows(word string) bool {
	stem := words.Stem(word)
	return words.IsStop(word) || p.index.terms[stem] != nil || p.thesaurus.has(word, stem)
}

// addPhrase adds the longest phrase of the thesaurus that rest starts with.
func (p *parser) addPhrase(rest []queryWord) {
	if rest[0].literal || !p.thesaurus.continues[rest[0].stem] {
		return
	}
	key, phrase := rest[0].stem, ""
	for i := 1; i < len(rest) && p.thesaurus.continues[key]; i++ {
		if key += " " + rest[i].stem; p.thesaurus.related[key] != nil {
			phrase = key
		}
	}
	for i := 2; phrase == "" && i < min(len(rest), 2+maxParticleGap); i++ {
		if p.thesaurus.is(particle, rest[i].stem) {
			phrase = rest[0].stem + " " + rest[i].stem
		}
	}
	p.addRelated(&p.clauses, phrase, 1)
}

func (p *parser) addWord(w queryWord) {
	switch {
	case words.IsStop(w.text):
		p.addRelated(&p.hints, w.stem, w.weight*vagueWeight)
		return
	case w.literal:
		p.addTerm(p.index.terms[w.stem], w.weight)
		return
	case p.thesaurus.is(vagueWord, w.stem):
		w.weight *= vagueWeight
	}
	own := p.index.terms[w.stem]
	c := p.related(nil, p.thesaurus.key(w.text, w.stem), w.weight)
	c.add(own, w.weight)
	if own == nil && !p.thesaurus.has(w.text, w.stem) {
		p.index.guess(w.text, func(t *term, weight float32) { c.add(t, w.weight*weight) })
	}
	p.clauses = append(p.clauses, c)
}

func (p *parser) addTerm(t *term, weight float32) {
	if t != nil {
		p.clauses = append(p.clauses, clause{{term: t, weight: weight}})
	}
}

func (p *parser) addRelated(to *[]clause, key string, weight float32) {
	if c := p.related(nil, key, weight); c != nil {
		*to = append(*to, c)
	}
}

// related adds to c the terms that the thesaurus has for a key.
func (p *parser) related(c clause, key string, weight float32) clause {
	relations := p.thesaurus.related[key]
	c = slices.Grow(c, len(relations))
	for _, r := range relations {
		c.add(p.index.terms[r.stem], weight*r.weight)
	}
	return c
}

// discountRepeats keeps several words for one thing from outweighing the rest of the query.
func (p *parser) discountRepeats() {
	all := slices.Concat(p.clauses, p.hints)
	strongest := map[*term]*reading{}
	for _, c := range all {
		for i, r := range c {
			if other := strongest[r.term]; other == nil || r.weight > other.weight {
				strongest[r.term] = &c[i]
			}
		}
	}
	for _, c := range all {
		for i := range c {
			if c[i].strongest = strongest[c[i].term] == &c[i]; !c[i].strongest {
				c[i].weight *= repeatWeight
			}
		}
	}
}
