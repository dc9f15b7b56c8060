// Package markdown reads and edits Markdown texts with front matter.
package markdown

import (
	"strings"
	"unicode"

	utf "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/nexusd/nexusd/sdk/textutil"
)

// Document is a text with LF line ends, in its two parts.
type Document struct {
	// Block is the front matter with its two fences, or empty. Block + Rest is the text.
	Block, Rest string
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// Decode returns a file's text, without its byte order mark and with LF line ends.
func Decode(file []byte) string {
	text, _, _ := transform.Bytes(utf.BOMOverride(transform.Nop), file) // it replaces what it cannot decode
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
	blank := len(text) - len(strings.TrimLeftFunc(text, unicode.IsSpace))
	firstLine := strings.LastIndexByte(text[:blank], '\n') + 1
	header, rest, found := textutil.CutFrontMatter(text[firstLine:], isFence)
	if !found || !isHeader(header) {
		return Document{Rest: text}
	}
	return Document{text[:len(text)-len(rest)], rest}
}

// isHeader tells front matter from headings and paragraphs between two horizontal rules.
func isHeader(header string) bool {
	var hasKey, hasComment, afterBlank bool
	for line := range strings.Lines(header) {
		switch content := strings.TrimSpace(line); {
		case content == "":
			afterBlank = true
		case hasKey && (!afterBlank || continues(line)), keyLine.MatchString(line):
			hasKey, afterBlank = true, false
		case content[0] == '#':
			hasComment = true
		default:
			return false
		}
	}
	return hasKey || !hasComment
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
	text = strings.TrimRight(trimBlankLines(Decode([]byte(text))), " \t\n")
	if text == "" {
		return ""
	}
	return text + "\n"
}

// OneLine joins the words of text by spaces, and cuts it to that many characters.
func OneLine(text string, characters int) string {
	var line []rune
	for word := range strings.FieldsSeq(text) {
		if len(line) > 0 {
			line = append(line, ' ')
		}
		line = append(line, []rune(word[:min(len(word), 4*characters+4)])...)
		if len(line) > characters {
			return string(line[:characters-1]) + "…"
		}
	}
	return string(line)
}

// Unclosed reports whether the text starts like front matter that never ends.
func (d Document) Unclosed() bool {
	first, rest, _ := strings.Cut(d.Body(), "\n")
	return d.Block == "" && isFence(first) && keyLine.MatchString(rest) && !strings.Contains(rest, "\n---")
}
