// Package markdown reads and edits Markdown texts with front matter.
package markdown

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/pelletier/go-toml/v2"
	"go.yaml.in/yaml/v3"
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

// isFence also takes the dots with which YAML, and so Pandoc, may end front matter.
func isFence(line string) bool {
	line = strings.TrimRight(line, " \t\n")
	return line == "---" || line == "..."
}

// Split finds the front matter: a block between two lines of --- that starts with a key, or is empty.
func Split(text string) Document {
	blank := len(text) - len(strings.TrimLeftFunc(text, unicode.IsSpace))
	firstLine := strings.LastIndexByte(text[:blank], '\n') + 1
	header, rest, found := textutil.CutFrontMatter(text[firstLine:], isFence)
	if !found || text[firstLine] != '-' || !isHeader(header) {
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
	return d.Block == "" && strings.TrimSpace(first) == "---" && keyLine.MatchString(rest) &&
		!strings.Contains(rest, "\n---")
}

// maxBlock bounds the work of the YAML parser.
const maxBlock = 64 << 10

var keyLine = textutil.NewRegexp(`^["']?[\pL\pN_$][^:\n]{0,200}:`)

var tagList = textutil.NewRegexp(`^#\S.*$`)

// Fields is front matter as text, by key in small letters. A list's items are joined by commas.
type Fields map[string]string

// Fields reads the front matter. An entry that is not YAML, such as "title: a: b",
// is taken as it is written and named in the error; the others are not affected.
func (d Document) Fields() (Fields, error) {
	fields := Fields{}
	if d.Block == "" {
		return tomlFields(d.Rest), nil
	}
	if len(d.Block) > maxBlock {
		return fields, fmt.Errorf("it is over %d KiB, and is not read", maxBlock>>10)
	}
	var problems []error
	for _, entry := range entriesOf(d.Block) {
		key, value, err := readEntry(entry)
		if _, repeated := fields[key]; repeated {
			err = errors.New("it is there twice")
		}
		fields[key] = value
		if err != nil {
			problems = append(problems, fmt.Errorf("%.40s: %w", key, err))
		}
	}
	return fields, errors.Join(problems...)
}

// tomlFields reads the front matter of Hugo and Zola. It stays part of the body, since edits write only YAML.
func tomlFields(text string) Fields {
	fields := Fields{}
	header, _, found := textutil.CutFrontMatter(text, func(line string) bool {
		return strings.TrimSpace(line) == "+++"
	})
	var values map[string]any
	if !found || len(header) > maxBlock || toml.Unmarshal([]byte(header), &values) != nil {
		return fields
	}
	for key, value := range values {
		var node yaml.Node
		if node.Encode(value) == nil {
			fields[strings.ToLower(key)] = flatten(&node)
		}
	}
	return fields
}

// List returns the items of a field that may be a list, or one text with commas.
func (d Document) List(key string) (items []string) {
	if len(d.Block) > maxBlock {
		return nil
	}
	for _, entry := range entriesOf(d.Block) {
		if keyOf(entry) != key {
			continue
		}
		var lists map[string][]string
		if yaml.Unmarshal([]byte(entry), &lists) != nil {
			_, value, _ := readEntry(entry) // one that is not YAML is taken as it is written
			return strings.Split(value, ",")
		}
		for _, list := range lists {
			items = list
		}
	}
	return items
}

func keyOf(entry string) string {
	key, _, _ := strings.Cut(entry, ":")
	return strings.ToLower(strings.Trim(key, " \t\n\"'"))
}

func continues(line string) bool { return strings.ContainsAny(line[:1], " \t\n-#]}") && !isFence(line) }

// entriesOf cuts a block before each line that starts a key.
func entriesOf(block string) (entries []string) {
	start, end := -1, 0
	for line := range strings.Lines(block) {
		if !continues(line) {
			if start >= 0 {
				entries = append(entries, block[start:end])
			}
			start = end
			if isFence(line) {
				start = -1
			}
		}
		end += len(line)
	}
	return entries
}

func readEntry(entry string) (key, value string, err error) {
	_, value, hasColon := strings.Cut(entry, ":")
	key, value = keyOf(entry), strings.TrimSpace(value)
	// YAML would take "tags: #a #b" for a comment.
	if hasColon && (isPlain(value) || (key == "tags" || key == "tag") && tagList.MatchString(value)) {
		return key, value, nil
	}
	if items, plain := plainList(value); plain {
		return key, items, nil
	}
	var parsed yaml.Node
	if yaml.Unmarshal([]byte(entry), &parsed) != nil || len(parsed.Content) == 0 ||
		len(parsed.Content[0].Content) != 2 {
		return key, value, errors.New("it is not valid YAML; put its value in quotes")
	}
	return key, flatten(parsed.Content[0].Content[1]), nil
}

// plainList flattens a list such as [work, to-do], which most notes have, without the cost of a YAML parser.
func plainList(value string) (flat string, plain bool) {
	if len(value) < 2 || value[0] != '[' || value[len(value)-1] != ']' {
		return "", false
	}
	items := strings.Split(value[1:len(value)-1], ",")
	for i, item := range items {
		items[i] = strings.Trim(item, " ")
		if !isPlain(items[i]) || strings.ContainsAny(item, "[]{}:?") || strings.EqualFold(items[i], "null") {
			return "", false
		}
	}
	return strings.Join(items, ", "), true
}

// isPlain reports whether YAML reads value as the very text that it is.
func isPlain(value string) bool {
	return value != "" && value != "null" && value == strings.TrimSpace(value) &&
		!strings.ContainsAny(value[:1], "\"'[]{}|>&*!%@`#-?:,~") &&
		!strings.HasSuffix(value, ":") && !strings.Contains(value, ": ") && !strings.Contains(value, " #") &&
		!strings.ContainsFunc(value, func(r rune) bool { return !strconv.IsPrint(r) })
}

func flatten(node *yaml.Node) string {
	if node.Kind == yaml.ScalarNode && node.Tag != "!!null" {
		return strings.TrimSpace(node.Value)
	}
	var parts []string
	for i, part := range node.Content {
		if node.Kind == yaml.MappingNode && i%2 == 1 {
			parts[len(parts)-1] += ": " + flatten(part)
		} else {
			parts = append(parts, flatten(part))
		}
	}
	return strings.Join(parts, ", ")
}

// Scalar writes value on one line of YAML, so that it stays text.
func Scalar(value string) string {
	if isPlain(value) {
		return value
	}
	return strconv.Quote(value) // each of its escapes is one of YAML's
}

// NewBlock writes front matter from alternating keys and values, omitting empty values.
func NewBlock(pairs ...string) string {
	var block strings.Builder
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i+1] != "" {
			fmt.Fprintf(&block, "%s: %s\n", pairs[i], Scalar(pairs[i+1]))
		}
	}
	return "---\n" + block.String() + "---\n"
}

// With returns the document with one field set, and all else as it was.
func (d Document) With(key, value string) Document {
	line := key + ": " + Scalar(value) + "\n"
	if d.Block == "" {
		return Document{"---\n" + line + "---\n", "\n" + d.Rest}
	}
	for _, entry := range entriesOf(d.Block) {
		if keyOf(entry) == key {
			return Document{strings.Replace(d.Block, "\n"+entry, "\n"+line, 1), d.Rest}
		}
	}
	end := strings.LastIndexByte(strings.TrimSuffix(d.Block, "\n"), '\n') + 1
	return Document{d.Block[:end] + line + d.Block[end:], d.Rest}
}

// Time reads a date, with or without a time of day. It is zero if there is none.
func (f Fields) Time(key string) time.Time {
	for _, layout := range []string{
		time.RFC3339, time.DateOnly, time.DateTime, "2006-01-02T15:04:05", "2006-01-02T15:04", "2006-01-02 15:04",
	} {
		if at, err := time.Parse(layout, f[key]); err == nil {
			return at
		}
	}
	return time.Time{}
}
