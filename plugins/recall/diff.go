package recall

import (
	"context"

	"github.com/aymanbagabas/go-udiff"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk/textutil"
)

func unifiedDiff(path, old, next string, maxBytes int) (diff string, truncated bool) {
	whole := udiff.Unified(path, path, old, next)
	diff = textutil.Truncate(whole, limit(maxBytes, 60_000, 4*library.MaxSize))
	return diff, len(diff) < len(whole)
}

// diffAction compares a revision with another, or the document with a proposal.
func diffAction(ctx context.Context, in writeInput) (result, error) {
	latest, err := find(ctx, in.Path)
	if err != nil {
		return nil, err
	}
	from, err := atRevision(ctx, latest, in.Revision)
	if err != nil {
		return nil, err
	}
	var next string
	old, changes := from.Text(), 0
	switch {
	case !isBlank(in.Content) && isBlank(in.Section):
		next, err = in.wholeText(from)
	case in.Revision == 0 && in.ToRevision == 0 || in.Old != "" || !isBlank(in.Section+in.Append):
		next, changes, err = in.patch(old)
	case in.ToRevision != 0:
		latest, err = latest.At(ctx, in.ToRevision)
		fallthrough
	default:
		next = latest.Text()
	}
	if err == nil && len(next) > library.MaxSize {
		err = library.TooLarge(len(next))
	}
	if err != nil {
		return nil, err
	}
	diff, truncated := unifiedDiff(from.Path, old, next, in.MaxBytes)
	return result{
		"path": from.Path, "revision": from.Number, "deleted": latest.Deleted, "changed": old != next, "diff": diff,
		"truncated": truncated, "change_count": changes,
	}, nil
}
