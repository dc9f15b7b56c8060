package toolsearch

import (
	_ "embed" // for the thesaurus
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/sdk/words"
)

// thesaurusText explains its own format.
//
//go:embed thesaurus.txt
var thesaurusText string

// What a related word counts for, where the word itself counts 1.
const (
	synonymWeight    = 0.7
	suggestionWeight = 0.85
	// laterSuggestion is the weight of a suggestion, relative to the one before it.
	laterSuggestion = 0.88
	// chainWeight is for a synonym of a suggestion, relative to the suggestion.
	chainWeight = 0.4
)

// exact starts an entry that stands for one spelling, and not for all forms of the word.
const exact = "="

// thesaurus is keyed by stems. Those of a phrase are joined by spaces.
type thesaurus struct {
	related map[string][]relation
	// continues has the beginnings of the phrases.
	continues map[string]bool
	classes   map[string]class
}

// class is a set of the kinds of word that a query treats specially.
type class uint8

const (
	// vagueWord counts for less.
	vagueWord class = 1 << iota
	// commonAction is a verb that says little of which tool is meant.
	commonAction
	// questionWord starts a request for information.
	questionWord
	// determiner is left out of phrases.
	determiner
	// particle may stand apart from its verb.
	particle
)

var classNames = map[string]class{
	"vague": vagueWord, "action": commonAction, "question": questionWord, "determiner": determiner,
	"particle": particle,
}

func (t *thesaurus) is(c class, stem string) bool { return t.classes[stem]&c != 0 }

// key prefers a word's own entry to that of its stem: "changes" are things, but to change is to edit.
func (t *thesaurus) key(word, stem string) string {
	if t.related[exact+word] != nil {
		return exact + word
	}
	return stem
}

func (t *thesaurus) has(word, stem string) bool {
	return t.related[t.key(word, stem)] != nil || t.classes[stem] != 0
}

type relation struct {
	stem   string
	weight float32
}

var loadThesaurus = sync.OnceValue(func() *thesaurus { return parseThesaurus(thesaurusText) })

func parseThesaurus(text string) *thesaurus {
	t := &thesaurus{related: map[string][]relation{}, continues: map[string]bool{}, classes: map[string]class{}}
	synonyms := map[string][]string{}
	var suggestions [][2][]string
	for line := range strings.Lines(strings.ReplaceAll(text, "\n  ", " ")) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		if name, members, ok := strings.Cut(line, ": "); ok {
			for _, key := range t.keys(members) {
				t.classes[key] |= classNames[name]
			}
		} else if from, to, ok := strings.Cut(line, " > "); ok {
			suggestions = append(suggestions, [2][]string{t.keys(from), t.keys(to)})
		} else {
			group := t.keys(line)
			for _, key := range group {
				synonyms[key] = append(synonyms[key], group...)
				t.relate(key, group, synonymWeight)
			}
		}
	}
	for _, s := range suggestions {
		for _, key := range s[0] {
			weight := float32(suggestionWeight)
			for _, stem := range s[1] {
				t.relate(key, []string{stem}, weight)
				t.relate(key, synonyms[stem], weight*chainWeight)
				weight *= laterSuggestion
			}
		}
	}
	return t
}

// keys returns the key of each word or phrase in a list, and notes the beginnings of the phrases.
func (t *thesaurus) keys(list string) (keys []string) {
	for entry := range strings.FieldsSeq(list) {
		if strings.HasPrefix(entry, "<") || strings.HasPrefix(entry, exact) {
			keys = append(keys, entry)
			continue
		}
		key := ""
		for token := range words.Tokens(strings.ReplaceAll(entry, "_", " ")) {
			stem := words.Stem(string(token.Text))
			if t.is(determiner, stem) {
				continue
			}
			if key != "" {
				t.continues[key] = true
				key += " "
			}
			key += stem
		}
		if key != "" {
			keys = append(keys, key)
		}
	}
	return keys
}

func (t *thesaurus) relate(key string, stems []string, weight float32) {
	for _, stem := range stems {
		if at := slices.IndexFunc(t.related[key], func(r relation) bool { return r.stem == stem }); at >= 0 {
			t.related[key][at].weight = max(t.related[key][at].weight, weight)
		} else {
			t.related[key] = append(t.related[key], relation{stem, weight})
		}
	}
}
