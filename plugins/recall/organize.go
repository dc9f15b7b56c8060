package recall

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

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
	if len(s.paths) == 1 {
		return fmt.Sprintf("1 document (%d bytes)", s.size)
	}
	return fmt.Sprintf("%d documents (%d bytes)", len(s.paths), s.size)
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
	if in.ExpectedRevision != nil && !library.IsDocument(target) {
		return "", nil, sdk.Invalidf("A folder has no revision. Leave expected_revision out.")
	}
	entries, err = r.catalog.Entries(ctx, target)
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
			done.add(d.Path, len(d.Text()))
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
	deleted := slices.DeleteFunc(slices.Clone(entries), func(e *catalog.Entry) bool { return !e.Deleted() })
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
		if !current.Deleted || current.Purged {
			return nil
		}
		return &library.Draft{Action: in.Action, File: current.File, Modified: current.Modified}
	})
	out["undeleted"] = true
	return s.result(out), err
}

// move gives a document or a folder another path, and returns that. A folder may join one that exists.
func (r *recall) move(ctx context.Context, from, asked string) (to string, err error) {
	to, err = library.CleanPath(asked)
	switch {
	case err != nil:
		return "", err
	case library.IsDocument(to) && !library.IsDocument(from):
		return "", sdk.Invalidf("A folder's name may not end like a document's.")
	case to == from:
		return "", sdk.Invalidf("That is where it is now.")
	case library.Within(to, from):
		return "", sdk.Invalidf("A folder cannot move into itself.")
	}
	all, err := r.catalog.Entries(ctx, "")
	if err != nil {
		return "", err
	}
	moves := map[string]string{}
	for _, path := range catalog.Paths(catalog.Below(all, from), false) {
		// Checked first, so that a refusal cannot come when half of a folder has moved.
		next, err := library.DocumentPath(to + strings.TrimPrefix(path, from))
		if err != nil {
			return "", err
		}
		if len(catalog.Paths(catalog.Below(all, next), false)) > 0 {
			return "", library.ExistsError(next, "Choose another name.")
		}
		moves[path] = next
	}
	if len(moves) == 0 {
		return "", errNothingAt(from)
	}
	moved, err := r.writer.Move(ctx, moves)
	if err != nil && moved > 0 {
		err = sdk.Errorf(sdk.Code(err), "The move stopped after %d of %d documents; repeat it for the rest. %s", moved,
			len(moves), sdk.Message(err))
	}
	return to, err
}
