package recall

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
)

// maxListedPaths is how many of a folder's documents a result names.
const maxListedPaths = 20

// selection is the documents that one delete or undelete is about.
type selection struct {
	target string
	paths  []string
	size   int
}

func (s *selection) add(path string, size int) {
	s.paths = append(s.paths, path)
	s.size += size
}

func (s selection) String() string {
	noun := "document"
	if slices.ContainsFunc(s.paths, func(path string) bool { return !library.IsDocument(path) }) {
		noun = "file"
	}
	return fmt.Sprintf("%s (%d bytes)", english.Plural(len(s.paths), noun, ""), s.size)
}

func (s selection) result(fields result) result {
	fields["path"], fields["file_count"], fields["size_bytes"] = s.target, len(s.paths), s.size
	if !library.IsDocument(s.target) {
		fields["paths"] = s.paths[:min(len(s.paths), maxListedPaths)]
	}
	return fields
}

func errNothingAt(target string) error {
	return sdk.Errorf(sdk.NotFound, "There is no document at or under %s.", target)
}

func (r *recall) entriesAt(ctx context.Context, in writeInput) (target string, entries []*catalog.Entry, err error) {
	if target, err = library.CleanPath(in.Path); err != nil {
		return "", nil, err
	}
	entries, err = r.catalog.Files(ctx, target)
	if err == nil && in.ExpectedRevision != nil && !library.IsDocument(target) && catalog.At(entries, target) == nil {
		return "", nil, sdk.Invalidf("A folder has no revision. Leave expected_revision out.")
	}
	return target, entries, err
}

// apply changes the selected documents, and returns those that did change.
func (r *recall) apply(
	ctx context.Context, in writeInput, s selection, edit func(library.Document) *library.Draft,
) (selection, error) {
	done := selection{target: s.target}
	checked := func(current library.Document) (*library.Draft, error) {
		return edit(current), cmp.Or(mayChange(ctx, current, current), in.checkRevision(current))
	}
	err := r.writer.EditAll(ctx, s.paths, checked, func(d library.Document, changed bool) {
		if changed {
			size := d.Size
			if library.IsDocument(d.Path) {
				size = len(d.Text())
			}
			done.add(d.Path, size)
			sdk.Progress(ctx, float64(len(done.paths)), float64(len(s.paths)), "")
		}
	})
	if err != nil && len(done.paths) > 0 {
		err = sdk.Errorf(sdk.Code(err),
			"The %s stopped after %s; call again for the rest. %s", in.Action, done, sdk.Message(err))
	}
	return done, err
}

func (r *recall) delete(ctx context.Context, in writeInput) (result, error) {
	target, entries, err := r.entriesAt(ctx, in)
	if err != nil {
		return nil, err
	}
	s := selection{target: target}
	for _, entry := range entries {
		if entry.Deleted() {
			continue
		}
		// Checked here too, so that a refusal cannot come when half of a folder is gone.
		if err := mayWrite(ctx, entry.Path, entry.Status); err != nil {
			return nil, err
		}
		s.add(entry.Path, entry.Size)
	}
	switch {
	case len(s.paths) == 0:
		return nil, errNothingAt(target)
	case in.DryRun && target != library.Root:
		return s.result(result{"dry_run": true, "would_delete": true}), nil
	case target == library.Root:
		return nil, sdk.Invalidf(
			"That would remove all of Recall, %s, so nothing was deleted. Delete its folders one by one.", s)
	case !in.Confirmed:
		return nil, needsConfirmation("Deleting %s would remove %s, which undelete can bring back.", target, s)
	}
	deletion := &library.Draft{Action: in.Action, Deletion: time.Now().UTC()}
	s, err = r.apply(ctx, in, s, func(current library.Document) *library.Draft {
		if !current.Exists() {
			return nil
		}
		return deletion
	})
	return s.result(result{
		"deleted": true, "note": fmt.Sprintf("Removed %s. The action undelete, with this path, takes that back.", s),
	}), err
}

// lastDeleted selects the entries that the latest delete removed. deleted must not be empty.
func lastDeleted(target string, deleted []*catalog.Entry) selection {
	last := slices.MaxFunc(deleted, func(a, b *catalog.Entry) int { return a.Deletion.Compare(b.Deletion) }).Deletion
	s := selection{target: target}
	for _, entry := range deleted {
		if entry.Deletion.Equal(last) {
			s.add(entry.Path, entry.Size)
		}
	}
	return s
}

// undelete takes back the last delete at or under a path, and no earlier one.
func (r *recall) undelete(ctx context.Context, in writeInput) (result, error) {
	target, entries, err := r.entriesAt(ctx, in)
	if err != nil {
		return nil, err
	}
	deleted := slices.DeleteFunc(slices.Clone(entries), func(e *catalog.Entry) bool { return !e.Undeletable() })
	if moved := catalog.At(entries, target); moved != nil && moved.MovedTo != "" {
		return nil, sdk.Errorf(sdk.NotFound, "%s is not deleted. It was moved to %s.", target, moved.MovedTo)
	}
	if len(deleted) == 0 {
		return nil, sdk.Errorf(sdk.NotFound, "Nothing at or under %s is deleted.", target)
	}
	s := lastDeleted(target, deleted)
	out := result{"deleted_earlier": len(deleted) - len(s.paths)}
	if !in.writes() {
		out["dry_run"], out["confirmed"], out["would_undelete"] = true, in.Confirmed, true
		return s.result(out), nil
	}
	s, err = r.apply(ctx, in, s, func(current library.Document) *library.Draft {
		if !current.Deleted || current.Purged || current.MovedTo != "" {
			return nil
		}
		return &library.Draft{Action: in.Action, File: current.File, Modified: current.Modified}
	})
	out["undeleted"] = true
	return s.result(out), err
}
