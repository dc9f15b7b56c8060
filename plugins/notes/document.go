package notes

import (
	"cmp"
	"errors"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/unicode/norm"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
	"github.com/nexusd/nexusd/sdk/secrets"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	fence          = "---\n"
	maxFrontMatter = 64 << 10
	noteType       = "private-note"
	maxBody        = 1 << 20
	// The index holds these of every note in memory. Lengths are in characters.
	maxTitle   = 300
	maxSummary = 2000
	maxTag     = 100
	maxTags    = 50

	pathRoot        = "notes/"
	pathExtension   = ".md"
	defaultCategory = "services"
	// In bytes. An export must unpack on common file systems.
	maxPath    = 512
	maxSegment = 255
)

// draft is a note as its author sent it, once that has been checked.
type draft struct {
	path string
	// title is set if the path was made from it.
	title  string
	fields frontMatter
	body   string
}

var errTooLarge = sdk.Errorf(sdk.TooLarge,
	"A note's text may be %d MiB. Nothing was written. Split it into several notes.", maxBody>>20)

// draft checks the input of a write. Its title, summary and tags, if sent, override those in the front matter.
func (in input) draft() (d draft, err error) {
	content := textutil.Normalize(in.Content)
	if len(content) > maxBody+2*maxFrontMatter { // before any of it is parsed
		return d, errTooLarge
	}
	if strings.TrimSpace(content) == "" {
		return d, sdk.Errorf(codeMissingContent, "content is required.")
	}
	d.fields, d.body = splitDocument(content)
	if len(d.body) > maxBody {
		return d, errTooLarge
	}
	for name, text := range map[string]string{"title": in.Title, "summary": in.Summary} {
		if oneLine(text) != "" {
			d.fields[name] = quoted(text)
		}
	}
	if in.Tags != nil {
		d.fields["tags"] = quotedList(in.Tags)
	}
	sent, err := describe(d.fields)
	if err != nil {
		return d, err
	}
	if oneLine(in.Path) == "" {
		d.title = sent.Title
		d.path, err = derivePath(in.Category, sent.Title)
	} else {
		d.path, err = cleanPath(in.Path)
	}
	return d, err
}

// compose returns the note that d makes of previous, the document that it replaces, if any.
func (d draft) compose(previous []byte) (metadata, []byte, error) {
	kept, keptBody := splitDocument(string(previous))
	if strings.TrimSpace(textutil.Normalize(d.body)) == "" && strings.TrimSpace(keptBody) != "" {
		return metadata{}, nil, sdk.Errorf(codeMissingContent,
			"The text is empty, which would erase the note's text for good. Nothing was saved. "+
				"To remove the note, delete it.")
	}
	now := time.Now().UTC().Truncate(time.Second)
	timestamp := bare(now.Format(time.RFC3339))
	fields := frontMatter{"type": bare(noteType), "created_at": timestamp}
	if !d.fields.isWhole() {
		maps.Copy(fields, kept)
	}
	maps.Copy(fields, d.fields)
	if created := kept["created_at"]; created != nil {
		fields["created_at"] = created
	}
	m, err := describe(fields)
	if err != nil {
		return m, nil, err
	}
	m.Path = d.path
	m.UpdatedAt = now
	m.ContainsSecret = kept.isTrue("contains_secret") || d.mentionsSecret()
	maps.Copy(fields, frontMatter{
		"title": quoted(m.Title), "summary": quoted(m.Summary), "tags": quotedList(m.Tags),
		"contains_secret": bare(strconv.FormatBool(m.ContainsSecret)), "updated_at": timestamp,
	})
	document, err := joinDocument(fields, d.body)
	return m, document, err
}

func (d draft) mentionsSecret() bool {
	return d.fields.isTrue("contains_secret") || secrets.Mentioned(d.body) ||
		slices.ContainsFunc(d.fields.otherNames(), secrets.Mentioned)
}

// describe returns the title, summary and tags that fields hold.
func describe(fields frontMatter) (m metadata, err error) {
	if m.Title, err = shortText(fields, "title", maxTitle); err != nil {
		return m, err
	}
	if m.Summary, err = shortText(fields, "summary", maxSummary); err != nil {
		return m, err
	}
	tags, err := fields.tags()
	for _, tag := range tags {
		tag = oneLine(tag)
		if tag != "" && !slices.Contains(m.Tags, tag) {
			m.Tags = append(m.Tags, tag)
		}
		if len(m.Tags) > maxTags || utf8.RuneCountInString(tag) > maxTag {
			return m, page.At("tags", sdk.Errorf(codeMetadataTooLarge,
				"A note may have %d tags, of %d characters each.", maxTags, maxTag))
		}
	}
	return m, err
}

func shortText(fields frontMatter, name string, limit int) (string, error) {
	text, err := textOf(name, fields[name])
	text = oneLine(text)
	if utf8.RuneCountInString(text) > limit {
		return "", page.At(name, sdk.Errorf(codeMetadataTooLarge, "A note's %s may have %d characters.", name, limit))
	}
	return text, err
}

func oneLine(text string) string { return strings.Join(strings.Fields(textutil.Normalize(text)), " ") }

// frontMatter keeps values as nodes, so that 0012 or 1e3 stays as it was written.
type frontMatter map[string]*yaml.Node

// leadingFields come first, in this order. Others follow by name.
var leadingFields = []string{"title", "summary", "type", "contains_secret", "tags", "created_at", "updated_at"}

func (f frontMatter) otherNames() []string {
	isLeading := func(name string) bool { return slices.Contains(leadingFields, name) }
	return slices.DeleteFunc(slices.Sorted(maps.Keys(f)), isLeading)
}

// splitDocument parses the front matter. If that could not be written back without loss, it stays in the body.
func splitDocument(text string) (frontMatter, string) {
	if header, body, found := textutil.CutFrontMatter(text, isFence); found {
		if fields := parseFrontMatter(header); fields.describesNote() {
			return fields, strings.TrimPrefix(body, "\n")
		}
	}
	return frontMatter{}, text
}

func isFence(line string) bool { return line == fence }

// describesNote tells a note's front matter from YAML that is the note's text, such as a Kubernetes Secret.
func (f frontMatter) describesNote() bool {
	return f.isWhole() || f["title"] != nil || f["summary"] != nil || f["tags"] != nil || f["contains_secret"] != nil
}

// isWhole reports whether the front matter came from a read, in which case a missing field was removed on purpose.
func (f frontMatter) isWhole() bool { return f["type"] != nil && f["type"].Value == noteType }

func parseFrontMatter(header string) frontMatter {
	var root yaml.Node
	decoder := yaml.NewDecoder(strings.NewReader(header))
	if decoder.Decode(&root) != nil || !errors.Is(decoder.Decode(new(yaml.Node)), io.EOF) ||
		!isPlain(&root) || len(root.Content) != 1 || root.Content[0].Kind != yaml.MappingNode {
		return nil
	}
	fields := frontMatter{}
	for pair := range slices.Chunk(root.Content[0].Content, 2) {
		if pair[0].Kind != yaml.ScalarNode || fields[pair[0].Value] != nil {
			return nil
		}
		fields[pair[0].Value] = pair[1]
	}
	return fields
}

// isPlain reports whether node has no comment or anchor, which would not survive merging and sorting.
func isPlain(node *yaml.Node) bool {
	return node.HeadComment+node.LineComment+node.FootComment+node.Anchor == "" &&
		!slices.ContainsFunc(node.Content, func(child *yaml.Node) bool { return !isPlain(child) })
}

func quoted(text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Style: yaml.SingleQuotedStyle, Value: text}
}

// bare is an unquoted scalar. Never use it for a user's text.
func bare(value string) *yaml.Node { return &yaml.Node{Kind: yaml.ScalarNode, Value: value} }

func quotedList(texts []string) *yaml.Node {
	list := &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
	for _, text := range texts {
		list.Content = append(list.Content, quoted(text))
	}
	return list
}

func textOf(name string, node *yaml.Node) (string, error) {
	switch {
	case node == nil || node.Tag == "!!null":
		return "", nil
	case node.Kind != yaml.ScalarNode:
		return "", sdk.Errorf(codeMetadataInvalid, "In the front matter, %s must be text.", name)
	}
	return node.Value, nil
}

// tags takes a list, or one text with commas.
func (f frontMatter) tags() (tags []string, err error) {
	node := f["tags"]
	if node == nil || node.Kind != yaml.SequenceNode {
		text, err := textOf("tags", node)
		return strings.Split(text, ","), err
	}
	for _, item := range node.Content {
		tag, err := textOf("each of tags", item)
		if err != nil {
			return nil, err
		}
		tags = append(tags, tag)
	}
	return tags, nil
}

func (f frontMatter) isTrue(name string) bool {
	return f[name] != nil && strings.EqualFold(f[name].Value, "true")
}

func joinDocument(fields frontMatter, body string) ([]byte, error) {
	header, err := writeFrontMatter(fields)
	return []byte(fence + string(header) + fence + "\n" + body), err
}

func writeFrontMatter(fields frontMatter) ([]byte, error) {
	mapping := &yaml.Node{Kind: yaml.MappingNode}
	for _, name := range slices.Concat(leadingFields, fields.otherNames()) {
		if value := fields[name]; value != nil {
			key := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: name}
			mapping.Content = append(mapping.Content, key, value)
		}
	}
	header, err := yaml.Marshal(mapping)
	if err != nil {
		return nil, sdk.Errorf(codeMetadataInvalid,
			"The front matter cannot be written as YAML. Move its unusual fields into the text.")
	}
	if len(header) > maxFrontMatter {
		return nil, sdk.Errorf(codeMetadataTooLarge,
			"The front matter may be %d KiB. Move some of it into the text.", maxFrontMatter>>10)
	}
	return header, nil
}

// cleanPath returns the one spelling of a path, under notes/.
func cleanPath(given string) (string, error) {
	path := norm.NFC.String(strings.TrimSpace(textutil.Normalize(given)))
	if path == "" {
		return "", sdk.Errorf(codeMissingPath, "path is required.")
	}
	path = strings.TrimPrefix(strings.TrimPrefix(path, "./"), pathRoot)
	refuse := func(rule string) (string, error) {
		return "", sdk.Errorf(codeInvalidPath, "A note's path %s. An example is notes/services/router.md.", rule)
	}
	switch {
	case strings.HasPrefix(path, "/"):
		return refuse("must be relative")
	case !hasExtension(path):
		return refuse("must end in " + pathExtension)
	case len(pathRoot+path) > maxPath:
		return refuse("may have 512 bytes at most")
	case strings.ContainsFunc(path, func(r rune) bool { return r == '\\' || unicode.IsControl(r) }):
		return refuse("may hold no backslash or control character")
	}
	segments := strings.Split(path, "/")
	for i, segment := range segments {
		switch {
		case segment == "" || segment[0] == '.':
			return refuse("may have no part that is empty or starts with a dot")
		case len(segment) > maxSegment:
			return refuse("may have no part longer than 255 bytes")
		case i < len(segments)-1 && hasExtension(segment): // it could clash with a note in an export
			return refuse("may have no folder that ends in " + pathExtension)
		}
	}
	return pathRoot + path, nil
}

func hasExtension(name string) bool { return strings.HasSuffix(strings.ToLower(name), pathExtension) }

// derivePath names a note that was given no path.
func derivePath(category, title string) (string, error) {
	name := slug(title)
	if name == "" {
		return "", sdk.Errorf(codeMissingPath, "A note needs a path, or a title with a letter or digit in it.")
	}
	return cleanPath(pathRoot + cmp.Or(slug(category), defaultCategory) + "/" + name + pathExtension)
}

// freePath settles a path that was made from a title. Different titles can make one path, as "C++" and "C#" do, and
// a note keeps its path when its title changes. So it is that of the note with this title, or else gets a number.
func (d draft) freePath(x *index, overwrite bool) string {
	stem := strings.TrimSuffix(d.path, pathExtension)
	var same []string
	for path, n := range x.byPath {
		number, numbered := strings.CutPrefix(strings.TrimSuffix(path, pathExtension), stem+"-")
		if (path == d.path || numbered && strings.Trim(number, "0123456789") == "") &&
			textutil.Fold(n.Title) == textutil.Fold(d.title) {
			same = append(same, path)
		}
	}
	if len(same) > 0 {
		return slices.Min(same)
	}
	if old := x.byPath[d.path]; old != nil && old.Title == "" && overwrite {
		return d.path
	}
	path := d.path
	for number := 2; x.byPath[path] != nil; number++ {
		path = stem + "-" + strconv.Itoa(number) + pathExtension
	}
	return path
}

func slug(text string) string {
	spaced := strings.Map(func(r rune) rune {
		switch {
		case unicode.In(r, unicode.Letter, unicode.Digit, unicode.Mark):
			return unicode.ToLower(r)
		case unicode.IsSpace(r) || strings.ContainsRune("-_/", r):
			return ' '
		}
		return -1
	}, norm.NFC.String(text))
	const maxSlug = maxPath/2 - len(pathRoot+"/"+pathExtension) // which leaves room for the number of freePath
	return strings.TrimSuffix(textutil.Truncate(strings.Join(strings.Fields(spaced), "-"), maxSlug), "-")
}

// categoryOf returns the first folder, if there is one.
func categoryOf(path string) string {
	if folder, _, nested := strings.Cut(strings.TrimPrefix(path, pathRoot), "/"); nested {
		return folder
	}
	return ""
}
