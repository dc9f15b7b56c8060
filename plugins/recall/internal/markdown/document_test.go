package markdown

import (
	"math/rand/v2"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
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

func TestAPlainListIsReadAsYAMLReadsIt(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 4))
	parts := append(strings.Split(`a b é 7 , , , [ ] { } : ? # - ~ ' " & * ! | > % @ \ null Null 0x1 <<`, " "),
		" ", " ", ", ", "\t", "\n", "\u00a0")
	plain := 0
	for range 50_000 {
		value := "["
		for range random.IntN(6) {
			value += parts[random.IntN(len(parts))]
		}
		got, isPlain := plainList(value + "]")
		if !isPlain {
			continue
		}
		plain++
		var parsed yaml.Node
		if err := yaml.Unmarshal([]byte(value+"]"), &parsed); err != nil || flatten(parsed.Content[0]) != got {
			t.Fatalf("%q was read as %q: %v", value+"]", got, err)
		}
	}
	if plain < 1000 {
		t.Errorf("only %d lists were plain", plain)
	}
}
