package workflow

import (
	"regexp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/sdk/textutil"
)

// unspaced are the scripts in which no space ends a word. Each of their characters
// counts as one, so that a keyword matches wherever its characters stand together.
const unspaced = `\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}`

// wordPattern keeps pg_restore, c++ and c# whole, and splits nginx.conf and blue-green.
var wordPattern = regexp.MustCompile(`[` + unspaced + `\p{So}]|(?:[^\PL` + unspaced + `]|[\pN\pM_])+(?:\+\+|#\B)?`)

// fillers may stand between the words of a keyword: "rotate logs" is in "rotate the logs".
var fillers = wordsOf("a an the my our your this that these those all 个 的")

// wordsOf returns the words of text, without their English inflections.
func wordsOf(text string) []string {
	words := wordPattern.FindAllString(textutil.Fold(text), -1)
	for i, word := range words {
		words[i] = stem(word)
	}
	return words
}

// shortSyllable is a word whose e counts: note is not not, and noted is note.
var shortSyllable = regexp.MustCompile(`^[^aeiou]*[aeiou][^aeiouwxy]$`)

// stem drops inflections only. A search engine's stemmer would also make product of production.
func stem(word string) string {
	if strings.ContainsFunc(word, func(r rune) bool { return r < 'a' || r > 'z' }) {
		return word
	}
	if len(word) > 2 && !strings.HasSuffix(word, "ss") {
		word = strings.TrimSuffix(word, "s")
	}
	for _, ending := range []string{"ing", "ed"} {
		rest, ok := strings.CutSuffix(word, ending)
		if ok && len(rest) > 1 && strings.ContainsAny(rest, "aeiouy") && !strings.HasSuffix(word, "eed") {
			word = rest
			if shortSyllable.MatchString(rest) {
				word += "e"
			}
			break
		}
	}
	// What an ending leaves behind: logg(ed), rotat(e), copi(es), status(es).
	if n := len(word); n > 3 && word[n-1] == 'e' && !shortSyllable.MatchString(word[:n-1]) {
		word = word[:n-1]
	}
	if n := len(word); n > 3 && (word[n-1] == word[n-2] || word[n-1] == 's') {
		word = strings.TrimSuffix(word[:n-1], "s")
	}
	if rest, ok := strings.CutSuffix(word, "y"); ok && len(rest) > 1 {
		word = rest + "i"
	}
	return word
}

// passage is a text in which phrases are looked for.
type passage struct {
	words     []string
	positions map[string][]int
}

func newPassage(text string) passage {
	p := passage{wordsOf(text), map[string][]int{}}
	for i, word := range p.words {
		p.positions[word] = append(p.positions[word], i)
	}
	return p
}

// count says how often phrase occurs.
func (p passage) count(phrase []string) (n int) {
	if len(phrase) == 0 {
		return 0
	}
	for _, start := range p.positions[phrase[0]] {
		if startsWith(p.words[start:], phrase) {
			n++
		}
	}
	return n
}

func startsWith(words, phrase []string) bool {
	for _, word := range words {
		if word == phrase[0] {
			phrase = phrase[1:]
			if len(phrase) == 0 {
				return true
			}
		} else if !slices.Contains(fillers, word) {
			break
		}
	}
	return false
}
