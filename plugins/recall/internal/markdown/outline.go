package markdown

import (
	"fmt"
	"iter"
	"strings"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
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

// fenceMarks is marks for a line that may be in a quote, or start an item of a list.
func (l line) fenceMarks() (run, after string) {
	return line{text: strings.TrimLeft(l.text, " \t>-*+.)0123456789")}.marks()
}

// codeIndent is the number of columns that make a line code, and that of a tab.
const codeIndent = 4

// width counts the columns of what a line starts with.
func width(lead string) (columns int) {
	for _, c := range []byte(lead) {
		if columns++; c == '\t' {
			columns += (codeIndent - columns%codeIndent) % codeIndent
		}
	}
	return columns
}

// linesOutsideCode yields the lines outside fenced code. Unlike a full Markdown parser it takes linear time on any
// text, and every document that is written passes here.
func linesOutsideCode(text string) iter.Seq[line] {
	return func(yield func(line) bool) {
		var l line
		fence, quoted, column := "", false, 0
		for l.text = range strings.Lines(text) {
			l.number++
			l.end += len(l.text)
			inQuote := strings.HasPrefix(strings.TrimLeft(l.text, " \t"), ">")
			if quoted && !inQuote { // code ends with its quote
				fence, quoted = "", false
			}
			switch run, after := l.fenceMarks(); {
			case fence != "":
				// Code may show Markdown, with fences of its own in lists or further in.
				lead := l.text[:len(l.text)-len(run)-len(after)]
				if strings.HasPrefix(run, fence) && strings.TrimSpace(after) == "" && quoted == inQuote &&
					strings.Trim(lead, " \t>") == "" && width(lead) < column+codeIndent {
					fence = ""
				}
			case len(run) >= 3 && (run[0] == '~' || run[0] == '`' && !strings.Contains(after, "`")):
				fence, quoted, column = run, inQuote, width(l.text[:len(l.text)-len(run)-len(after)])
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

// TopHeading returns the heading that names a whole text, or else the zero Heading. That is its first, if it is of
// level one. After other text it must also be the only one of that level, or it is one section among others.
func TopHeading(text string) (top Heading) {
	for heading := range Headings(text) {
		switch {
		case top.Level == 0 && heading.Level > 1, top.Level == 1 && heading.Level == 1:
			return Heading{}
		case top.Level == 0 && strings.TrimSpace(text[:heading.Start]) == "":
			return heading
		case top.Level == 0:
			top = heading
		}
	}
	return top
}

var (
	linkLabel = textutil.NewRegexp(`!?\[\[(?:[^\[\]|]*\|)?([^\[\]]+)\]\]|!?\[([^\[\]]*)\]\([^()]*\)|%%.*?%%`)
	markedUp  = textutil.NewRegexp("`([^`]+)`|" +
		`\B\*{1,3}([^*\s](?:[^*]*[^*\s])?)\*{1,3}\B|==([^=\s][^=]*)==|\\([[:punct:]])`)
)

// Plain is the heading's words, without the marks of links, code and emphasis.
func (h Heading) Plain() string {
	if !strings.ContainsAny(h.Text, "[%`*=\\") {
		return h.Text
	}
	return strings.TrimSpace(markedUp.ReplaceAllString(linkLabel.ReplaceAllString(h.Text, "$1$2"), "$1$2$3$4"))
}

// Append adds text, starting on a new line.
func Append(text, added string) string {
	if text != "" {
		text = EndLine(text)
	}
	return text + strings.TrimRight(added, " \t\n") + "\n"
}

// section returns the bytes under the first heading of that name, up to the next of the same or a higher rank.
// Without a name, that is the whole text.
func section(text, name string) (start, end int, err error) {
	const named = 20
	if name == "" {
		return 0, len(text), nil
	}
	d := Split(text)
	level := 0
	name = strings.TrimSpace(name)
	var others []string
	for heading := range Headings(d.Rest) {
		switch {
		case level > 0 && heading.Level <= level:
			return start, len(d.Block) + heading.Start, nil
		case level == 0 && (heading.Text == name || strings.Repeat("#", heading.Level)+" "+heading.Text == name):
			level, start = heading.Level, len(d.Block)+heading.End
		case len(others) < named:
			others = append(others, fmt.Sprintf("%.60q", heading.Text))
		}
	}
	if level == 0 {
		return 0, 0, sdk.Errorf("SECTION_NOT_FOUND",
			"The document has no heading %.100q. It has: [%s].", name, strings.Join(others, ", "))
	}
	return start, len(text), nil
}

// EndLine adds a line end, unless text ends with one.
func EndLine(text string) string { return strings.TrimSuffix(text, "\n") + "\n" }

// ReplaceSection puts content under a heading, in place of what is there.
func ReplaceSection(text, name, content string) (string, error) {
	start, end, err := section(text, name)
	if err != nil {
		return "", err
	}
	content = Tidy(content)
	if content != "" {
		content = "\n" + content
	}
	if end < len(text) {
		content += "\n"
	}
	return EndLine(text[:start]) + content + text[end:], nil
}

// FactNotFound is the code of a key that no line has.
const FactNotFound = "FACT_NOT_FOUND"

// Fact is the outcome of SetFact.
type Fact struct {
	Key     string `json:"key"`
	Value   string `json:"value"`
	Found   bool   `json:"found"`
	Changed bool   `json:"changed"`
}

// SetFact gives a new value to the first line such as "key: value" or "- key = value",
// in a section or in the whole text. The line keeps its own style.
func SetFact(text, within, key, value string, appendIfMissing bool) (string, Fact, error) {
	fact := Fact{Key: key, Value: value}
	if key == "" || strings.Contains(key+value, "\n") {
		return "", fact, sdk.Invalidf("A fact needs a key, and is one line. Use the action patch for more.")
	}
	start, end, err := section(text, within)
	if err != nil {
		return "", fact, err
	}
	at := start
	for line := range strings.Lines(text[start:end]) {
		if lead, ok := factLead(line, key); ok {
			edited := replaceValue(text, at, lead, value)
			fact.Found, fact.Changed = true, edited != text
			return edited, fact, nil
		}
		at += len(line)
	}
	if !appendIfMissing {
		return "", fact, sdk.Errorf(FactNotFound,
			"No line starts with the key %.100q, so nothing was changed. append_if_missing adds it.", key)
	}
	fact.Changed = true
	if within == "" {
		return Append(text, key+": "+value), fact, nil
	}
	return EndLine(text[:start]) + key + ": " + value + "\n" + text[start:], fact, nil
}

// factLead returns the line up to its value.
func factLead(line, key string) (lead string, ok bool) {
	rest := strings.TrimLeft(line, " \t")
	if strings.HasPrefix(rest, "- ") || strings.HasPrefix(rest, "* ") {
		rest = rest[2:]
	}
	rest, ok = strings.CutPrefix(rest, key)
	if !ok {
		return "", false
	}
	for _, separator := range []string{":", "：", "=", " ="} {
		if value, ok := strings.CutPrefix(rest, separator); ok {
			lead = line[:len(line)-len(strings.TrimLeft(value, " \t"))]
			if strings.TrimSpace(value) == "" && strings.HasSuffix(lead, ":") {
				lead += " "
			}
			return lead, true
		}
	}
	return "", false
}

// replaceValue rewrites the line at a byte. In front matter a value is YAML, and may span lines.
func replaceValue(text string, at int, lead, value string) string {
	line, _, _ := strings.Cut(text[at:], "\n")
	end := at + len(line)
	if block := Split(text).Block; at < len(block) {
		value = Scalar(value)
		if !continues(text[at:]) {
			end = at + len(strings.TrimRight(entriesOf(block[at:])[0], "\n"))
		}
	}
	return text[:at] + lead + value + text[end:]
}
