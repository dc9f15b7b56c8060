package sdktest

import (
	"strings"
	"testing"
)

// Contains ends the test unless text has each of parts.
func Contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Fatalf("missing %q in: %.3000s", part, text)
		}
	}
}

// Lacks ends the test if text has any of parts.
func Lacks(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Fatalf("found %q in: %.3000s", part, text)
		}
	}
}
