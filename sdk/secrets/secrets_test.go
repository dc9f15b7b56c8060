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

func TestRedactHidesWhateverFindKnows(t *testing.T) {
	random := strings.Repeat("A1B2", 4)
	for _, secret := range []string{
		"ASIA" + random,
		"rk_live_" + random + random,
		"tskey-auth-" + random + "-" + random + random,
		"AGE-SECRET-KEY-PQ-1" + strings.Repeat(random, 4),
		`\nsk-proj-` + strings.Repeat(random+"-", 9),
		"pypi-AgE" + strings.Repeat(random, 4),
		"https://hooks.slack.com/services/T0/B0/" + random + random,
		"PuTTY-User-Key-File-3: ssh-rsa\nEncryption: none\nPrivate-Lines: 1\n" + random + "\nPrivate-MAC: 00",
	} {
		text := "use " + secret + " or " + secret + " today"
		if kind, _ := Find(text); kind == "" {
			t.Errorf("Find missed %q", secret)
		}
		if got := Redact(text); strings.Contains(got, random) || !strings.HasSuffix(got, " today") {
			t.Errorf("Redact(%q) = %q", text, got)
		}
	}
}
