package markdown

import (
	"iter"
	"strings"

	"github.com/nexusd/nexusd/sdk/textutil"
)

var (
	// A footnote has further paragraphs as an item of a list does.
	listMarker = textutil.NewRegexp(`^(?:(?:[-*+]|\d{1,9}[.)])(?:[ \t\n]|$)|\[\^[^\s\]]+\]:)`)
	// wholeLine matches a line that the next one cannot continue: a heading, a rule or a row of a table.
	wholeLine = textutil.NewRegexp(`^(?:#{1,6}\s|\||[-=*_]{3,}\s*$)`)
)

// unquoted takes off the marks of the quotes that a line is in.
func unquoted(text string) (rest string, depth int) {
	for {
		inner, quoted := strings.CutPrefix(strings.TrimLeft(text, " "), ">")
		if !quoted || strings.HasPrefix(text, "    ") {
			return text, depth
		}
		text, depth = strings.TrimPrefix(inner, " "), depth+1
	}
}

// paragraphs yields the text outside fenced and indented code, in pieces that no code span reaches out of.
// Each has the number of its first line.
func paragraphs(text string) iter.Seq[line] {
	return func(yield func(line) bool) {
		var p line
		// items has the column at which the text of each open item of a list starts.
		var items []int
		continuable, depth, last := false, 0, 0
		for l := range linesOutsideCode(text) {
			start := l.end - len(l.text)
			// Fenced code that is not indented ends a list.
			if fence, quotes := unquoted(text[last:start]); fence != "" &&
				(fence[0] == '`' || fence[0] == '~' || quotes > depth && text[last] == '>') {
				items = items[:0]
			}
			last = l.end
			rest, quotes := unquoted(l.text)
			content := strings.TrimLeft(rest, " \t")
			if content == "" || content == "\n" {
				continue
			}
			marker := ""
			if strings.ContainsAny(content[:1], "-*+[0123456789") {
				marker = listMarker.FindString(content)
			}
			whole := strings.ContainsAny(content[:1], "#|-=*_") && wholeLine.MatchString(content)
			if continuable && start == p.end && quotes <= depth && marker == "" && !whole {
				p.text, p.end = text[p.end-len(p.text):l.end], l.end
				continue
			}
			indent := width(rest[:len(rest)-len(content)])
			margin := 0
			if quotes < depth || quotes > depth && l.text[0] == '>' {
				items = items[:0]
			}
			for len(items) > 0 && items[len(items)-1] > indent {
				items = items[:len(items)-1]
			}
			if len(items) > 0 {
				margin = items[len(items)-1]
			}
			// Obsidian lets a list's items be indented by any amount.
			if indent >= margin+codeIndent && (marker == "" || len(items) == 0 && (!continuable || start != p.end)) {
				continue
			}
			if marker != "" {
				items = append(items, indent+min(len(marker), codeIndent))
			}
			if p.text != "" && !yield(p) {
				return
			}
			p, continuable, depth = l, !whole, quotes
		}
		if p.text != "" {
			yield(p)
		}
	}
}

// visible is the text with spaces in place of its code spans, its comments and its escaped brackets.
func (l line) visible() string {
	text := l.text
	if !strings.ContainsAny(text, "`<\\") {
		return text
	}
	ticksAt := func(at int) int { return len(text) - at - len(strings.TrimLeft(text[at:], "`")) }
	// The last closing mark of each kind is known, so that no search is in vain and the time stays linear.
	lastTicks, lastComment := map[int]int{}, strings.LastIndex(text, "-->")
	for at := 0; at < len(text); at++ {
		if text[at] == '`' {
			run := ticksAt(at)
			lastTicks[run], at = at, at+run
		}
	}
	shown := []byte(text)
	for at := 0; at < len(text); {
		hidden, skipped := 0, 1
		switch rest := text[at:]; {
		case rest[0] == '\\' && len(rest) > 1 && strings.ContainsAny(rest[1:2], "[]`"):
			hidden = 2
		case strings.HasPrefix(rest, `\\`):
			skipped = 2
		case strings.HasPrefix(rest, "<!--") && lastComment > at:
			hidden = strings.Index(rest, "-->") + len("-->")
		case rest[0] == '`':
			if skipped = ticksAt(at); lastTicks[skipped] > at {
				hidden = skipped
				for closing := 0; closing != skipped; hidden += closing {
					hidden += strings.IndexByte(rest[hidden:], '`')
					closing = ticksAt(at + hidden)
				}
			}
		}
		for i := at; i < at+hidden; i++ {
			shown[i] = ' '
		}
		at += max(hidden, skipped)
	}
	return string(shown)
}
