package notes

import (
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

func composed(t *testing.T, d input) string {
	t.Helper()
	d.Path = "a.md"
	_, document, err := must(d.draft()).compose(nil)
	equal(t, err, nil)
	return regexp.MustCompile(`_at: .*`).ReplaceAllString(string(document), "_at: now")
}

func TestBOMAndCRLFChangeNothing(t *testing.T) {
	text := "---\ntitle: Bank\ntags: a, b\nlines: |\n  one\n  ---\n---\n\n# Text\n"
	clean := composed(t, input{Content: text})
	contains(t, clean, "title: 'Bank'", "tags: ['a', 'b']", "one\n    ---\n---\n\n# Text\n")
	equal(t, composed(t, input{Content: "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")}), clean)
}

func TestWhatIsNotPlainFrontMatterStaysInTheText(t *testing.T) {
	for _, header := range []string{
		"kind: Secret\ntype: Opaque",
		"a rule above and below", "password: abc #123", "# Heading\nuser: me", "key: one\nkey: two", "b: &x 1\na: *x",
		"key: [open", "a: 1\n...\nb: 2", "",
	} {
		text := "---\n" + header + "\n---\nrest"
		_, body := splitDocument(composed(t, input{Content: text}))
		equal(t, body, text)
	}
}

func TestAFieldTakenOutOfWhatWasReadIsGone(t *testing.T) {
	stored := composed(t, input{Content: "---\ntitle: Bank\npassword: old\n---\ntext"})
	for content, kept := range map[string]bool{
		"new text": true, strings.Replace(stored, "password: old\n", "", 1): false,
	} {
		s, err := input{Path: "bank.md", Content: content}.draft()
		_, document, composeErr := s.compose([]byte(stored))
		if err != nil || composeErr != nil || strings.Contains(string(document), "password: old") != kept {
			t.Errorf("%s, %v, %v", document, err, composeErr)
		}
	}
}

func TestMetadataStaysText(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 9))
	pieces := []string{
		"---", "\n", "'", `"`, ": ", " #", "true", "null", "~", "0012", "[", "}", ",", "&a", "*a", "!!int ", "|",
		"\x00", "\u2028", "\u0085", "密", "😀", `\`, "%",
	}
	text := func() string {
		out := pieces[random.IntN(len(pieces))] + "x"
		for range random.IntN(6) {
			out += pieces[random.IntN(len(pieces))]
		}
		return out
	}
	for range 2000 {
		d := input{Title: text(), Summary: text(), Tags: []string{text()}, Content: text()}
		document := composed(t, d)
		header, _, _ := strings.Cut(document, "\n---\n")
		var parsed map[string]any
		equal(t, yaml.Unmarshal([]byte(header), &parsed), nil)
		equal(t, []any{parsed["title"], parsed["summary"], parsed["tags"], len(parsed)},
			[]any{oneLine(d.Title), oneLine(d.Summary), []any{oneLine(d.Tags[0])}, len(leadingFields)})
		_, body := splitDocument(document)
		equal(t, body, d.Content)
	}
}
