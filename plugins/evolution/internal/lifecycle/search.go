package lifecycle

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	// maxSearched is more than the longest statement takes.
	maxSearched = 16 << 10
	// A field that has all of the query in a row, or is the query, beats scattered words.
	phraseBonus, exactBonus = 100, 100_000
)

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
	return 5*s.in(r.CanonicalKey) + 4*s.in(r.Title) + 3*s.in(r.Statement) + 2*s.in(strings.Join(r.Tags, " ")) +
		s.inID(r.ID)
}

// inID leaves out the prefix, which every record shares.
func (s search) inID(id string) int {
	if s.terms[strings.TrimPrefix(id, "evo_")] {
		return phraseBonus
	}
	return 0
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
