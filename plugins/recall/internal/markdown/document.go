// Package markdown reads and edits Markdown texts with front matter.
package markdown

import (
	"iter"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Document is a text with LF line ends, in its two parts.
type Document struct {
	// Block is the front matter with its two fences, or empty. Block + Rest is the text.
	Block, Rest string
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// Decode returns a file's text, without its byte order mark and with LF line ends.
func Decode(file []byte) string {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), file) // it replaces what it cannot decode
	return Unix(string(text))
}

// Unix gives text LF line ends.
func Unix(text string) string {
	if !strings.Contains(text, "\r") {
		return text
	}
	return lineEnds.Replace(text)
}

func isFence(line string) bool { return strings.TrimRight(line, " \t\n") == "---" }

// Split finds the front matter: a block between two lines of --- that starts with a key, or is empty.
func Split(text string) Document {
	var opened, hasKey, hasComment bool
	end := 0
	for line := range strings.Lines(text) {
		end += len(line)
		switch content := strings.TrimSpace(line); {
		case isFence(line) && !opened:
			opened = true
		case isFence(line) && (hasKey || !hasComment):
			return Document{text[:end], text[end:]}
		case content == "" || hasKey:
		case opened && content[0] == '#': // or a heading, under a rule
			hasComment = true
		case opened && keyLine.MatchString(line):
			hasKey = true
		default:
			return Document{Rest: text}
		}
	}
	return Document{Rest: text}
}

// Text is the whole document.
func (d Document) Text() string { return d.Block + d.Rest }

// Body is what follows the front matter, less the blank lines before it.
func (d Document) Body() string { return trimBlankLines(d.Rest) }

func trimBlankLines(text string) string {
	indent := len(text) - len(strings.TrimLeft(text, " \t\n"))
	return text[strings.LastIndexByte(text[:indent], '\n')+1:]
}

// Tidy returns typed text with LF line ends, no blank lines around it and one line end, or "" if it is blank.
func Tidy(text string) string {
	if text = strings.TrimRight(trimBlankLines(Decode([]byte(text))), " \t\n"); text == "" {
		return ""
	}
	return text + "\n"
}

// Heading is a line that starts with up to six #.
type Heading struct {
	Level int
	Text  string
	// Start and End are the bytes of its line, with the line end.
	Start, End int
}

// Headings yields those that are outside fenced code. It takes linear time on any
// text, which a full parser does not promise, and runs for every document indexed.
func Headings(text string) iter.Seq[Heading] {
	return func(yield func(Heading) bool) {
		fence, end := "", 0
		for line := range strings.Lines(text) {
			end += len(line)
			content := strings.TrimLeft(line, " ")
			if content == "" || !strings.Contains("#`~", content[:1]) {
				continue
			}
			after := strings.TrimLeft(content, content[:1])
			marks, title := content[:len(content)-len(after)], strings.TrimSpace(after)
			switch {
			case fence != "":
				if strings.HasPrefix(marks, fence) && title == "" {
					fence = ""
				}
			case marks[0] != '#':
				if len(marks) >= 3 && !strings.Contains(after, "`") {
					fence = marks
				}
			case len(marks) <= 6 && len(line)-len(content) < 4 && title != "" && (after[0] == ' ' || after[0] == '\t'):
				if bare := strings.TrimRight(title, "#"); strings.HasSuffix(bare, " ") {
					title = strings.TrimSpace(bare)
				}
				if !yield(Heading{len(marks), title, end - len(line), end}) {
					return
				}
			}
		}
	}
}

// OneLine joins the words of text by spaces, and cuts it to that many characters.
func OneLine(text string, characters int) string {
	var line []rune
	for word := range strings.FieldsSeq(text) {
		if len(line) > 0 {
			line = append(line, ' ')
		}
		if line = append(line, []rune(word[:min(len(word), 4*characters+4)])...); len(line) > characters {
			return string(line[:characters-1]) + "…"
		}
	}
	return string(line)
}

// Unclosed reports whether the text starts like front matter that never ends.
func (d Document) Unclosed() bool {
	return d.Block == "" && Split(d.Rest+"\n---\n").Block != "" && strings.TrimSpace(d.Rest) != "---"
}
