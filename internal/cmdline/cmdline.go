// Package cmdline splits a command that was typed as one line.
package cmdline

import (
	"regexp"
	"strings"
)

var (
	word       = regexp.MustCompile(`(?:"[^"]*"|'[^']*'|[^\s"'])+`)
	quotedPart = regexp.MustCompile(`"([^"]*)"|'([^']*)'`)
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
