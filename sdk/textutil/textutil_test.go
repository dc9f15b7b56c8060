package textutil

import (
	"strings"
	"testing"
	"unicode/utf8"
)

func TestTruncateKeepsTheLongestValidPrefix(t *testing.T) {
	const text = "aé密😀z"
	for limit := range len(text) + 2 {
		got := Truncate(text, limit)
		_, next := utf8.DecodeRuneInString(text[len(got):])
		if !strings.HasPrefix(text, got) || !utf8.ValidString(got) || len(got) > limit {
			t.Errorf("Truncate to %d gave %q", limit, got)
		}
		if next > 0 && len(got)+next <= limit {
			t.Errorf("Truncate to %d gave only %q", limit, got)
		}
	}
}

func TestFoldAndNormalize(t *testing.T) {
	if got := Fold("ＳＴＲＡßE"); got != "strasse" {
		t.Errorf("folded to %q", got)
	}
	if got := Normalize("\ufeffa\r\nb\rc"); got != "a\nb\rc" {
		t.Errorf("normalized to %q", got)
	}
}

func TestCutFrontMatter(t *testing.T) {
	isFence := func(line string) bool { return strings.TrimSpace(line) == "---" }
	for _, c := range []struct {
		text, header, rest string
		found              bool
	}{
		{"---\na: b\n---\nbody\n---\n", "a: b\n", "body\n---\n", true},
		{"--- \r\na: b\r\n---", "a: b\r\n", "", true},
		{"---\n---\nbody", "", "body", true},
		{"---\na: b\n", "", "---\na: b\n", false},
		{"\n---\na: b\n---\n", "", "\n---\na: b\n---\n", false},
		{"", "", "", false},
	} {
		header, rest, found := CutFrontMatter(c.text, isFence)
		if header != c.header || rest != c.rest || found != c.found {
			t.Errorf("%q gave %q, %q, %t", c.text, header, rest, found)
		}
	}
}
