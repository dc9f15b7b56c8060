package recall

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
)

const (
	// The actions of revisions that nobody has made here.
	importAction, migrateAction = "import", "migrate"
	// maxCopies bounds each list of a receipt, since each day's export may go to a new folder.
	maxCopies = 4
	// fileTimeStep is the coarsest that file systems keep times.
	fileTimeStep = 2 * time.Second
)

// offer is a file that an import brings for a document. The file may replace
// only a text that it is known to have held, since it then is an edit of that text.
type offer struct {
	File
	current library.Document
	receipt library.Receipt
	// familiar is set if its folder seems to be one that was imported without receipts.
	familiar bool
}

func (o offer) source() string { return fmt.Sprintf("%.8x", sha256.Sum256([]byte(o.Source))) }

func (o offer) sameText() bool {
	return o.current.Exists() && o.current.Text() == markdown.Decode(o.Content)
}

// outcome says what the file comes to.
func (o offer) outcome(ctx context.Context, in *Batch) (Imported, error) {
	if o.current.Exists() && bytes.Equal(o.current.File, o.Content) {
		return Imported{Outcome: unchanged}, nil
	}
	if in.Exported {
		return Imported{kept, "It has changed since the export."}, nil
	}
	conflict, err := o.conflict(ctx, in.Migrate)
	switch {
	case o.sameText() && (in.Migrate || conflict != ""):
		return Imported{Outcome: unchanged}, err
	case conflict != "" && !in.Overwrite:
		return Imported{kept, conflict}, err
	case o.current.Exists():
		return Imported{Outcome: "updated"}, err
	}
	return Imported{Outcome: "created"}, err
}

// conflict says what writing the file would undo, or is empty.
func (o offer) conflict(ctx context.Context, migrating bool) (string, error) {
	known := !migrating && o.receipt.Has(o.source())
	switch d := o.current; {
	case d.Number == 0:
		return "", nil
	case d.MovedTo != "":
		return "It was moved to " + d.MovedTo + " here.", nil
	case d.Deleted:
		return "It was deleted here.", nil
	case migrating && d.Action == migrateAction, known && o.receipt.Revision == d.Number:
		return "", nil
	case known:
		return o.changeSinceReceipt(ctx)
	case migrating || d.Action != importAction && d.Action != migrateAction:
		return "It was written or changed here.", nil
	case o.mayBeItsFile():
		return "", nil
	case o.unrecorded():
		return "A file of that name was imported before, perhaps from another folder.", nil
	}
	return "A file of that name was imported from another folder.", nil
}

// unrecorded reports whether the document is an imported revision whose file is not known.
func (o offer) unrecorded() bool { return o.current.Action == importAction && o.receipt.From == "" }

// mayBeItsFile is for an unrecorded revision. A file that differs from it must be another
// file if it is in a strange folder, or was last saved before the import.
func (o offer) mayBeItsFile() bool {
	savedSince := o.Modified.IsZero() || o.Modified.After(o.current.Time.Add(-fileTimeStep))
	return o.unrecorded() && (o.familiar || o.Source == "") && savedSince
}

// isFamiliar reports whether any of the files, which are by path, still has the text of an unrecorded revision.
func isFamiliar(ctx context.Context, files map[string]File, receipts map[string]library.Receipt) (bool, error) {
	paths := slices.DeleteFunc(slices.Collect(maps.Keys(files)), func(path string) bool {
		return receipts[path].From != ""
	})
	for d, err := range library.GetMany(ctx, paths) {
		o := offer{File: files[d.Path], current: d}
		if err != nil || o.unrecorded() && o.sameText() {
			return err == nil, err
		}
	}
	return false, nil
}

func (o offer) changeSinceReceipt(ctx context.Context) (string, error) {
	base, err := o.current.At(ctx, o.receipt.Revision)
	switch {
	case sdk.Code(err) == sdk.NotFound: // purged
		return "It was changed in Recall.", nil
	case err != nil || base.Text() == o.current.Text(): // the change was taken back
		return "", err
	case base.Text() == markdown.Decode(o.Content):
		return "It was changed in Recall.", nil
	}
	return "It was changed both in Recall and in the folder.", nil
}

// matched adds the file to the receipt, since it holds the document's text. It is nil if that is known already.
func (o offer) matched(exported bool) *library.Receipt {
	r, source := o.receipt, o.source()
	if r.Revision != o.current.Number {
		r = library.Receipt{Revision: o.current.Number}
	}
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
func (o offer) draft(in *Batch, outcome string) *library.Draft {
	written := &library.Draft{Action: importAction, File: o.Content, Modified: o.Modified}
	switch {
	case in.DryRun || outcome == kept || outcome == unchanged && in.Migrate:
		return nil
	case in.Migrate:
		written.Action = migrateAction
	case outcome != unchanged:
		written.Receipt = &library.Receipt{Revision: o.current.Number + 1, From: o.source()}
	default:
		written.File, written.Receipt = o.current.File, o.matched(in.Exported)
		if written.Receipt == nil {
			return nil
		}
	}
	return written
}
