// Package textutil has the text handling that several plugins share.
package textutil

import (
	"strings"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/internal/lazyregexp"
)

// Regexp is a regular expression that is compiled at its first use.
type Regexp = lazyregexp.Regexp

// NewRegexp is regexp.MustCompile for a package's variables, and adds nothing to the program's start. A mistake in
// expr panics at the first use, or in a test at once.
func NewRegexp(expr string) *Regexp { return lazyregexp.New(expr) }

// Truncate returns at most limit bytes of text, and never part of a character.
func Truncate(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	for limit > 0 && !utf8.RuneStart(text[limit]) {
		limit--
	}
	return text[:limit]
}

// Fold makes texts equal that differ only in letter case or character width.
func Fold(text string) string { return cases.Fold().String(norm.NFKC.String(text)) }

// Normalize removes what editors add: a byte order mark, and the CR of each CRLF.
func Normalize(text string) string {
	return strings.ReplaceAll(strings.TrimPrefix(text, "\ufeff"), "\r\n", "\n")
}

// CutFrontMatter splits text into the header between two fence lines at its start, and the rest after them.
// isFence gets each line with its line end, since formats differ in what may follow the "---".
// Without both fences, rest is the whole text.
func CutFrontMatter(text string, isFence func(line string) bool) (header, rest string, found bool) {
	var start, end int
	for line := range strings.Lines(text) {
		switch fence := isFence(line); {
		case end == 0 && !fence:
			return "", text, false
		case end == 0:
			start = len(line)
		case fence:
			return text[start:end], text[end+len(line):], true
		}
		end += len(line)
	}
	return "", text, false
}

// An address is a word in an agent's shell commands, so it has nothing that a shell would interpret.
var notInHandle = lazyregexp.New(`[^\pL\pM\pN._-]+`)

// Handle is how a user's name is written after the @ of an address. The broker refuses a name whose handle is taken.
func Handle(name string) string {
	return strings.Trim(notInHandle.ReplaceAllString(strings.ToLower(name), "-"), "-")
}
