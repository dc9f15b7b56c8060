package toolsearch

import (
	"slices"
	"strings"
)

const (
	completionWeight = 0.6
	minPrefixBytes   = 3
	maxCompletions   = 8

	correctionWeight = 0.7
	// A short word is one letter away from too many others.
	minTypoBytes = 5
	maxTypoBytes = 20
)

// guess finds the terms that an unknown word may begin, join or misspell. Its cost does not grow with the
// vocabulary.
func (ix *Index) guess(word string, found func(t *term, weight float32)) {
	if len(word) >= minPrefixBytes {
		at, _ := slices.BinarySearch(ix.sorted, word)
		for _, spelling := range ix.sorted[at:min(at+maxCompletions, len(ix.sorted))] {
			if strings.HasPrefix(spelling, word) {
				found(ix.spellings[spelling], completionWeight)
			}
		}
	}
	if len(word) < minTypoBytes || len(word) > maxTypoBytes ||
		strings.ContainsFunc(word, func(r rune) bool { return r < 'a' || r > 'z' }) {
		return
	}
	for at := minPrefixBytes; at <= len(word)-minPrefixBytes; at++ { // "keypress" is "key press"
		if head, tail := ix.spellings[word[:at]], ix.spellings[word[at:]]; head != nil && tail != nil {
			found(head, correctionWeight)
			found(tail, correctionWeight)
		}
	}
	edited := make([]byte, 0, maxTypoBytes+1)
	try := func(head, middle, tail string) {
		edited = append(append(append(edited[:0], head...), middle...), tail...)
		if t := ix.spellings[string(edited)]; t != nil {
			found(t, correctionWeight)
		}
	}
	const letters = "abcdefghijklmnopqrstuvwxyz"
	for at := 1; at < len(word); at++ { // the first letter is seldom wrong
		try(word[:at], "", word[at+1:])
		if at+1 < len(word) {
			try(word[:at], string([]byte{word[at+1], word[at]}), word[at+2:])
		}
		for i := range len(letters) {
			try(word[:at], letters[i:i+1], word[at:])
			try(word[:at], letters[i:i+1], word[at+1:])
		}
	}
}
