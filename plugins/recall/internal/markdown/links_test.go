package markdown

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/text"
)

func targets(source string) (found []string) {
	for _, link := range Split(source).Links() {
		found = append(found, link.Target)
	}
	return found
}

func TestOnlyLinksAreTakenForLinks(t *testing.T) {
	for source, want := range map[string]string{
		"[10:31]: Alice said so":                           "",
		"Chat\n[10:31]: Alice":                             "",
		"[a]: A.md\n[b]: <B.md> 'T'\n> [c]: C.md":          "A.md B.md C.md",
		"- [x](Plan for later) f](Plan) [y](A.md \"T\")":   "A.md",
		"[![i](a.png)](B.md) [[1]](C.md) [two\nlines](D)":  "a.png B.md C.md D",
		"[[A]] [[ -f x ]] \\[[C]] \\\\[[D]]":               "A D",
		"# Code\n    x = [[A]]":                            "",
		"text\n```\n```\n    [[A]]":                        "",
		"> [!note]\n>\n>     [[A]]\n>\n> [[B]]":            "B",
		"- a\n\n      [[A]]\n\n\t[[B]]\n\t\t\t- [[C]]":     "B C",
		"Tasks\n\t- [[A]]\n\t\t- [[B]]":                    "A B",
		"[^note]: [[A]]\n\n    [[B]]":                      "A B",
		"Run `x\n[[A]]` [[B]]":                             "B",
		"- a ` b\n- [[A]] ` c\n\n| ` |\n| [[B]] ` |":       "A B",
		"`` ` [[A]] `` [[B]] ` [[C]] ```` <!-- [[D]] -->":  "B C",
		"```md\n- ```\n    ```\n[[A]]\n```\n[[B]]":         "B",
		"~~~ `x`\n[[A]]\n~~~\n1. ```\n   [[B]]\n   ```\nx": "",
	} {
		if got := strings.Join(targets(source), " "); got != want {
			t.Errorf("%q has the links %q, want %q", source, got, want)
		}
	}
}

func TestLinksAreThoseThatAFullParserFinds(t *testing.T) {
	blocks := []string{
		"text @\n", "# Heading @\n", "\n    @\n", "\n", "```\n@\n```\n", "~~~~\n~~~\n@\n~~~~\n", "> @\n\n",
		"> ```\n> @\n\n", "- @\n", "- a\n  - @\n", "\n1. @\n", "`@`\n", "a `b\n@` @\n", "``a`@`` @\n", "\\`@\n",
		"\n---\n", "\n\t@\n",
	}
	random := rand.New(rand.NewPCG(21, 3))
	for range 5000 {
		source := ""
		for range 1 + random.IntN(6) {
			source += blocks[random.IntN(len(blocks))]
		}
		for number := 0; strings.Contains(source, "@"); number++ {
			source = strings.Replace(source, "@", fmt.Sprintf("[x](%d)", number), 1)
		}
		var want []string
		document := goldmark.DefaultParser().Parse(text.NewReader([]byte(source)))
		_ = ast.Walk(document, func(node ast.Node, entering bool) (ast.WalkStatus, error) {
			if link, ok := node.(*ast.Link); ok && entering {
				want = append(want, string(link.Destination))
			}
			return ast.WalkContinue, nil
		})
		if got := targets(source); !slices.Equal(got, want) {
			t.Fatalf("%q has the links %q, want %q", source, got, want)
		}
	}
}

// Work that grew with the square of these texts would take hours.
func TestUnclosedMarksAreReadInLinearTime(t *testing.T) {
	for _, part := range []string{"<!-- `a` ", "[](a '", "[[a", "[](<", "`a``", "[a]:", "> ", "- a\n  "} {
		if found := targets("a " + strings.Repeat(part, 1<<20/len(part)) + " x ]\n\n[[End]]"); len(found) != 1 {
			t.Errorf("%q has %d links", part, len(found))
		}
	}
}
