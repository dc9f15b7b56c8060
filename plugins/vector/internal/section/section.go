// Package section cuts Markdown into the pieces that are embedded.
package section

import (
	"strings"
	"unicode/utf8"

	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/parser"
	"github.com/yuin/goldmark/text"
	"github.com/yuin/goldmark/util"
)

const (
	// MaxBody is about a paragraph. One vector blurs what is longer: see docs/internals/ranking.md.
	MaxBody = 500
	// minBody keeps a list of bare headings from costing a vector each.
	minBody = 128
	// maxLabel bounds a title or a heading that serves as context.
	maxLabel = 120
)

// Section is a part of a text.
type Section struct {
	// Offset is the byte of the text at which Body starts.
	Offset int
	Body   string
	// Context holds the title, and the heading if that is in an earlier section.
	Context string
}

// Input is what a model is given.
func (s Section) Input() string { return strings.TrimSpace(s.Context + "\n\n" + s.Body) }

// Split covers all of a text but blank stretches. Each cut depends only on what
// is near it or before it, so an append leaves the earlier sections as they were.
func Split(title, markdown string) (sections []Section) {
	title = label(title)
	for _, c := range chapters(markdown) {
		context := title
		for at := c.start; at < c.end; {
			body := Head(markdown[at:c.end], MaxBody)
			if strings.TrimSpace(body) != "" {
				sections = append(sections, Section{at, body, context})
			}
			at += len(body)
			if c.heading != title {
				context = strings.TrimSpace(title + "\n" + c.heading)
			}
		}
	}
	if len(sections) == 0 && title != "" {
		return []Section{{Context: title}}
	}
	return sections
}

func label(s string) string { return Head(strings.TrimSpace(s), maxLabel) }

// breaks are the separators to cut after, the best kind first.
var breaks = [][]string{
	{"\n\n", "\n\r\n"},
	{"\n"},
	{". ", "? ", "! ", "。", "？", "！"},
	{"; ", ", ", "；", "，", "、"},
	{" ", "\t", "\u3000"},
}

// Head returns s if it fits in limit bytes, and else its start, up to the best break in the second half of the limit.
func Head(s string, limit int) string {
	if len(s) <= limit {
		return s
	}
	half := limit / 2
	for _, kind := range breaks {
		end := 0
		for _, mark := range kind {
			if at := strings.LastIndex(s[half:limit], mark); at >= 0 {
				end = max(end, half+at+len(mark))
			}
		}
		if end > 0 {
			return s[:end]
		}
	}
	for limit > half && !utf8.RuneStart(s[limit]) {
		limit--
	}
	return s[:limit]
}

type chapter struct {
	start, end int
	heading    string
}

func chapters(markdown string) []chapter {
	source := []byte(markdown)
	all := []chapter{{end: len(markdown)}}
	for node := outlineParser().Parse(text.NewReader(source)).FirstChild(); node != nil; node = node.NextSibling() {
		if node.Kind() != ast.KindHeading || node.Lines().Len() == 0 {
			continue
		}
		line := node.Lines().At(0)
		last := &all[len(all)-1]
		if start := strings.LastIndexByte(markdown[:line.Start], '\n') + 1; start-last.start >= minBody {
			last.end = start
			all = append(all, chapter{start: start, end: len(markdown)})
		}
		all[len(all)-1].heading = label(markdown[line.Start:line.Stop])
	}
	return all
}

// outlineParser knows just enough to tell a heading from a comment in code. With
// nothing that nests, no text can make it slow.
func outlineParser() parser.Parser {
	return parser.NewParser(parser.WithBlockParsers(
		util.Prioritized(parser.NewSetextHeadingParser(), 1),
		util.Prioritized(parser.NewCodeBlockParser(), 2),
		util.Prioritized(parser.NewATXHeadingParser(), 3),
		util.Prioritized(parser.NewFencedCodeBlockParser(), 4),
		util.Prioritized(parser.NewParagraphParser(), 5),
	))
}
