package recall

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
)

var readTool = sdk.Tool{
	Name: "recall_read", ReadOnly: true, Local: true, Lenient: true, AtOnce: documentsAtOnce,
	Description: "Read a document or card from Recall's memory.",
}

type readInput struct {
	Path       string `json:"path"`
	IncludeRaw bool   `json:"include_raw,omitempty"`
	Revision   int    `json:"revision,omitempty"`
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
		Revision: d.Number, Author: d.Byline(), Modified: timestamp(d.Modified), Content: text,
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

var writeTool = sdk.Tool{
	Name: "recall_write", Local: true, Lenient: true, AtOnce: documentsAtOnce,
	Description: "Save, edit or delete in Recall, to remember facts and lessons. " +
		"markdown is a document at profile.md or under recall/. " +
		"card plans or creates one lesson (title, content, evidence); edit it as markdown. " +
		"patch turns each old into new, or sets section to section_content. " +
		"update_fact sets 'key: value' lines. diff and restore take a revision; delete also a folder. " +
		"Without confirmed, only a create in the inbox (the default path) writes. " +
		"Keep secrets in private_note_manage.",
	Choices: map[string][]string{
		"target": {"markdown", "card"},
		"action": {
			"plan", "create", "replace", "append", "patch", "update_fact", "diff", "delete", "restore", "undelete",
		},
		"scope": catalog.Choices["scope"], "status": catalog.Choices["status"],
		"confidence": catalog.Choices["confidence"], "card_type": catalog.Choices["card_type"],
	},
}

type writeInput struct {
	Target           string `json:"target"`
	Action           string `json:"action"`
	Confirmed        bool   `json:"confirmed,omitempty"`
	DryRun           bool   `json:"dry_run,omitempty"`
	Path             string `json:"path,omitempty"`
	Content          string `json:"content,omitempty"`
	ExpectedRevision *int   `json:"expected_revision,omitempty" jsonschema:"as read, or 0 for none; guards against lost edits"`

	Old            string  `json:"old,omitempty"`
	New            *string `json:"new,omitempty"`
	Section        string  `json:"section,omitempty"`
	SectionContent *string `json:"section_content,omitempty"`
	Append         string  `json:"append,omitempty"`

	Key             string                     `json:"key,omitempty"`
	Value           string                     `json:"value,omitempty"`
	Facts           map[string]json.RawMessage `json:"facts,omitempty"`
	AppendIfMissing bool                       `json:"append_if_missing,omitempty"`

	Revision   int `json:"revision,omitempty"`
	ToRevision int `json:"to_revision,omitempty"`
	MaxBytes   int `json:"max_bytes,omitempty"`

	Title         string   `json:"title,omitempty" jsonschema:"cards only; start a document with a # heading"`
	Summary       string   `json:"summary,omitempty" jsonschema:"cards only"`
	Overwrite     bool     `json:"overwrite,omitempty" jsonschema:"cards only"`
	AllowWarnings bool     `json:"allow_warnings,omitempty"`
	CardType      string   `json:"card_type,omitempty"`
	Type          string   `json:"type,omitempty"`
	Evidence      string   `json:"evidence,omitempty"`
	Boundary      string   `json:"boundary,omitempty"`
	Scope         string   `json:"scope,omitempty"`
	Project       string   `json:"project,omitempty"`
	Status        string   `json:"status,omitempty"`
	Confidence    string   `json:"confidence,omitempty"`
	Source        string   `json:"source,omitempty"`
	Tags          []string `json:"tags,omitempty"`

	// documentType goes into generated front matter. Only a call-back sets it.
	documentType string
}

// OnlyReads lets a read-only token preview.
func (in writeInput) OnlyReads() bool {
	writesUnconfirmed := in.Action == "create" && in.Target == "markdown"
	return in.DryRun || in.Action == "plan" || in.Action == "diff" || !in.Confirmed && !writesUnconfirmed
}

func (in writeInput) writes() bool { return in.Confirmed && !in.OnlyReads() }

func (in writeInput) checkRevision(d library.Document) error {
	if in.ExpectedRevision == nil || *in.ExpectedRevision == d.Number || *in.ExpectedRevision == 0 && !d.Exists() {
		return nil
	}
	if d.Number == 0 {
		return sdk.Errorf(sdk.Conflict,
			"%s does not exist, so it has no revision %d. Nothing was written.", d.Path, *in.ExpectedRevision)
	}
	return sdk.Errorf(sdk.Conflict,
		"%s is at revision %d (%s by %s), not %d. Nothing was written: read it again, and redo the change.",
		d.Path, d.Number, d.Action, d.Byline(), *in.ExpectedRevision)
}

func needsConfirmation(format string, args ...any) error {
	return sdk.Errorf("CONFIRMATION_REQUIRED", format+" Nothing was changed; call again with confirmed: true.", args...)
}

func (r *recall) write(ctx context.Context, in writeInput) (out result, err error) {
	switch {
	case in.Target == "card":
		out, err = r.writeCard(ctx, in)
	case in.Action == "diff":
		out, err = diffAction(ctx, in)
	case in.Action == "delete":
		out, err = r.delete(ctx, in)
	case in.Action == "undelete":
		out, err = r.undelete(ctx, in)
	default:
		out, err = r.editMarkdown(ctx, in)
	}
	if err != nil {
		return nil, err
	}
	out["recall_target"], out["recall_action"] = in.Target, in.Action
	return withOrigin(ctx, out), nil
}

// outcome is what a change did, or would do.
type outcome struct {
	before, after library.Document
	text          string
}

// change previews or makes one change, by the same rules.
func (r *recall) change(
	ctx context.Context, in writeInput, path string, commit bool, next func(library.Document) (string, error),
) (o outcome, err error) {
	edit := func(current library.Document) (_ *library.Draft, err error) {
		if err := in.checkRevision(current); err != nil {
			return nil, err
		}
		o.before = current
		if o.text, err = next(current); err == nil && commit {
			err = mayChange(ctx, current, library.Document{Path: path, File: []byte(o.text)})
		}
		if err != nil || current.Exists() && o.text == current.Text() {
			return nil, err
		}
		return &library.Draft{Action: in.Action, File: []byte(o.text)}, nil
	}
	if commit {
		o.after, err = r.writer.Edit(ctx, path, edit)
		return o, err
	}
	current, err := library.Get(ctx, path)
	if err == nil {
		_, err = edit(current)
	}
	return o, cmp.Or(err, library.Check(path, []byte(o.text)))
}
