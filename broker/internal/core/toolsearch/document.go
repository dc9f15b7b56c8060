package toolsearch

import (
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/textutil"
)

// Document is one tool.
type Document struct {
	// Name is the name under which it is listed.
	Name string
	// Servers has the entry names and program names of its servers.
	Servers []string
	// Definition supplies the title, the description, the input schema and the tool's own name.
	Definition mcp.Object
}

// field is a part of a Document that has its own weight.
type field int

const (
	nameField field = iota
	titleField
	serverField
	// summaryField is the first sentence of the description, which says what the tool does. The rest often speaks
	// of other tools.
	summaryField
	detailField
	// argumentField has the names of the arguments and the values that they allow.
	argumentField
	argumentDetailField
	fieldCount
)

// What is read of a definition, however large it is.
const (
	maxFieldBytes  = 2048
	maxSchemas     = 64
	maxSchemaDepth = 4
)

// fieldTexts holds the text of each field of one Document.
type fieldTexts struct {
	text    [fieldCount][]byte
	schemas int
}

func (f *fieldTexts) read(d Document) {
	for i := range f.text {
		f.text[i] = f.text[i][:0]
	}
	f.schemas = 0

	f.add(nameField, d.Name)
	if own := d.Definition.Text("name"); own != d.Name {
		f.add(titleField, own)
	}
	if title := d.Definition.Text("title"); title != "" {
		f.add(titleField, title)
	} else {
		f.add(titleField, d.Definition.Object("annotations").Text("title"))
	}
	for _, server := range d.Servers {
		f.add(serverField, server)
	}
	summary, detail := cutSentence(d.Definition.Text("description"))
	f.add(summaryField, summary)
	f.add(detailField, detail)
	f.readSchema(d.Definition.Get("inputSchema"), 0)
}

func (f *fieldTexts) add(to field, text string) {
	if room := maxFieldBytes - len(f.text[to]); room > 0 && text != "" {
		f.text[to] = append(append(f.text[to], textutil.Truncate(text, room)...), '\n')
	}
}

func (f *fieldTexts) readSchema(schema mcp.Raw, depth int) {
	if f.schemas++; f.schemas > maxSchemas || depth > maxSchemaDepth {
		return
	}
	for _, member := range mcp.AsObject(schema) {
		switch member.Name {
		case "description":
			f.add(argumentDetailField, mcp.Unquote(member.Value))
		case "enum":
			f.add(argumentField, string(member.Value[:min(len(member.Value), maxFieldBytes/8)]))
		case "items":
			f.readSchema(member.Value, depth+1)
		case "properties", "$defs":
			for _, property := range mcp.AsObject(member.Value) {
				f.add(argumentField, property.Name)
				f.readSchema(property.Value, depth+1)
			}
		case "anyOf", "oneOf", "allOf":
			choices, _ := mcp.ParseArrayUpTo(member.Value, maxSchemas) // anything else has no words for us
			for _, choice := range choices {
				f.readSchema(choice, depth+1)
			}
		}
	}
}

func cutSentence(text string) (first, rest string) {
	text = strings.TrimSpace(text)
	end := len(text)
	for _, stop := range [...]string{". ", ".\n", "\n\n", "。"} {
		if at := strings.Index(text[:end], stop); at >= 0 {
			end = at
		}
	}
	return text[:end], text[end:]
}
