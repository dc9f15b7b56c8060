package page

import (
	"cmp"
	"regexp"
	"strings"

	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/parser"
	"github.com/yuin/goldmark/text"
)

// The groups are the name, the heading and the label of [[name#heading|label]]. In a table, the bar has a backslash.
var wikiForm = regexp.MustCompile(`^!?\[\[([^\[\]|#^\\]+)([#^][^\[\]|\\]*)?(?:\\?\|([^\[\]]*))?\]\]`)

// resolved is an attribute of a link whose destination is a URL already. It is not rendered.
const resolved = "resolved"

// wikiParser reads the [[links]] that it has a URL for.
type wikiParser func(name string) string

func (wikiParser) Trigger() []byte { return []byte("![") }

func (urlOf wikiParser) Parse(_ ast.Node, block text.Reader, _ parser.Context) ast.Node {
	line, _ := block.PeekLine()
	match := wikiForm.FindSubmatch(line)
	// [[1]](target) is an ordinary link
	if urlOf == nil || match == nil || len(line) > len(match[0]) && line[len(match[0])] == '(' {
		return nil
	}
	name, link := strings.TrimSpace(string(match[1])), ast.NewLink()
	link.Destination = []byte(urlOf(name))
	if len(link.Destination) == 0 {
		return nil
	}
	link.SetAttributeString(resolved, true)
	link.AppendChild(link, ast.NewString([]byte(cmp.Or(strings.TrimSpace(string(match[3])), name+string(match[2])))))
	block.Advance(len(match[0]))
	return link
}
