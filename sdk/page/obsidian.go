package page

import (
	"cmp"
	"fmt"
	"html/template"
	"slices"
	"strings"
	"unicode"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/parser"
	"github.com/yuin/goldmark/renderer"
	"github.com/yuin/goldmark/text"
	"github.com/yuin/goldmark/util"

	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/sdk/textutil"
)

// Anchor returns the id that Markdown.Anchors gives a heading, or a block if place starts with ^. It is
// the same for the heading's own text, as Obsidian links to it, and for GitHub's form of that.
func Anchor(place string) string {
	// The prefixes keep a text's ids apart from the console's.
	prefix := "h-"
	if strings.HasPrefix(place, "^") {
		prefix = "b-"
	}
	return prefix + strings.Join(strings.Fields(strings.Map(func(r rune) rune {
		switch {
		case unicode.In(r, unicode.Letter, unicode.Number, unicode.Mn, unicode.Mc) && r != '\ufe0f':
			return r
		case unicode.IsSpace(r) || r == '-':
			return ' '
		}
		return -1
	}, textutil.Fold(place))), "-")
}

// addObsidian adds the syntax that Markdown.Obsidian names.
func (m Markdown) addObsidian(converter goldmark.Markdown) {
	converter.Parser().AddOptions(
		// It comes before link definitions and tables, which would take the callout's first line for theirs.
		parser.WithParagraphTransformers(util.Prioritized(calloutFinder{}, 50)),
		parser.WithInlineParsers(util.Prioritized(highlightParser{}, 500), util.Prioritized(markParser(m), 500)))
	converter.Renderer().AddOptions(renderer.WithNodeRenderers(util.Prioritized(elementRenderer{}, 500)))
}

var elementKind = ast.NewNodeKind("Element")

// tags are the HTML around an element's children. They are written as they are.
type tags struct{ open, close string }

func (t tags) html() tags       { return t }
func (tags) Kind() ast.NodeKind { return elementKind }
func (tags) Dump([]byte, int)   {}

type blockElement struct {
	ast.BaseBlock
	tags
}

type inlineElement struct {
	ast.BaseInline
	tags
}

type elementRenderer struct{}

func (elementRenderer) RegisterFuncs(registry renderer.NodeRendererFuncRegisterer) {
	registry.Register(elementKind, func(w util.BufWriter, _ []byte, n ast.Node, entering bool) (ast.WalkStatus, error) {
		var err error
		if element, ok := n.(interface{ html() tags }); ok && entering {
			_, err = w.WriteString(element.html().open)
		} else if ok {
			_, err = w.WriteString(element.html().close)
		}
		return ast.WalkContinue, err
	})
}

// The groups are the type of "[!type]- Title", and the sign of one that folds.
var calloutPattern = lazyregexp.New(`^\[!([\pL\pN_ -]+)(?:\|[^\]]*)?\]([+-]?)[ \t]*`)

// calloutColours has the console's class for each type of callout that is not plain.
var calloutColours = map[string][]string{
	" good": {"tip", "hint", "important", "success", "check", "done"},
	" warn": {"question", "help", "faq", "warning", "caution", "attention"},
	" bad":  {"failure", "fail", "missing", "danger", "error", "bug"},
}

// calloutTags is the attribute of a quote that is a callout.
const calloutTags = "callout"

// calloutFinder makes a title of the first line of a quote that starts with [!type].
type calloutFinder struct{}

func (calloutFinder) Transform(paragraph *ast.Paragraph, reader text.Reader, _ parser.Context) {
	quote, lines := paragraph.Parent(), paragraph.Lines()
	if quote.Kind() != ast.KindBlockquote || quote.FirstChild() != paragraph || lines.Len() == 0 {
		return
	}
	first := lines.At(0)
	first = first.TrimLeftSpace(reader.Source())
	match := calloutPattern.FindStringSubmatch(string(first.Value(reader.Source())))
	if match == nil {
		return
	}
	kind, class := strings.ToLower(match[1]), "callout"
	for colour, kinds := range calloutColours {
		if slices.Contains(kinds, kind) {
			class += colour
		}
	}
	box, title := tags{`<div class="` + class + `">`, "</div>\n"}, &blockElement{tags: tags{"<div>", "</div>\n"}}
	if match[2] != "" {
		box = tags{`<details class="` + class + map[string]string{"+": `" open>`, "-": `">`}[match[2]], "</details>\n"}
		title.tags = tags{"<summary>", "</summary>\n"}
	}
	first = first.WithStart(first.Start + len(match[0]))
	if first = first.TrimRightSpace(reader.Source()); first.IsEmpty() {
		letters := []rune(kind)
		letters[0] = unicode.ToTitle(letters[0])
		title.open += template.HTMLEscapeString(string(letters))
	} else {
		title.Lines().Append(first)
	}
	quote.SetAttributeString(calloutTags, box)
	quote.InsertBefore(quote, paragraph, title)
	if lines.SetSliced(1, lines.Len()); lines.Len() == 0 {
		quote.RemoveChild(quote, paragraph)
	}
}

// boxCallout waits until the parser has finished with the quote.
func boxCallout(quote *ast.Blockquote) {
	found, _ := quote.AttributeString(calloutTags)
	if box, ok := found.(tags); ok {
		callout := &blockElement{tags: box}
		for quote.HasChildren() {
			callout.AppendChild(callout, quote.FirstChild())
		}
		replace(quote, callout)
	}
}

// highlightParser reads ==highlights==.
type highlightParser struct{}

func (highlightParser) Trigger() []byte                           { return []byte("=") }
func (highlightParser) IsDelimiter(b byte) bool                   { return b == '=' }
func (highlightParser) CanOpenCloser(a, b *parser.Delimiter) bool { return a.Char == b.Char }
func (highlightParser) OnMatch(int) ast.Node {
	return &inlineElement{tags: tags{"<mark>", "</mark>"}}
}

func (p highlightParser) Parse(_ ast.Node, block text.Reader, context parser.Context) ast.Node {
	before := block.PrecendingCharacter()
	line, segment := block.PeekLine()
	if before == '=' {
		return nil
	}
	delimiter := parser.ScanDelimiter(line, before, 2, p)
	if delimiter == nil || delimiter.OriginalLength != 2 {
		return nil
	}
	delimiter.Segment = segment.WithStop(segment.Start + 2)
	block.Advance(2)
	context.PushDelimiter(delimiter)
	return delimiter
}

var (
	breakPattern   = lazyregexp.New(`^<[bB][rR] ?/?>`)
	blockIDPattern = lazyregexp.New(`^\^[A-Za-z0-9-]+\s*$`)
	tagPattern     = lazyregexp.New(`^#[\pN_/-]*[\pL\p{So}][\pL\pM\pN\p{So}_/-]*`)
)

// markParser reads <br>, which is the only line break that a table's cell can have, a block's ^id and a #tag.
type markParser Markdown

func (markParser) Trigger() []byte { return []byte("<^#") }

func (m markParser) Parse(_ ast.Node, block text.Reader, context parser.Context) ast.Node {
	line, _ := block.PeekLine()
	if written := breakPattern.Find(line); written != nil {
		block.Advance(len(written))
		return &inlineElement{tags: tags{open: "<br>"}}
	}
	if !unicode.IsSpace(block.PrecendingCharacter()) {
		return nil
	}
	if blockIDPattern.Match(line) {
		id := strings.TrimSpace(string(line))
		block.Advance(len(id))
		if !m.Anchors {
			return &inlineElement{}
		}
		return &inlineElement{tags: tags{`<span id="` + template.HTMLEscapeString(Anchor(id)) + `">`, "</span>"}}
	}
	written := tagPattern.Find(line)
	if written == nil || m.Tag == nil || context.IsInLinkLabel() {
		return nil
	}
	block.Advance(len(written))
	link := resolvedLink(m.Tag(string(written[1:])), string(written))
	link.SetAttributeString("class", []byte("tag"))
	return link
}

// anchors gives each heading an id of its own. A repeated one is numbered, as on GitHub.
type anchors map[string]int

func (used anchors) add(heading *ast.Heading, source []byte) {
	id := Anchor(strings.TrimPrefix(wordsOf(heading, source), "^"))
	if used[id]++; used[id] > 1 {
		id = fmt.Sprint(id, "-", used[id]-1)
	}
	heading.SetAttributeString("id", []byte(id))
}

func wordsOf(parent ast.Node, source []byte) string {
	var words strings.Builder
	_ = ast.Walk(parent, func(node ast.Node, entering bool) (ast.WalkStatus, error) {
		if written, ok := node.(*ast.Text); ok && entering {
			words.Write(written.Value(source))
		} else if made, ok := node.(*ast.String); ok && entering {
			words.Write(made.Value)
		}
		return ast.WalkContinue, nil
	})
	return words.String()
}

// at adds to a URL the place that a link names after its #. The URL of a link within one text is "".
func (m Markdown) at(url, place string) string {
	// Of [[note#chapter#section]], the last counts.
	place = place[strings.LastIndexByte(place, '#')+1:]
	if !m.Obsidian || place == "" || url == "" && !m.Anchors {
		return url
	}
	return url + "#" + Anchor(place)
}

// The groups are the description and the width of "A cat|300x200".
var sizePattern = lazyregexp.New(`^(?:(.*)\|)? *(\d{1,4})(?:x\d+)?$`)

// image returns the image that a target names, if Image has one.
func (m Markdown) image(target string, wiki bool, label string) ast.Node {
	if m.Image == nil {
		return nil
	}
	url := m.Image(target, wiki)
	if url == "" {
		return nil
	}
	size := sizePattern.FindStringSubmatch(label)
	if size != nil {
		label = size[1]
	}
	image := ast.NewImage(resolvedLink(url, cmp.Or(label, target)))
	image.SetAttributeString(resolved, true)
	image.SetAttributeString("loading", []byte("lazy"))
	if size != nil {
		image.SetAttributeString("width", []byte(size[2]))
	}
	return image
}
