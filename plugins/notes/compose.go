package notes

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/secrets"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	maxBody = 1 << 20
	// The index holds these of every note in memory. Lengths are in characters.
	maxTitle   = 300
	maxSummary = 2000
	maxTag     = 100
	maxTags    = 50
)

// draft is a note as its author sent it. What is empty, or for tags nil, was not sent.
type draft struct {
	path, category, title, summary string
	tags                           []string
	content                        string
	// seen, unless zero, is the version that it was made from, which must still be the note's.
	seen uint64
}

// submission is a draft that has been checked.
type submission struct {
	path   string
	fields frontMatter
	body   string
}

var errTooLarge = sdk.Errorf(sdk.TooLarge,
	"A note's text may be %d MiB. Nothing was written. Split it into several notes.", maxBody>>20)

// read lets the draft's own title, summary and tags win over those in its content.
func (d draft) read() (s submission, err error) {
	content := textutil.Normalize(d.content)
	if len(content) > maxBody+2*maxFrontMatter { // before any of it is parsed
		return s, errTooLarge
	}
	if strings.TrimSpace(content) == "" {
		return s, sdk.Errorf(codeMissingContent, "content is required.")
	}
	s.fields, s.body = splitDocument(content)
	if len(s.body) > maxBody {
		return s, errTooLarge
	}
	for name, text := range map[string]string{"title": d.title, "summary": d.summary} {
		if oneLine(text) != "" {
			s.fields[name] = quoted(text)
		}
	}
	if d.tags != nil {
		s.fields["tags"] = quotedList(d.tags)
	}
	sent, err := describe(s.fields)
	if err != nil {
		return s, err
	}
	if oneLine(d.path) == "" {
		s.path, err = derivePath(d.category, sent.Title)
	} else {
		s.path, err = cleanPath(d.path)
	}
	return s, err
}

// compose returns the note that s makes of previous, the document that it replaces, if any.
func (s submission) compose(previous []byte) (metadata, []byte, error) {
	kept, keptBody := splitDocument(string(previous))
	if strings.TrimSpace(textutil.Normalize(s.body)) == "" && strings.TrimSpace(keptBody) != "" {
		return metadata{}, nil, sdk.Errorf(codeMissingContent,
			"The text is empty, which would erase the note's text for good. Nothing was saved. "+
				"To remove the note, delete it.")
	}
	now := time.Now().UTC().Truncate(time.Second)
	timestamp := bare(now.Format(time.RFC3339))
	fields := frontMatter{"type": bare(noteType), "created_at": timestamp}
	if !s.fields.isWhole() {
		maps.Copy(fields, kept)
	}
	maps.Copy(fields, s.fields)
	if created := kept["created_at"]; created != nil {
		fields["created_at"] = created
	}
	m, err := describe(fields)
	if err != nil {
		return m, nil, err
	}
	m.Path, m.UpdatedAt, m.ContainsSecret = s.path, now, kept.isTrue("contains_secret") || s.showsSecret()
	maps.Copy(fields, frontMatter{
		"title": quoted(m.Title), "summary": quoted(m.Summary), "tags": quotedList(m.Tags),
		"contains_secret": bare(strconv.FormatBool(m.ContainsSecret)), "updated_at": timestamp,
	})
	document, err := joinDocument(fields, s.body)
	return m, document, err
}

func (s submission) showsSecret() bool {
	ownFields := slices.DeleteFunc(slices.Collect(maps.Keys(s.fields)), func(name string) bool {
		return slices.Contains(leadingFields, name)
	})
	return s.fields.isTrue("contains_secret") || secrets.Mentioned(strings.Join(append(ownFields, s.body), "\n"))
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
			return m, sdk.Errorf(codeMetadataTooLarge,
				"A note may have %d tags, of %d characters each.", maxTags, maxTag)
		}
	}
	return m, err
}

func shortText(fields frontMatter, name string, most int) (string, error) {
	text, err := textOf(name, fields[name])
	text = oneLine(text)
	if utf8.RuneCountInString(text) > most {
		return "", sdk.Errorf(codeMetadataTooLarge, "A note's %s may have %d characters.", name, most)
	}
	return text, err
}

func oneLine(text string) string { return strings.Join(strings.Fields(textutil.Normalize(text)), " ") }
