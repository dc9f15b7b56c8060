package stage3

import (
	"fmt"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	// defaultContext is Ollama's, which cuts a longer input without an error.
	defaultContext = 4096
	minContext     = 2048
	maxContext     = 1 << 20
	// chatOverhead is for the marks that a server puts around the messages.
	chatOverhead = 64
	// minShortened is the fewest bytes to which a task's text is shortened.
	minShortened = 128
)

// pieces are where tokenizers divide text: words, numbers, punctuation, and characters outside ASCII.
var pieces = textutil.NewRegexp(`[A-Z]?[a-z]+|[A-Z]+|[0-9]+|[[:punct:]]+|[^[:ascii:]]+|\s\s+|\n`)

// estimateTokens brackets the count of a text's tokens, since the model's tokenizer is unknown.
func estimateTokens(text string) (least, most int) {
	for _, piece := range pieces.FindAllString(text, -1) {
		switch first := piece[0]; {
		case first >= utf8.RuneSelf: // up to two tokens for a CJK character
			least += len(piece) / 12
			most += len(piece) - utf8.RuneCountInString(piece)
		case '0' <= first && first <= '9':
			least += (len(piece) + 2) / 3
			most += len(piece) + 1 // a space before a number is a token too
		case 'a' <= first && first <= 'z', 'A' <= first && first <= 'Z':
			least++
			most += (len(piece) + 2) / 3
		default:
			least += min(1, len(piece)-1) // a lone mark may join a word
			most += (len(piece) + 1) / 2
		}
	}
	return least * 3 / 4, most
}

// cost is the most tokens that a value takes as an item of a list.
func cost(value any) int {
	_, most := estimateTokens(encode(value))
	return most + 1
}

// inputBudget leaves a quarter of the context for the answer.
func inputBudget(contextTokens int) int {
	_, prompt := estimateTokens(instructions)
	return contextTokens*3/4 - prompt - chatOverhead
}

// wasCut reports whether a server that counted so many tokens read only part of the prompt. Zero is no count.
func wasCut(prompt string, counted, contextTokens int) bool {
	least, most := estimateTokens(prompt)
	// A server cuts to the size of its context, which is usually a power of two.
	fillsAContext := counted >= minContext && counted < most && counted&(counted-1) == 0
	return counted > 0 && (counted < least || counted >= contextTokens || fillsAContext)
}

// fit keeps the tasks two thirds of the budget. What they do not need goes to the records, and then the templates.
func (all input) fit(budget int) input {
	in := input{pack(all.Records, budget/4), []task{}, pack(all.Templates, budget/12)}
	room := budget - cost(in)
	tasks := make([]task, len(all.Tasks))
	for i, t := range all.Tasks {
		tasks[i] = t.shortened(room / min(len(tasks), 4))
	}
	in.Tasks = pack(tasks, room)
	in.Records = pack(all.Records, budget-cost(input{[]record{}, in.Tasks, in.Templates}))
	in.Templates = pack(all.Templates, budget-cost(input{in.Records, in.Tasks, []template{}}))
	return in
}

// leftOut says what fit has dropped, or returns "".
func (all input) leftOut(in input) string {
	if len(in.Tasks)+len(in.Records)+len(in.Templates) == len(all.Tasks)+len(all.Records)+len(all.Templates) {
		return ""
	}
	return fmt.Sprintf("Only %d of %d tasks, %d of %d records and %d of %d templates fit. "+
		"If the model's context is larger, raise context_tokens.",
		len(in.Tasks), len(all.Tasks), len(in.Records), len(all.Records), len(in.Templates), len(all.Templates))
}

// pack takes, in order, each item that still fits.
func pack[T any](items []T, budget int) []T {
	packed := []T{}
	for _, item := range items {
		if size := cost(item); size <= budget {
			packed = append(packed, item)
			budget -= size
		}
	}
	return packed
}

// shortened cuts texts and the ends of lists until the task fits. Facts keep the positions by which they are cited.
func (t task) shortened(budget int) task {
	for size, facts := maxText, maxFacts; facts > 0 && cost(t) > budget; size, facts = size/2, facts/2 {
		cut := func(text string) string { return textutil.Truncate(text, max(size, minShortened)) }
		t.Title, t.Goal, t.Summary = cut(t.Title), cut(t.Goal), cut(t.Summary)
		for _, list := range []*[]string{&t.Verified, &t.Risks, &t.Missing} {
			var kept []string
			for _, fact := range (*list)[:min(len(*list), facts)] {
				kept = append(kept, cut(fact))
			}
			*list = kept
		}
	}
	return t
}
