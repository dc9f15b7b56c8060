package page

import (
	"bytes"
	"cmp"
	"html/template"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	extended "github.com/yuin/goldmark/extension/ast"
	"github.com/yuin/goldmark/parser"
	"github.com/yuin/goldmark/renderer/html"
	"github.com/yuin/goldmark/text"
	"github.com/yuin/goldmark/util"
)

// Markdown renders text that anyone may have written. HTML in it stays text, and an image becomes a link.
type Markdown struct {
	// Resolve turns the target of a relative link into a URL. Without it, or if it returns "", the link is text.
	Resolve func(target string) string
	// Wiki does the same for the name in a [[wiki link]], which otherwise stays as it was written.
	Wiki func(name string) string
	// KeepLines makes each line break one on the page, as in a chat.
	KeepLines bool
}

// Render returns an element of the class "prose".
func (m Markdown) Render(source string) template.HTML {
	var rendered bytes.Buffer
	if tooComplex(source) || m.converter().Convert([]byte(source), &rendered) != nil {
		return trusted(`<div class="prose"><pre><code>%s</code></pre></div>`, source)
	}
	//nolint:gosec // the converter has no HTML parser
	return template.HTML(`<div class="prose">` + rendered.String() + `</div>`)
}

// converter has goldmark's parsers but for the two that read HTML.
func (m Markdown) converter() goldmark.Markdown {
	readsHTML := func(p util.PrioritizedValue) bool {
		return p.Value == parser.NewHTMLBlockParser() || p.Value == parser.NewRawHTMLParser()
	}
	converter := goldmark.New(goldmark.WithParser(parser.NewParser(
		parser.WithBlockParsers(slices.DeleteFunc(parser.DefaultBlockParsers(), readsHTML)...),
		parser.WithInlineParsers(slices.DeleteFunc(parser.DefaultInlineParsers(), readsHTML)...),
		parser.WithInlineParsers(util.Prioritized(wikiParser(m.Wiki), 150)), // after code spans, and before links
		parser.WithParagraphTransformers(parser.DefaultParagraphTransformers()...),
		parser.WithASTTransformers(util.Prioritized(sanitizer(m), 1000)),
	)), goldmark.WithExtensions(
		// The default is a style attribute, which the console's policy forbids.
		extension.NewTable(extension.WithTableCellAlignMethod(extension.TableCellAlignAttribute)),
		extension.Strikethrough, extension.Linkify, extension.TaskList,
	))
	if m.KeepLines {
		converter.Renderer().AddOptions(html.WithHardWraps())
	}
	return converter
}

// sanitizer adapts a document to the console: safe links, no images, and lower headings.
type sanitizer Markdown

func (t sanitizer) Transform(document *ast.Document, reader text.Reader, _ parser.Context) {
	var nodes []ast.Node // gathered first, since some are replaced
	_ = ast.Walk(document, func(node ast.Node, entering bool) (ast.WalkStatus, error) {
		if !entering {
			nodes = append(nodes, node)
		}
		return ast.WalkContinue, nil
	})
	const typicalTarget = 100          // bytes
	budget := 2 * len(reader.Source()) // for targets: references can repeat a long one without end
	withinBudget := func(destination []byte) []byte {
		budget -= max(len(destination)-typicalTarget, 0)
		if budget < 0 {
			return nil
		}
		return destination
	}
	for _, node := range nodes {
		switch node := node.(type) {
		case *ast.Heading: // the page has the first two levels
			node.Level = min(node.Level+2, 6)
		case *extended.Table: // a wide one scrolls, also by keyboard
			node.SetAttributeString("tabindex", []byte("0"))
		case *extended.TaskCheckBox:
			replace(node, ast.NewString([]byte(map[bool]string{false: "☐ ", true: "☑ "}[node.IsChecked])))
		case *ast.Link:
			if _, isWiki := node.AttributeString(resolved); !isWiki {
				t.relink(node, withinBudget(node.Destination), "")
			}
		case *ast.Image:
			t.relink(node, withinBudget(node.Destination), "Image: ")
		case *ast.AutoLink:
			if node.AutoLinkType == ast.AutoLinkURL && t.target(string(node.URL(reader.Source()))) == "" {
				replace(node, ast.NewString(node.Label(reader.Source())))
			}
		}
	}
}

func replace(old, with ast.Node) { old.Parent().ReplaceChild(old.Parent(), old, with) }

// relink leaves a link if its target is a safe one, and otherwise its words.
func (t sanitizer) relink(old ast.Node, destination []byte, prefix string) {
	link := ast.NewLink()
	link.Destination = []byte(t.target(
		string(util.ResolveEntityNames(util.ResolveNumericReferences(util.UnescapePunctuations(destination))))))
	if !old.HasChildren() {
		prefix += cmp.Or(string(destination), "link")
	}
	link.AppendChild(link, ast.NewString([]byte(prefix)))
	for old.HasChildren() {
		link.AppendChild(link, old.FirstChild())
	}
	parent := old.Parent()
	replace(old, link)
	if len(link.Destination) > 0 && parent.Kind() != ast.KindLink {
		return
	}
	for link.HasChildren() {
		parent.InsertBefore(parent, link, link.FirstChild())
	}
	parent.RemoveChild(parent, link)
}

func (t sanitizer) target(written string) string {
	switch address, err := url.Parse(written); {
	case err != nil || written == "":
		return ""
	case address.Scheme == "https" || address.Scheme == "http" || address.Scheme == "mailto":
		return written
	case address.Scheme != "" || address.Host != "" || t.Resolve == nil:
		return ""
	}
	return t.Resolve(written)
}

// tooComplex reports text on which goldmark's time would grow with the square of the size: very deep nesting, or
// paragraphs and tables with thousands of marks.
func tooComplex(source string) bool {
	const (
		maxDepth = 100
		maxWork  = 200_000_000
		cellWork = 500
	)
	var work, marks, bytes, columns int64
	for line := range strings.Lines(source) {
		if strings.Trim(line, " \t\r\n") == "" {
			work += marks * bytes
			marks = 0
			bytes = 0
			columns = 0
			continue
		}
		columns = max(columns, int64(strings.Count(line, "|"))) // a short row is filled up
		work += columns * cellWork
		indent := line[:len(line)-len(strings.TrimLeft(line, " \t>-+*.)0123456789"))]
		if strings.Count(indent, ">")+strings.Count(indent, " ")/2+strings.Count(indent, "\t") > maxDepth {
			return true
		}
		bytes += int64(len(line))
		for _, mark := range "[]*_`<~" {
			marks += int64(strings.Count(line, string(mark)))
		}
	}
	return work+marks*bytes > maxWork
}

// The groups are the name, the heading and the label of [[name#heading|label]]. In a table, the bar has a backslash.
var wikiPattern = regexp.MustCompile(`^!?\[\[([^\[\]|#^\\]+)([#^][^\[\]|\\]*)?(?:\\?\|([^\[\]]*))?\]\]`)

// resolved is an attribute of a link whose destination is a URL already. It is not rendered.
const resolved = "resolved"

// wikiParser reads the [[links]] that it has a URL for.
type wikiParser func(name string) string

func (wikiParser) Trigger() []byte { return []byte("![") }

func (urlOf wikiParser) Parse(_ ast.Node, block text.Reader, _ parser.Context) ast.Node {
	line, _ := block.PeekLine()
	match := wikiPattern.FindSubmatch(line)
	// [[1]](target) is an ordinary link
	if urlOf == nil || match == nil || len(line) > len(match[0]) && line[len(match[0])] == '(' {
		return nil
	}
	name := strings.TrimSpace(string(match[1]))
	link := ast.NewLink()
	link.Destination = []byte(urlOf(name))
	if len(link.Destination) == 0 {
		return nil
	}
	link.SetAttributeString(resolved, true)
	link.AppendChild(link, ast.NewString([]byte(cmp.Or(strings.TrimSpace(string(match[3])), name+string(match[2])))))
	block.Advance(len(match[0]))
	return link
}
