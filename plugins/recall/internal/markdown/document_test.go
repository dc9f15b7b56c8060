package markdown

import (
	"math/rand/v2"
	"testing"
)

func TestSplitTellsFrontMatterFromTextBetweenRules(t *testing.T) {
	for text, want := range map[string]string{
		"---\na: b\n---\nbody":             "---\na: b\n---\n",
		"\n--- \n# note\na:\n\n- b\n---":   "\n--- \n# note\na:\n\n- b\n---",
		"---\n---\nbody":                   "---\n---\n",
		"---\n# Heading\n---\n":            "",
		"---\na: b\n\nA paragraph.\n---\n": "",
		"---\na: b\n":                      "",
	} {
		if got := Split(text).Block; got != want {
			t.Errorf("Split(%q) found %q, want %q", text, got, want)
		}
	}
}

func TestSplitLosesNothing(t *testing.T) {
	lines := []string{"---\n", "--- \n", "---", "\n", " \n", "a: b\n", "# c\n", "  x\n", "- y\n", "text\n"}
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		var text string
		for range random.IntN(8) {
			text += lines[random.IntN(len(lines))]
		}
		if d := Split(text); d.Text() != text || Split(d.Block).Block != d.Block {
			t.Fatalf("%q was split into %q and %q", text, d.Block, d.Rest)
		}
	}
}
