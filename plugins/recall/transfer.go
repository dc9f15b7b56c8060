package recall

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
)

// The routes for people. Each takes a POST.
const (
	ImportPath = "/v1/recall/import"
	ExportPath = "/v1/recall/export"
	PurgePath  = "/v1/recall/purge"
)

func addRoutes(p *sdk.Plugin, r *recall) {
	sdk.AddOperation[Batch, ImportAnswer](p, sdk.Operation{
		Pattern: "POST " + ImportPath, ID: "importDocuments", Summary: "Write a batch of files", Members: true,
	}, sdk.JSON(r.importFiles))
	sdk.AddOperation[ExportRequest, Batch](p, sdk.Operation{
		Pattern: "POST " + ExportPath, ID: "exportDocuments", Summary: "Read a page of all documents",
		Members: true, OnlyReads: true,
	}, sdk.JSON(r.exportFiles))
	sdk.AddOperation[PurgeRequest, Purged](p, sdk.Operation{
		Pattern: "POST " + PurgePath, ID: "purgeDocuments", Summary: "Erase a document or a folder, with its history",
		Required: []string{"path"},
	}, sdk.JSON(r.purge))
}

// A Batch is full at this many files or bytes.
const (
	batchFiles = 480
	batchBytes = 2 << 20
)

// File is a document or an attachment as it is on disk.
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
	// Total counts all files of an export. A page with no files is its last.
	Total int `json:"total,omitempty"`
	// Migrate makes an import replace only what an earlier migration wrote.
	Migrate bool `json:"migrate,omitempty"`
	DryRun  bool `json:"dry_run,omitempty"`
	// Overwrite makes each file win its conflict.
	Overwrite bool `json:"overwrite,omitempty"`
	// Exported changes no document. It records that an export wrote these files, so that later
	// edits of them can be imported.
	Exported bool `json:"exported,omitempty"`

	size int
}

func (b *Batch) add(file File) (full bool) {
	b.Files = append(b.Files, file)
	b.size += len(file.Content)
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

const (
	created   = "created"
	updated   = "updated"
	leftOut   = "left_out"
	kept      = "kept"
	unchanged = "unchanged"
)

// checkImported also recognises a private note by its front matter, in case it was copied out of its folder.
func checkImported(path string, file []byte) error {
	if !library.IsDocument(path) {
		return library.CheckAttachment(path, file)
	}
	if strings.EqualFold(catalog.Parse(path, markdown.Decode(file)).Fields["type"], "private-note") {
		return sdk.Invalidf("It is a private note, which does not belong in Recall.")
	}
	return library.Check(path, file)
}

func (r *recall) importFiles(ctx context.Context, in Batch) (ImportAnswer, error) {
	results := make([]Imported, len(in.Files))
	at := map[string]int{}
	var paths []string
	// From here on, an attachment's Content is its Blob, as its revisions have it.
	in.Files = slices.Clone(in.Files)
	attachments := map[string][]byte{}
	for i, file := range in.Files {
		path, err := library.FilePath(file.Path)
		if _, repeated := at[path]; repeated {
			err = sdk.Invalidf("Another file has the same path.")
		}
		if err == nil && !in.Exported { // which stores no file
			err = checkImported(path, file.Content)
		}
		if err != nil {
			results[i] = Imported{leftOut, sdk.Message(err)}
			continue
		}
		paths = append(paths, path)
		at[path] = i
		if !library.IsDocument(path) {
			attachments[path], in.Files[i].Content = file.Content, library.BlobOf(file.Content)
		}
	}
	r.reshaping.Lock()
	defer r.reshaping.Unlock()
	receipts, err := library.Receipts(ctx, paths)
	if err != nil {
		return ImportAnswer{}, err
	}
	knownFolder, err := isKnownFolder(ctx, in.Files, at, receipts)
	if err != nil {
		return ImportAnswer{}, err
	}
	decide := func(current library.Document) (_ *library.Draft, err error) {
		i := at[current.Path]
		f := importedFile{in.Files[i], current, receipts[current.Path], knownFolder}
		results[i], err = f.outcome(ctx, &in)
		return f.draft(&in, results[i].Outcome), err
	}
	if err := storeAttachments(ctx, attachments, decide); err != nil {
		return ImportAnswer{}, err
	}
	err = r.writer.EditAll(ctx, paths, decide, func(library.Document, bool) {})
	return ImportAnswer{results}, err
}

// storeAttachments stores the bytes of those, by path, that decide will give a new revision.
func storeAttachments(ctx context.Context, attachments map[string][]byte, decide library.Editor) error {
	blobs := map[string][]byte{}
	for d, err := range library.GetMany(ctx, slices.Collect(maps.Keys(attachments))) {
		var draft *library.Draft
		if err == nil {
			draft, err = decide(d)
		}
		if err != nil {
			return err
		}
		if draft != nil && !bytes.Equal(draft.File, d.File) {
			blobs[string(draft.File)] = attachments[d.Path]
		}
	}
	return library.StoreBlobs(ctx, blobs)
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
	r.reshaping.Lock()
	defer r.reshaping.Unlock()
	target, entries, err := r.entriesAt(ctx, writeInput{Path: in.Path})
	if err != nil {
		return purged, err
	}
	if len(entries) == 0 {
		return purged, errNothingAt(target)
	}
	if err := checkNotMoving(ctx, target); err != nil {
		return purged, err
	}
	if err := sdk.Audit(ctx, "purge", target); err != nil {
		return purged, err
	}
	for d, err := range library.GetMany(ctx, append(catalog.Paths(entries, true), catalog.Paths(entries, false)...)) {
		if err != nil {
			return purged, err
		}
		erased, err := r.writer.Purge(ctx, d)
		if err != nil {
			return purged, err
		}
		purged.Revisions += erased
	}
	r.expireTransfers(time.Now()) // an exported zip may have what is now erased
	files, err := r.catalog.Files(ctx, "")
	if err != nil {
		return purged, err
	}
	attachments := slices.DeleteFunc(append(catalog.Paths(files, true), catalog.Paths(files, false)...),
		library.IsDocument)
	return purged, cmp.Or(library.EraseBlobs(ctx, attachments), r.catalog.Forget(ctx))
}

const (
	// The actions of revisions that nobody has made here.
	importAction  = library.ImportAction
	migrateAction = "migrate"
	// maxCopies bounds each list of a receipt, since each day's export may go to a new folder.
	maxCopies = 4
	// fileTimeStep is the coarsest that file systems keep times.
	fileTimeStep = 2 * time.Second
)

// importedFile is a file that an import brings for a document. It may replace only a text that the file is known to
// have held, because only then is it an edit of that text.
type importedFile struct {
	File
	current library.Document
	receipt library.Receipt
	// knownFolder is set if the file's folder seems to have been imported before receipts existed.
	knownFolder bool
}

func (f importedFile) source() string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(f.Source))) }

func (f importedFile) sameText() bool {
	return f.current.Exists() && f.current.Text() == markdown.Decode(f.Content)
}

// outcome decides what the import does with the file.
func (f importedFile) outcome(ctx context.Context, in *Batch) (Imported, error) {
	if f.current.Exists() && bytes.Equal(f.current.File, f.Content) {
		return Imported{Outcome: unchanged}, nil
	}
	if in.Exported {
		return Imported{kept, "It has changed since the export."}, nil
	}
	conflict, err := f.conflict(ctx, in.Migrate)
	switch {
	case f.sameText() && (in.Migrate || conflict != ""):
		return Imported{Outcome: unchanged}, err
	case conflict != "" && !in.Overwrite:
		return Imported{kept, conflict}, err
	case f.current.Exists():
		return Imported{Outcome: updated}, err
	}
	return Imported{Outcome: created}, err
}

// conflict says what writing the file would undo, or is empty.
func (f importedFile) conflict(ctx context.Context, migrating bool) (string, error) {
	known := !migrating && f.receipt.Has(f.source())
	switch d := f.current; {
	case d.Number == 0:
		return "", nil
	case d.MovedTo != "":
		return "It was moved to " + d.MovedTo + " here.", nil
	case d.Deleted:
		return "It was deleted here.", nil
	case known && f.isOlderCopy():
		return "The file is older than the one that Recall has.", nil
	case migrating && d.Action == migrateAction, known && f.receipt.Revision == d.Number:
		return "", nil
	case known:
		return f.changeSinceReceipt(ctx)
	case migrating || d.Action != importAction && d.Action != migrateAction:
		return "It was written or changed here.", nil
	case f.mayBeSameFile():
		return "", nil
	case f.unrecorded():
		return "A file of that name was imported before, perhaps from another folder.", nil
	}
	return "A file of that name was imported from another folder.", nil
}

// isOlderCopy tells last week's zip or upload from an edited one, since both have the same name.
func (f importedFile) isOlderCopy() bool {
	return (strings.HasPrefix(f.Source, zipSource) || strings.HasPrefix(f.Source, uploadSource)) &&
		f.receipt.Revision == f.current.Number &&
		!f.Modified.IsZero() && f.Modified.Before(f.current.Modified.Add(-fileTimeStep))
}

// unrecorded reports whether the document is an imported revision whose file is not known.
func (f importedFile) unrecorded() bool {
	return f.current.Action == importAction && f.receipt.From == ""
}

// mayBeSameFile applies to an unrecorded revision. A differing file must be another file if its folder is unknown, or
// if it was last saved before the import.
func (f importedFile) mayBeSameFile() bool {
	savedSince := f.Modified.IsZero() || f.Modified.After(f.current.Time.Add(-fileTimeStep))
	return f.unrecorded() && (f.knownFolder || f.Source == "") && savedSince
}

// isKnownFolder reports whether any of the files, which at indexes by path, has the text of an unrecorded revision.
func isKnownFolder(ctx context.Context, files []File, at map[string]int, all map[string]library.Receipt) (bool, error) {
	paths := slices.DeleteFunc(slices.Collect(maps.Keys(at)), func(path string) bool { return all[path].From != "" })
	for d, err := range library.GetMany(ctx, paths) {
		f := importedFile{File: files[at[d.Path]], current: d}
		if err != nil || f.unrecorded() && f.sameText() {
			return err == nil, err
		}
	}
	return false, nil
}

func (f importedFile) changeSinceReceipt(ctx context.Context) (string, error) {
	base, err := f.current.At(ctx, f.receipt.Revision)
	switch {
	case sdk.Code(err) == sdk.NotFound: // purged
		return "It was changed in Recall.", nil
	case err != nil || base.Text() == f.current.Text(): // the change was taken back
		return "", err
	case base.Text() == markdown.Decode(f.Content):
		return "It was changed in Recall.", nil
	}
	return "It was changed both in Recall and in the folder.", nil
}

// matched adds the file to the receipt, since it holds the document's text. It is nil if that is known already.
func (f importedFile) matched(exported bool) *library.Receipt {
	r := f.receipt
	if r.Revision != f.current.Number {
		r = library.Receipt{Revision: f.current.Number}
	}
	source := f.source()
	switch {
	case r.Has(source):
		return nil
	case exported:
		r.Exports = appendLatest(r.Exports, source)
	case r.From == "":
		r.From = source
	default:
		r.Copies = appendLatest(r.Copies, source)
	}
	return &r
}

func appendLatest(sources []string, source string) []string {
	return append(slices.Clone(sources[max(len(sources)+1-maxCopies, 0):]), source)
}

// draft is what to write for an outcome, or nil.
func (f importedFile) draft(in *Batch, outcome string) *library.Draft {
	written := &library.Draft{Action: importAction, File: f.Content, Modified: f.Modified, Checked: true}
	switch {
	case in.DryRun || outcome == kept || outcome == unchanged && in.Migrate:
		return nil
	case in.Migrate:
		written.Action = migrateAction
	case outcome != unchanged:
		written.Receipt = &library.Receipt{Revision: f.current.Number + 1, From: f.source()}
	default:
		written.File = f.current.File
		written.Receipt = f.matched(in.Exported)
		if written.Receipt == nil {
			return nil
		}
	}
	return written
}
