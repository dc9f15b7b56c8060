package recall

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
)

var readTool = sdk.Tool{
	Name: "recall_read", Title: "Read from Recall", ReadOnly: true, Local: true, Lenient: true, AtOnce: documentsAtOnce,
	Description: "Read one document or card of Recall, the memory that all machines and sessions share. " +
		"Pass its revision to recall_write as expected_revision when you replace it.",
}

type readInput struct {
	Path       string `json:"path" jsonschema:"such as profile.md or recall/docs/ops/tls.md"`
	IncludeRaw bool   `json:"include_raw,omitempty" jsonschema:"also return the whole text, with its front matter"`
	Revision   int    `json:"revision,omitempty" jsonschema:"read this earlier revision, also of a deleted document"`
}

type readOutput struct {
	Recall shown `json:"recall"`
	origin
}

// shown is a document in a result.
type shown struct {
	Path        string            `json:"path"`
	Title       string            `json:"title"`
	Body        string            `json:"body"`
	FrontMatter map[string]string `json:"frontmatter"`
	Size        int               `json:"size_bytes"`
	Revision    int               `json:"revision"`
	Author      string            `json:"author"`
	Modified    string            `json:"modified"`
	Content     string            `json:"content,omitempty"`
	RawContent  string            `json:"raw_content,omitempty"`
}

func timestamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

func show(d library.Document) shown {
	text := d.Text()
	p := catalog.Parse(d.Path, text)
	return shown{
		Path: d.Path, Title: p.Title(), Body: p.Body(), FrontMatter: p.Fields, Size: len(text),
		Revision: d.Number, Author: d.Author, Modified: timestamp(d.Modified), Content: text,
	}
}

func find(ctx context.Context, typedPath string) (library.Document, error) {
	path, err := library.DocumentPath(typedPath)
	if err != nil {
		return library.Document{}, err
	}
	return library.Get(ctx, path)
}

// atRevision returns an earlier revision. Zero means the current document, which must then exist.
func atRevision(ctx context.Context, d library.Document, revision int) (library.Document, error) {
	if revision == 0 {
		return d, d.Missing()
	}
	return d.At(ctx, revision)
}

func read(ctx context.Context, in readInput) (readOutput, error) {
	d, err := find(ctx, in.Path)
	if err == nil {
		d, err = atRevision(ctx, d, in.Revision)
	}
	if err != nil {
		return readOutput{}, err
	}
	document := show(d)
	if in.IncludeRaw {
		document.RawContent = document.Content
	}
	document.Content = "" // only a write's result has it
	return readOutput{document, originOf(ctx)}, nil
}
