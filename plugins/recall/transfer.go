package recall

import (
	"context"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
)

// The owner's routes. Each takes a POST.
const (
	ImportPath = "/v1/recall/import"
	ExportPath = "/v1/recall/export"
	PurgePath  = "/v1/recall/purge"
)

// A Batch is full at this many files or bytes.
const batchFiles, batchBytes = 480, 2 << 20

// File is a document as it is on disk.
type File struct {
	Path     string    `json:"path"`
	Content  []byte    `json:"content"`
	Modified time.Time `json:"modified,omitzero"`
	// Source tells the file from others that are imported to the same path. The command gives its absolute path.
	Source string `json:"source,omitempty"`
}

// Batch is the body of an import, and a page of an export.
type Batch struct {
	Files []File `json:"files"`
	// Total counts all documents of an export. A page with no files is its last.
	Total int `json:"total,omitempty"`
	// Migrate makes an import replace only what an earlier migration wrote.
	Migrate bool `json:"migrate,omitempty"`
	DryRun  bool `json:"dry_run,omitempty"`
	// Overwrite makes each file win its conflict.
	Overwrite bool `json:"overwrite,omitempty"`
	// Exported changes no document. It records that an export has written these files, so that edits of them can be
	// imported.
	Exported bool `json:"exported,omitempty"`

	size int
}

func (b *Batch) add(file File) (full bool) {
	b.Files, b.size = append(b.Files, file), b.size+len(file.Content)
	return len(b.Files) == batchFiles || b.size >= batchBytes
}

// Imported says what became of one file.
type Imported struct {
	// Outcome is created, updated, unchanged, kept or left_out.
	Outcome string `json:"outcome"`
	Cause   string `json:"cause,omitempty"`
}

// ImportAnswer has a result for each file, in their order.
type ImportAnswer struct {
	Results []Imported `json:"results"`
}

const leftOut, kept, unchanged = "left_out", "kept", "unchanged"

// isPrivateNote knows one that was copied out of its folder by its front matter.
func isPrivateNote(file []byte) bool {
	fields, _ := markdown.Split(markdown.Decode(file)).Fields() // it reads on past a bad entry
	return strings.EqualFold(fields["type"], "private-note")
}

func (r *recall) importFiles(ctx context.Context, in Batch) (ImportAnswer, error) {
	results, at := make([]Imported, len(in.Files)), map[string]int{}
	files := map[string]File{}
	var paths []string
	for i, file := range in.Files {
		path, err := library.DocumentPath(file.Path)
		if _, repeated := at[path]; err == nil && repeated {
			err = sdk.Invalidf("Another file has the same path.")
		}
		if err == nil && isPrivateNote(file.Content) {
			err = sdk.Invalidf("It is a private note, which does not belong in Recall.")
		}
		if err == nil {
			err = library.Check(path, file.Content)
		}
		if err != nil {
			results[i] = Imported{leftOut, sdk.Message(err)}
			continue
		}
		paths, at[path], files[path] = append(paths, path), i, file
	}
	r.importing.Lock()
	defer r.importing.Unlock()
	receipts, err := library.Receipts(ctx, paths)
	if err != nil {
		return ImportAnswer{}, err
	}
	familiar, err := isFamiliar(ctx, files, receipts)
	if err != nil {
		return ImportAnswer{}, err
	}
	err = r.writer.EditAll(ctx, paths, func(current library.Document) (_ *library.Draft, err error) {
		i := at[current.Path]
		o := offer{in.Files[i], current, receipts[current.Path], familiar}
		results[i], err = o.outcome(ctx, &in)
		return o.draft(&in, results[i].Outcome), err
	}, func(library.Document, bool) {})
	return ImportAnswer{results}, err
}

// ExportRequest asks for the documents whose paths follow After.
type ExportRequest struct {
	After string `json:"after"`
}

func (r *recall) exportFiles(ctx context.Context, in ExportRequest) (page Batch, err error) {
	entries, err := r.catalog.Entries(ctx, "")
	if err == nil {
		page.Total, err = r.catalog.Count(ctx)
	}
	if err != nil {
		return page, err
	}
	page.Files = []File{}
	for d, err := range library.GetMany(ctx, catalog.Paths(entries[catalog.From(entries, in.After+"\x00"):], false)) {
		if err != nil || d.Exists() && page.add(File{Path: d.Path, Content: d.File, Modified: d.Modified}) {
			return page, err
		}
	}
	return page, nil
}

// PurgeRequest names a document or a folder.
type PurgeRequest struct {
	Path string `json:"path"`
}

// Purged counts what a purge erased.
type Purged struct {
	Revisions int `json:"revisions"`
}

func (r *recall) purge(ctx context.Context, in PurgeRequest) (purged Purged, err error) {
	place, err := library.Place(in.Path)
	if err != nil {
		return purged, err
	}
	entries, err := r.catalog.Entries(ctx, place)
	if err != nil {
		return purged, err
	}
	if len(entries) == 0 {
		return purged, sdk.Errorf(sdk.NotFound, "There is no document at or under %s.", place)
	}
	if err := sdk.Audit(ctx, "purge", place); err != nil {
		return purged, err
	}
	for d, err := range library.GetMany(ctx, append(catalog.Paths(entries, true), catalog.Paths(entries, false)...)) {
		erased := 0
		if err == nil {
			erased, err = r.writer.Purge(ctx, d)
		}
		purged.Revisions += erased
		if err != nil {
			return purged, err
		}
	}
	return purged, r.catalog.Forget(ctx)
}
