package markdown

import (
	"fmt"
	"strings"

	"github.com/nexusd/nexusd/sdk"
)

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
