// Package wildcard matches tool names against patterns, in which * stands for any characters.
package wildcard

import (
	"path"
	"strings"
)

// Valid reports whether a pattern is well formed.
func Valid(pattern string) bool {
	_, err := path.Match(pattern, "")
	return err == nil
}

// Match reports whether name fits the pattern. A malformed pattern matches nothing.
func Match(pattern, name string) bool {
	// A tool's name may hold slashes, at which path.Match would stop a wildcard.
	hideSlashes := func(text string) string { return strings.ReplaceAll(text, "/", "\x00") }
	matched, _ := path.Match(hideSlashes(pattern), hideSlashes(name))
	return matched
}

// MatchFold is Match in any letter case.
func MatchFold(pattern, name string) bool {
	return Match(strings.ToLower(pattern), strings.ToLower(name))
}
