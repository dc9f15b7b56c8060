package markdown

import (
	"bytes"
	"strings"

	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/parser"
	"github.com/yuin/goldmark/text"
	"github.com/yuin/goldmark/util"
)

// Link is a link outside code.
type Link struct {
	// Target is a URL, or the name in a [[wiki link]].
	Target string
	Wiki   bool
	// Line counts from 1, and from the start of the front matter.
	Line int
}

const wikiMark = "wiki"

// wikiLinks parses [[name]], [[name#heading]] and [[name|label]].
type wikiLinks struct{}

func (wikiLinks) Trigger() []byte { return []byte("[!") }

func (wikiLinks) Parse(_ ast.Node, reader text.Reader, _ parser.Context) ast.Node {
	const longest = 500
	line, _ := reader.PeekLine()
	inside, opens := bytes.CutPrefix(bytes.TrimPrefix(line[:min(len(line), longest)], []byte("!")), []byte("[["))
	if !opens {
		return nil
	}
	name, after, closes := bytes.Cut(inside, []byte("]]"))
	if !closes || bytes.ContainsAny(name, "[]") {
		return nil
	}
	reader.Advance(min(len(line), longest) - len(after))
	if end := bytes.IndexAny(name, `|#^\`); end >= 0 {
		name = name[:end]
	}
	link := ast.NewLink()
	link.Destination = bytes.TrimSpace(name)
	link.SetAttributeString(wikiMark, true)
	return link
}

// Links lists the document's links.
func (d Document) Links() (links []Link) {
	if !strings.Contains(d.Rest, "]") {
		return nil
	}
	// Only code spans and links: emphasis has no say in what is a link.
	root := parser.NewParser(
		parser.WithBlockParsers(parser.DefaultBlockParsers()...),
		parser.WithInlineParsers(util.Prioritized(parser.NewCodeSpanParser(), 1), util.Prioritized(wikiLinks{}, 2), util.Prioritized(parser.NewLinkParser(), 3)),
		parser.WithParagraphTransformers(parser.DefaultParagraphTransformers()...),
	).Parse(text.NewReader([]byte(d.Rest)))
	line, counted := 1+strings.Count(d.Block, "\n"), 0
	_ = ast.Walk(root, func(node ast.Node, entering bool) (ast.WalkStatus, error) { // the walker returns no error
		if link, ok := node.(*ast.Link); ok && entering {
			at := max(link.Pos(), counted)
			line, counted = line+strings.Count(d.Rest[counted:at], "\n"), at
			_, wiki := link.AttributeString(wikiMark)
			links = append(links, Link{string(util.UnescapePunctuations(link.Destination)), wiki, line})
		}
		return ast.WalkContinue, nil
	})
	return links
}
