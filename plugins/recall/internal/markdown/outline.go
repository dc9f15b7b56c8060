package markdown

import (
	"cmp"
	"iter"
	"regexp"
	"strings"
)

type line struct {
	text string
	// number counts from 1, and end is the byte after its line end.
	number, end int
}

// marks splits the run of #, ` or ~ off the start of a line.
func (l line) marks() (run, after string) {
	content := strings.TrimLeft(l.text, " \t")
	if content == "" || !strings.ContainsAny(content[:1], "#`~") {
		return "", content
	}
	after = strings.TrimLeft(content, content[:1])
	return content[:len(content)-len(after)], after
}

// linesOutsideCode yields the lines outside fenced code. Unlike a full Markdown parser it takes linear time on any
// text, and every document that is written passes here.
func linesOutsideCode(text string) iter.Seq[line] {
	return func(yield func(line) bool) {
		var l line
		fence := ""
		for l.text = range strings.Lines(text) {
			l.number++
			l.end += len(l.text)
			switch run, after := l.marks(); {
			case fence != "":
				if strings.HasPrefix(run, fence) && strings.TrimSpace(after) == "" {
					fence = ""
				}
			case len(run) >= 3 && run[0] != '#' && !strings.Contains(after, "`"):
				fence = run
			case !yield(l):
				return
			}
		}
	}
}

// Heading is a line that starts with up to six #, or one underlined with = or -.
type Heading struct {
	Level int
	Text  string
	// Start and End are the bytes of its line, with the line end.
	Start, End int
}

// underlined recognises a setext heading, but only if its text is a single line.
func underlined(before, title, l line) (Heading, bool) {
	rule := strings.TrimSpace(l.text)
	text := strings.TrimSpace(title.text)
	if len(rule) < 3 || text == "" || strings.TrimSpace(before.text) != "" || title.number+1 != l.number ||
		strings.ContainsAny(title.text[:1], "#-*>| \t") {
		return Heading{}, false
	}
	level := strings.IndexByte("=-", rule[0]) + 1
	return Heading{level, text, title.end - len(title.text), l.end}, level > 0 && strings.Trim(rule, rule[:1]) == ""
}

// Headings yields those that are outside code.
func Headings(text string) iter.Seq[Heading] {
	return func(yield func(Heading) bool) {
		var last, beforeLast line
		for l := range linesOutsideCode(text) {
			heading, isUnderline := underlined(beforeLast, last, l)
			beforeLast, last = last, l
			if isUnderline && !yield(heading) {
				return
			}
			run, after := l.marks()
			title := strings.TrimSpace(after)
			indented := strings.HasPrefix(l.text, "    ") || l.text[0] == '\t'
			if run == "" || run[0] != '#' || len(run) > 6 || indented || title == "" ||
				after[0] != ' ' && after[0] != '\t' {
				continue
			}
			if bare := strings.TrimRight(title, "#"); strings.HasSuffix(bare, " ") {
				title = strings.TrimSpace(bare)
			}
			if !yield(Heading{len(run), title, l.end - len(l.text), l.end}) {
				return
			}
		}
	}
}

// FirstHeading is the zero Heading if text has none.
func FirstHeading(text string) Heading {
	for heading := range Headings(text) {
		return heading
	}
	return Heading{}
}

// Link is a link outside code.
type Link struct {
	// Target is a URL, or the name in a [[wiki link]].
	Target string
	Wiki   bool
	// Line counts from 1, and from the start of the front matter.
	Line int
}

var (
	codeOrComment = regexp.MustCompile("``[^`]+``|`[^`]+`|<!--.*?-->")
	// The groups are the name of [[name#heading|label]], and the target of [label](target) or of "[label]: target".
	link = regexp.MustCompile(`\[\[([^\s\[\]|#^\\][^\[\]|#^\\]*)[^\[\]]*\]\]|` +
		`\]\( *(<[^<>]*>|(?:[^ ()]|\([^ ()]*\))+)|^ {0,3}\[[^^\]][^\]]*\]: *(<[^<>]*>|\S+)`)
)

// Links lists the document's links.
func (d Document) Links() (links []Link) {
	front := strings.Count(d.Block, "\n")
	for line := range linesOutsideCode(d.Rest) {
		if !strings.Contains(line.text, "]") {
			continue
		}
		for _, match := range link.FindAllStringSubmatch(codeOrComment.ReplaceAllString(line.text, " "), -1) {
			target := strings.Trim(cmp.Or(match[1], match[2], match[3]), "<> \n")
			links = append(links, Link{target, match[1] != "", front + line.number})
		}
	}
	return links
}
