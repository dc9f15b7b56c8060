package page

import (
	"bytes"
	"cmp"
	"html/template"
	"net/url"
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

	"github.com/nexusd/nexusd/internal/lazyregexp"
)

// Markdown renders text that anyone may have written. HTML in it stays text, and an image becomes a link.
type Markdown struct {
	// Resolve turns the target of a relative link into a URL. Without it, or if it returns "", the link is text.
	Resolve func(target string) string
	// Wiki does the same for the name in a [[wiki link]], which otherwise stays as it was written.
	Wiki func(name string) string
	// KeepLines makes each line break one on the page, as in a chat.
	KeepLines bool
	// Obsidian adds callouts, ==highlights==, <br> and the ^ids of blocks, and lets a link name a heading or a block.
	Obsidian bool
	// Anchors gives those their ids, and adds footnotes. Set it for only one text of a page.
	Anchors bool
	// Image returns the URL of an embedded image that the console serves, or "" to show a link in its place.
	Image func(target string, wiki bool) string
	// Tag returns the URL of a #tag. It needs Obsidian.
	Tag func(name string) string
}

// Render returns an element of the class "prose".
func (m Markdown) Render(source string) template.HTML {
	var rendered bytes.Buffer
	if tooComplex(source) || m.converter(source).Convert([]byte(source), &rendered) != nil {
		return trusted(`<div class="prose"><pre><code>%s</code></pre></div>`, source)
	}
	//nolint:gosec // the converter has no HTML parser
	return template.HTML(`<div class="prose">` + rendered.String() + `</div>`)
}

// converter has goldmark's parsers but for the two that read HTML.
func (m Markdown) converter(source string) goldmark.Markdown {
	readsHTML := func(p util.PrioritizedValue) bool {
		return p.Value == parser.NewHTMLBlockParser() || p.Value == parser.NewRawHTMLParser()
	}
	converter := goldmark.New(goldmark.WithParser(parser.NewParser(
		parser.WithBlockParsers(slices.DeleteFunc(parser.DefaultBlockParsers(), readsHTML)...),
		parser.WithInlineParsers(slices.DeleteFunc(parser.DefaultInlineParsers(), readsHTML)...),
		parser.WithInlineParsers(util.Prioritized(wikiParser(m), 150)), // after code spans, and before links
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
	if m.Obsidian {
		m.addObsidian(converter)
	}
	const maxFootnotes = 2000 // each is looked for among all
	if m.Anchors && strings.Count(source, "[^") <= maxFootnotes {
		extension.Footnote.Extend(converter)
	}
	return converter
}

// sanitizer adapts a document to the console: safe links, no images from elsewhere, and lower headings.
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
	ids := anchors{}
	for _, node := range nodes {
		if _, isResolved := node.AttributeString(resolved); isResolved {
			continue
		}
		switch node := node.(type) {
		case *ast.Blockquote:
			boxCallout(node)
		case *ast.Heading: // the page has the first two levels
			node.Level = min(node.Level+2, 6)
			if t.Anchors {
				ids.add(node, reader.Source())
			}
		case *extended.Table: // a wide one scrolls, also by keyboard
			node.SetAttributeString("tabindex", []byte("0"))
		case *extended.TaskCheckBox:
			if t.Obsidian {
				node.Parent().Parent().SetAttributeString("class", []byte("task"))
			}
			replace(node, ast.NewString([]byte(map[bool]string{false: "☐ ", true: "☑ "}[node.IsChecked])))
		case *ast.Link:
			t.relink(node, withinBudget(node.Destination), "")
		case *ast.Image:
			destination := withinBudget(node.Destination)
			if image := Markdown(t).image(unescape(destination), false, wordsOf(node, reader.Source())); image != nil {
				replace(node, image)
			} else {
				t.relink(node, destination, "Image: ")
			}
		case *ast.AutoLink:
			if node.AutoLinkType == ast.AutoLinkURL && t.target(string(node.URL(reader.Source()))) == "" {
				replace(node, ast.NewString(node.Label(reader.Source())))
			}
		}
	}
}

func replace(old, with ast.Node) { old.Parent().ReplaceChild(old.Parent(), old, with) }

func unescape(destination []byte) string {
	return string(util.ResolveEntityNames(util.ResolveNumericReferences(util.UnescapePunctuations(destination))))
}

// relink leaves a link if its target is a safe one, and otherwise its words.
func (t sanitizer) relink(old ast.Node, destination []byte, prefix string) {
	link := ast.NewLink()
	link.Destination = []byte(t.target(unescape(destination)))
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
	address, err := url.Parse(written)
	switch {
	case err != nil || written == "":
		return ""
	case address.Scheme == "https" || address.Scheme == "http" || address.Scheme == "mailto":
		return written
	case address.Scheme != "" || address.Host != "" || t.Resolve == nil:
		return ""
	case t.Obsidian && written[0] == '#':
		return Markdown(t).at("", address.Fragment)
	}
	if to := t.Resolve(written); to != "" {
		return Markdown(t).at(to, address.Fragment)
	}
	return ""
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
		for _, mark := range "[]*_`<~=" {
			marks += int64(strings.Count(line, string(mark)))
		}
	}
	return work+marks*bytes > maxWork
}

// The groups are the name, the heading and the label of [[name#heading|label]]. In a table, the bar has a backslash.
var wikiPattern = lazyregexp.New(`^!?\[\[([^\[\]|#^\\]*)([#^][^\[\]|\\]*)?(?:\\?\|([^\[\]]*))?\]\]`)

// resolved is an attribute of a link whose destination is a URL already. It is not rendered.
const resolved = "resolved"

func resolvedLink(url, label string) *ast.Link {
	link := ast.NewLink()
	link.Destination = []byte(url)
	link.SetAttributeString(resolved, true)
	link.AppendChild(link, ast.NewString([]byte(label)))
	return link
}

// wikiParser reads the [[links]] that it has a URL for.
type wikiParser Markdown

func (wikiParser) Trigger() []byte { return []byte("![") }

func (p wikiParser) Parse(_ ast.Node, block text.Reader, _ parser.Context) ast.Node {
	line, _ := block.PeekLine()
	match := wikiPattern.FindSubmatch(line)
	// [[1]](target) is an ordinary link
	if p.Wiki == nil || match == nil || len(line) > len(match[0]) && line[len(match[0])] == '(' {
		return nil
	}
	name, place, label := strings.TrimSpace(string(match[1])), string(match[2]), strings.TrimSpace(string(match[3]))
	var node ast.Node
	if line[0] == '!' && name != "" {
		node = Markdown(p).image(name, true, label)
	}
	if node == nil {
		node = p.link(name, place, label)
	}
	if node != nil {
		block.Advance(len(match[0]))
	}
	return node
}

func (p wikiParser) link(name, place, label string) ast.Node {
	url := ""
	if name != "" {
		if url = p.Wiki(name); url == "" {
			return nil
		}
	}
	if url = Markdown(p).at(url, place); url == "" {
		return nil
	}
	written := name + place
	if p.Obsidian {
		written = strings.ReplaceAll(strings.TrimPrefix(written, "#"), "#", " › ")
	}
	return resolvedLink(url, cmp.Or(label, written))
}
