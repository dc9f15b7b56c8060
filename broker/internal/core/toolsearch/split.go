package toolsearch

import (
	"iter"

	"github.com/nexusd/nexusd/sdk/words"
)

// split yields the tokens of text, each valid until the next. A compound has no separators, so that it is the same
// in every naming style. Two neighbouring characters of a script without spaces are a compound too.
func split(text string) iter.Seq2[[]byte, words.Kind] {
	return func(yield func([]byte, words.Kind) bool) {
		var joined, previous []byte
		previousEnd := -1
		for token := range words.Tokens(text) {
			word := token.Text
			if token.Kind == words.Compound {
				joined = joined[:0]
				for _, c := range word {
					if c != '_' && c != '.' {
						joined = append(joined, c)
					}
				}
				word = joined
			}
			if !yield(word, token.Kind) {
				return
			}
			if token.Kind == words.Character {
				if token.Start == previousEnd && !yield(append(previous, word...), words.Compound) {
					return
				}
				previous, previousEnd = append(previous[:0], word...), token.End
			}
		}
	}
}
