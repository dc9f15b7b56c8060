package secrets

import (
	"strings"
	"testing"
)

func TestFindNamesACredentialButNoPlaceholder(t *testing.T) {
	random := strings.Repeat("a1B2", 9)
	for text, want := range map[string]string{
		"see ghp_" + random:                             "a GitHub token",
		`a\ngithub_pat_` + random + random:              "a GitHub token",
		"see -----BEGIN EC PRIVATE KEY-----\n" + random: "a private key",
		"see ghp_" + strings.Repeat("x", 36):            "",
		"task-" + random:                                "",
		"password: hunter2":                             "",
	} {
		kind, offset := Find(text)
		if kind != want || kind != "" && !strings.ContainsAny(text[offset:offset+1], "g-") {
			t.Errorf("Find(%q) = %q, %d; want %q", text, kind, offset, want)
		}
	}
}

func TestRedactKeepsTheLabel(t *testing.T) {
	for text, want := range map[string]string{
		"password: hunter2 and more": "password: [REDACTED] and more",
		"postgres://me:hunter2@db/x": "postgres://me:[REDACTED]@db/x",
		"use bearer tokens":          "use bearer tokens",
	} {
		if got := Redact(text); got != want {
			t.Errorf("Redact(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestMentionedIgnoresCase(t *testing.T) {
	if !Mentioned("My Recovery Code") || Mentioned("a shopping list") {
		t.Error("a keyword is missed, or a plain text is flagged")
	}
}
