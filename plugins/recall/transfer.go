package recall

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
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
}

// Batch is the body of an import, and a page of an export.
type Batch struct {
	Files []File `json:"files"`
	// Total counts all documents of an export. A page with no files is its last.
	Total int `json:"total,omitempty"`

	size int
}

func (b *Batch) add(file File) (full bool) {
	b.Files, b.size = append(b.Files, file), b.size+len(file.Content)
	return len(b.Files) == batchFiles || b.size >= batchBytes
}

// Imported says what became of one file.
type Imported struct {
	// Outcome is created, updated, unchanged or left_out.
	Outcome string `json:"outcome"`
	Cause   string `json:"cause,omitempty"`
}

// ImportAnswer has a result for each file, in their order.
type ImportAnswer struct {
	Results []Imported `json:"results"`
}

const leftOut = "left_out"

func (r *recall) importFiles(ctx context.Context, in Batch) (ImportAnswer, error) {
	results, at := make([]Imported, len(in.Files)), map[string]int{}
	var paths []string
	for i, file := range in.Files {
		path, err := library.DocumentPath(file.Path)
		if _, repeated := at[path]; err == nil && repeated {
			err = invalid("Another file has the same path.")
		}
		if err == nil {
			err = library.Check(path, file.Content)
		}
		if err != nil {
			results[i] = Imported{leftOut, sdk.Message(err)}
			continue
		}
		paths, at[path] = append(paths, path), i
	}
	err := r.writer.EditAll(ctx, paths, func(current library.Document) (*library.Draft, error) {
		i := at[current.Path]
		if results[i].Outcome = "created"; current.Exists() {
			results[i].Outcome = "updated"
		}
		return &library.Draft{Action: "import", File: in.Files[i].Content, Modified: in.Files[i].Modified}, nil
	}, func(d library.Document, changed bool) {
		if !changed {
			results[at[d.Path]].Outcome = "unchanged"
		}
	})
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
		if err != nil || d.Exists() && page.add(File{d.Path, d.File, d.Modified}) {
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
		if purged.Revisions += erased; err != nil {
			return purged, err
		}
	}
	return purged, r.catalog.Forget(ctx)
}
