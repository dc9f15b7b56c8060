package main

import (
	"regexp"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	ahocorasick "github.com/BobuSumisu/aho-corasick"
	"github.com/zricethezav/gitleaks/v8/config"
)

// Trying each rule on the whole of a large result would take many seconds, so one is tried only near its keywords.

const (
	// namePrefix starts many rules. It takes most of their time, and only lengthens a match.
	namePrefix    = `[\w.-]{0,50}?`
	maxNamePrefix = 50

	anywhere = 1 << 28 // a reach that is past any text
)

type rule struct {
	config.Rule
	// hasName says that Regex has lost its namePrefix.
	hasName bool
	// reach is how many characters a match can have, not counting a word of any length.
	reach int
}

func newRule(from config.Rule) rule {
	r := rule{Rule: from, reach: anywhere}
	source := from.Regex.String()
	if r.hasName = strings.HasPrefix(strings.TrimPrefix(source, "(?i)"), namePrefix); r.hasName {
		r.Regex = regexp.MustCompile(strings.Replace(source, namePrefix, "", 1))
	}
	inMatch := func(keyword string) bool { return strings.Contains(strings.ToLower(source), keyword) }
	parsed, err := syntax.Parse(r.Regex.String(), syntax.Perl)
	if err == nil && slices.ContainsFunc(r.Keywords, inMatch) {
		r.reach = reachOf(parsed)
	}
	return r
}

func reachOf(re *syntax.Regexp) (reach int) {
	switch re.Op {
	case syntax.OpLiteral:
		return len(re.Rune)
	case syntax.OpCharClass, syntax.OpAnyChar, syntax.OpAnyCharNotNL:
		return 1
	case syntax.OpStar, syntax.OpPlus, syntax.OpRepeat:
		if re.Max > 0 {
			return min(re.Max*reachOf(re.Sub[0]), anywhere)
		} else if class := re.Sub[0]; class.Op == syntax.OpCharClass && class.Rune[0] > ' ' {
			return 0 // it stays within a word
		}
		return anywhere
	}
	for _, sub := range re.Sub {
		if re.Op == syntax.OpAlternate {
			reach = max(reach, reachOf(sub))
		} else {
			reach = min(reach+reachOf(sub), anywhere)
		}
	}
	return reach
}

// nameBefore returns where the match that starts at the offset would have started with its namePrefix.
func nameBefore(text string, offset int) int {
	inName := func(r rune) bool {
		return r < utf8.RuneSelf && (unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune("_.-", r))
	}
	from := max(offset-maxNamePrefix, 0)
	return from + len(strings.TrimRightFunc(text[from:offset], inName))
}

// span is a part of a text, in bytes.
type span struct{ start, end int }

// index finds the keywords of all rules in one pass.
type index struct {
	keywords *ahocorasick.Trie
	// rules has those of each keyword, and always those that have none.
	rules  [][]*rule
	always []*rule
}

func newIndex(rules []rule) index {
	var x index
	var keywords []string
	for i := range rules {
		if len(rules[i].Keywords) == 0 {
			x.always = append(x.always, &rules[i])
		}
		for _, keyword := range rules[i].Keywords {
			at := slices.Index(keywords, keyword)
			if at < 0 {
				at, keywords, x.rules = len(keywords), append(keywords, keyword), append(x.rules, nil)
			}
			x.rules[at] = append(x.rules[at], &rules[i])
		}
	}
	x.keywords = ahocorasick.NewTrieBuilder().AddStrings(keywords).Build()
	return x
}

// candidates returns the parts of text in which each rule may match. They are in order, and never cut a word.
func (x index) candidates(text string) map[*rule][]span {
	parts := map[*rule][]span{}
	for _, r := range x.always {
		parts[r] = []span{{0, len(text)}}
	}
	lower := []byte(text)
	for i, c := range lower {
		if 'A' <= c && c <= 'Z' { // strings.ToLower would move the offsets
			lower[i] = c - 'A' + 'a'
		}
	}
	x.keywords.Walk(lower, func(last, _, keyword int64) bool {
		for _, r := range x.rules[keyword] {
			parts[r] = widen(parts[r], text, int(last), r.reach)
		}
		return true
	})
	return parts
}

// widen adds the words within reach of an offset, which is past those that were added before.
func widen(parts []span, text string, offset, reach int) []span {
	start, end, covered := max(offset-reach, 0), min(offset+reach, len(text)), 0
	if len(parts) > 0 {
		covered = parts[len(parts)-1].end
	}
	if end <= covered {
		return parts
	}
	for start > covered && text[start] > ' ' {
		start--
	}
	for end < len(text) && text[end-1] > ' ' {
		end++
	}
	if len(parts) > 0 && start <= covered {
		parts[len(parts)-1].end = end
		return parts
	}
	return append(parts, span{start, end})
}
