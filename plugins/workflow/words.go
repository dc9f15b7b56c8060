package workflow

import (
	"regexp"
	"slices"
	"strings"

	"github.com/blevesearch/snowballstem"
	"github.com/blevesearch/snowballstem/english"
	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// unspaced are the scripts in which no space ends a word. Each of their characters
// counts as one, so that a keyword matches wherever its characters stand together.
const unspaced = `\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}`

// wordForm keeps pg_restore, c++ and c# whole, and splits nginx.conf and blue-green.
var wordForm = regexp.MustCompile(`[` + unspaced + `\p{So}]|(?:[^\PL` + unspaced + `]|[\pN\pM_])+(?:\+\+|#\B)?`)

// fillers may stand between the words of a keyword: "rotate logs" is in "rotate the logs".
var fillers = wordsOf("a an the my our your this that these those all 个 的")

// fold makes texts equal that differ only in letter case or character width.
func fold(text string) string { return cases.Fold().String(norm.NFKC.String(text)) }

// wordsOf returns the words of text, without their English inflections.
func wordsOf(text string) []string {
	words := wordForm.FindAllString(fold(text), -1)
	for i, word := range words {
		words[i] = stem(word)
	}
	return words
}

func stem(word string) string {
	if strings.ContainsFunc(word, func(r rune) bool { return r < 'a' || r > 'z' }) {
		return word
	}
	// The stemmer leaves the plurals of abbreviations, such as VMs.
	if len(word) > 2 && !strings.ContainsAny(word, "aeiouy") && !strings.HasSuffix(word, "ss") {
		return strings.TrimSuffix(word, "s")
	}
	env := snowballstem.NewEnv(word)
	english.Stem(env)
	return env.Current()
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
			if phrase = phrase[1:]; len(phrase) == 0 {
				return true
			}
		} else if !slices.Contains(fillers, word) {
			break
		}
	}
	return false
}
