// Package cmdline splits a command that was typed as one line, and joins it again.
package cmdline

import (
	"strings"

	"github.com/nexusd/nexusd/internal/lazyregexp"
)

var (
	word       = lazyregexp.New(`(?:"[^"]*"|'[^']*'|[^\s"'])+`)
	quotedPart = lazyregexp.New(`"([^"]*)"|'([^']*)'`)
)

// Split groups by quotes, and joins continued lines. Unlike a shell it keeps every other backslash,
// because the command may be for Windows. It is not ok if a quote is left open.
func Split(line string) (words []string, ok bool) {
	line = strings.ReplaceAll(line, " \\\n", " ")
	if strings.TrimSpace(word.ReplaceAllString(line, "")) != "" {
		return nil, false
	}
	for _, quoted := range word.FindAllString(line, -1) {
		words = append(words, quotedPart.ReplaceAllString(quoted, "$1$2"))
	}
	return words, true
}

// Join returns a line that Split turns back into these words, unless one has a line that ends in a backslash.
func Join(words []string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		switch {
		case word != "" && word != `\` && !strings.ContainsAny(word, "\"' \t\n\f\r"):
			quoted[i] = word
		case !strings.Contains(word, `"`):
			quoted[i] = `"` + word + `"`
		default:
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'"'"'`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}
