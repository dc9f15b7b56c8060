package workflow

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
	"github.com/nexusd/nexusd/sdk/vectors"
)

const (
	maxCandidates = 20
	maxQueryBytes = 16 << 10

	useTemplate      = "use_template"
	considerTemplate = "consider_template"
	plainTask        = "plain_task"

	useFrom      = 85
	considerFrom = 60

	// Three keywords outrank a type with every hint, and a type with one keyword is enough to use.
	keywordPoints = 25
	typePoints    = 60
	hintPoints    = 5

	// A goal is seldom as close as relatedCloseness to a template that it is not about. That earns considerFrom
	// points, and less earns its share of them, down to minCloseness.
	relatedCloseness = 0.3
	minCloseness     = 0.15
)

type candidate struct {
	ID      string `json:"id"`
	Version string `json:"version"`
	Title   string `json:"title"`
	Score   int    `json:"score"`
	Reason  string `json:"reason"`
	// Signals and Points are for the page. Points exceed the Score if that is capped.
	Signals []signal `json:"-"`
	Points  int      `json:"-"`
	// strong is false if there were only hints.
	strong bool
	// related means that the goal itself matches, and not only its type or device.
	related bool
}

// signal is one reason why a template matches.
type signal struct {
	Kind, Value string
	Points      int
}

func (c *candidate) add(points int, kind, value string) {
	c.Points += points
	c.Reason = strings.TrimPrefix(c.Reason+", "+kind+":"+value, ", ")
	c.Signals = append(c.Signals, signal{kind, value, points})
	c.strong = c.strong || points > hintPoints
}

type matching struct {
	envelope
	Candidates  []candidate    `json:"candidates"`
	Count       int            `json:"count"`
	Omitted     int            `json:"candidates_omitted,omitempty"`
	Recommended string         `json:"recommended"`
	Reason      string         `json:"recommendation_reason"`
	BestScore   int            `json:"best_candidate_score"`
	Thresholds  map[string]int `json:"score_thresholds"`
	UsedVectors bool           `json:"vector_search_enabled"`
	vectorState
}

// match ranks the active templates for a goal. All three texts may be empty.
func (r *registry) match(ctx context.Context, goal, taskType, device string) (*matching, error) {
	if len(goal)+len(taskType)+len(device) > maxQueryBytes {
		return nil, sdk.Errorf(sdk.TooLarge,
			"goal, type and device may be %d KiB together. State the goal in a few sentences.", maxQueryBytes>>10)
	}
	c, err := r.catalog(ctx)
	if err != nil {
		return nil, err
	}
	goal = clean(goal)
	near, status := r.nearest(ctx, goal)
	all := rank(c.active, newMatchQuery(goal, clean(taskType), clean(device)), near)
	shown := all[:min(len(all), maxCandidates)]
	m := &matching{
		envelope:   envelopeOf("match"),
		Candidates: shown, Count: len(shown), Omitted: len(all) - len(shown),
		Thresholds: map[string]int{
			useTemplate: useFrom, considerTemplate: considerFrom, "plain_task_below": considerFrom,
		},
		UsedVectors: searchable(status), vectorState: stateOf(status),
		Recommended: plainTask, Reason: "No active template matches. Do this as a plain task.",
	}
	if len(shown) > 0 {
		m.BestScore = shown[0].Score
		m.Recommended, m.Reason = recommend(shown[0])
	}
	return m, nil
}

// rank returns templates that have only hints in their favour if no other matches.
func rank(families []*cachedFamily, q matchQuery, near neighbours) []candidate {
	all := []candidate{}
	for _, f := range families {
		if c := f.matcher.score(q, near.hit(f)); c.Score > 0 {
			c.ID, c.Version, c.Title = f.Active.ID, f.Active.Version, f.Active.Title
			all = append(all, c)
		}
	}
	if slices.ContainsFunc(all, func(c candidate) bool { return c.strong }) {
		all = slices.DeleteFunc(all, func(c candidate) bool { return !c.strong })
	}
	slices.SortFunc(all, func(a, b candidate) int { return cmp.Or(b.Score-a.Score, cmp.Compare(a.ID, b.ID)) })
	return all
}

func recommend(best candidate) (recommended, reason string) {
	switch {
	case best.Score >= useFrom:
		return useTemplate, fmt.Sprintf("%s fits well. Get it and follow it.", best.ID)
	case best.Score < considerFrom:
		return plainTask, fmt.Sprintf("The nearest template, %s, matches only slightly. Do this as a plain task.",
			best.ID)
	case best.related:
		return considerTemplate, fmt.Sprintf("%s may fit. Get it, and use it if its steps suit the goal.", best.ID)
	}
	return considerTemplate, fmt.Sprintf(
		"%s matches, but little in the goal itself points to it. Get it and check before you use it.", best.ID)
}

// matchQuery is what a caller wants matched, prepared for comparing.
type matchQuery struct {
	goal             passage
	taskType, device string
	// hints are the words of the type, and of the device.
	hints [2]passage
}

func newMatchQuery(goal, taskType, device string) matchQuery {
	return matchQuery{
		newPassage(goal), textutil.Fold(taskType), textutil.Fold(device),
		[2]passage{newPassage(taskType), newPassage(device)},
	}
}

// matcher is a template's rules, prepared likewise.
type matcher struct {
	rules    matchRules
	keywords []keyword
	taskType string
	devices  []string
}

type keyword struct {
	text  string
	words []string
	// repeats counts the earlier keywords that are other forms of the same words.
	// Each needs an occurrence of its own, or "logs" would hit log, logs and logging.
	repeats int
}

func newMatcher(rules matchRules) matcher {
	m := matcher{rules: rules, taskType: textutil.Fold(rules.Type)}
	for _, text := range rules.Keywords {
		k := keyword{text: text, words: wordsOf(text)}
		for _, earlier := range m.keywords {
			if slices.Equal(earlier.words, k.words) {
				k.repeats++
			}
		}
		m.keywords = append(m.keywords, k)
	}
	for _, device := range rules.Devices {
		m.devices = append(m.devices, textutil.Fold(device))
	}
	return m
}

// score rates a template for a query. near is zero if there is no vector.
func (m matcher) score(q matchQuery, near vectors.Hit) (c candidate) {
	hint := ""
	for _, k := range m.keywords {
		inHints := q.hints[0].count(k.words)+q.hints[1].count(k.words) > 0
		if q.goal.count(k.words) > k.repeats {
			c.add(keywordPoints, "keyword", k.text)
			c.related = c.related || !inHints
		} else if inHints && hint == "" && k.repeats == 0 {
			hint = k.text
		}
	}
	if m.taskType != "" && m.taskType == q.taskType {
		c.add(typePoints, "type", m.rules.Type)
	}
	if near.Closeness >= minCloseness {
		c.add(int(considerFrom*min(near.Closeness/relatedCloseness, 1)), "vector", fmt.Sprintf("%.2f", near.Cosine))
		c.related = c.related || near.Closeness >= relatedCloseness
	}
	if at := slices.Index(m.devices, q.device); at >= 0 {
		c.add(hintPoints, "device", m.rules.Devices[at])
	}
	if hint != "" {
		c.add(hintPoints, "keyword_in_type_or_device", hint)
	}
	c.Score = c.Points
	if !c.related {
		c.Score = min(c.Points, useFrom-1)
	}
	return c
}

// unspaced are the scripts in which no space ends a word. Each of their characters
// counts as one, so that a keyword matches wherever its characters stand together.
const unspaced = `\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}`

// wordPattern keeps pg_restore, c++ and c# whole, and splits nginx.conf and blue-green.
var wordPattern = textutil.NewRegexp(`[` + unspaced + `\p{So}]|(?:[^\PL` + unspaced + `]|[\pN\pM_])+(?:\+\+|#\B)?`)

// fillers may stand between the words of a keyword: "rotate logs" is in "rotate the logs".
var fillers = sync.OnceValue(func() []string { return wordsOf("a an the my our your this that these those all 个 的") })

// wordsOf returns the words of text, without their English inflections.
func wordsOf(text string) []string {
	words := wordPattern.FindAllString(textutil.Fold(text), -1)
	for i, word := range words {
		words[i] = stem(word)
	}
	return words
}

// shortSyllable is a word whose e counts: note is not not, and noted is note.
var shortSyllable = textutil.NewRegexp(`^[^aeiou]*[aeiou][^aeiouwxy]$`)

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
		} else if !slices.Contains(fillers(), word) {
			break
		}
	}
	return false
}
