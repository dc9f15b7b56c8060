package notes

import (
	"bytes"
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

type importRequest struct {
	Path string `json:"path"`
	// Content is the whole file, with its front matter.
	Content []byte `json:"content"`
	// Modified stands in for a missing updated_at.
	Modified time.Time `json:"modified"`
	// Backup marks a copy that may lag behind the note without its time showing it.
	Backup bool `json:"backup"`
	DryRun bool `json:"dry_run"`
}

type importAnswer struct {
	// Outcome is imported, updated, unchanged or kept.
	Outcome string `json:"outcome"`
	Cause   string `json:"cause,omitempty"`
}

// read leaves the document as it was written, with its times, but for a BOM and CRLF.
func (in importRequest) read() (m metadata, document []byte, err error) {
	if !utf8.Valid(in.Content) {
		return m, nil, sdk.Invalidf("It is not UTF-8 text. Save it as UTF-8.")
	}
	if _, err := cleanPath(in.Path); err != nil { // a draft would derive one
		return m, nil, err
	}
	s, err := draft{path: in.Path, content: string(in.Content)}.read()
	if err != nil {
		return m, nil, err
	}
	text := textutil.Normalize(string(in.Content))
	if len(s.fields) == 0 {
		s.fields = salvage(text)
	}
	if m, err = describe(s.fields); err != nil {
		return m, nil, err
	}
	stamp, _ := textOf("updated_at", s.fields["updated_at"])
	updated, _ := time.Parse(time.RFC3339, stamp) // zero, if it is no time
	m.Path, m.ContainsSecret = s.path, s.showsSecret()
	m.UpdatedAt = cmp.Or(updated.UTC(), in.Modified.UTC(), time.Now().UTC()).Truncate(time.Second)
	return m, []byte(text), nil
}

// salvage reads a note's front matter line by line, since NexusDock's need not be YAML as a whole.
func salvage(text string) frontMatter {
	fields := frontMatter{}
	if header, _, _ := textutil.CutFrontMatter(text, isFence); len(header) <= maxFrontMatter+len("\n") {
		for line := range strings.Lines(header) {
			if name, _, _ := strings.Cut(line, ":"); slices.Contains(leadingFields, name) {
				maps.Copy(fields, parseFrontMatter(line))
			}
		}
	}
	if !fields.isWhole() {
		return frontMatter{}
	}
	return fields
}

func (v *vault) importNote(ctx context.Context, in importRequest) (answer importAnswer, err error) {
	m, document, err := in.read()
	if err != nil {
		return answer, err
	}
	err = v.update(ctx, func(x *index) (c change, err error) {
		id, previous, err := claim(ctx, x, m.Path, true)
		if err != nil {
			return c, err
		}
		offered, untouched, err := findReceipt(ctx, x, m.Path, previous)
		if err != nil {
			return c, err
		}
		writes := false
		switch old := x.byPath[m.Path]; {
		case old == nil && offered:
			answer = importAnswer{"kept", "It was deleted here."}
		case old == nil:
			answer, writes = importAnswer{Outcome: "imported"}, true
		case bytes.Equal(previous, document):
			answer = importAnswer{Outcome: "unchanged"}
		case !untouched:
			answer = importAnswer{"kept", "It was written or changed here."}
		case m.UpdatedAt.Before(old.UpdatedAt): // notes have no history to go back to
			answer = importAnswer{"kept", "A newer copy was imported before."}
		case in.Backup && m.UpdatedAt.Equal(old.UpdatedAt):
			answer = importAnswer{
				"kept", "This encrypted copy differs from the one that was imported before, and is no newer.",
			}
		default:
			answer, writes = importAnswer{"updated", "It replaces the copy that was imported before."}, true
		}
		if in.DryRun || offered && !writes {
			return c, nil
		}
		k, err := x.writingKey(&c)
		if err != nil {
			return c, err
		}
		c.ops = append(c.ops, k.receiptSecret().receipt(m.Path, document))
		if !writes {
			return c, nil
		}
		n := newNote(id, k, m)
		ops, err := n.seal(document)
		if err != nil {
			return c, err
		}
		c.ops, c.written = append(c.ops, ops...), []*note{n}
		return c, sdk.Audit(ctx, "import", id)
	})
	return answer, err
}
