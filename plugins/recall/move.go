package recall

import (
	"context"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
)

// move gives a document or a folder another path, and returns that. A folder may join one that exists.
func (r *recall) move(ctx context.Context, from, asked string) (to string, err error) {
	clean := library.Place
	if library.IsDocument(from) {
		clean = library.DocumentPath
	}
	to, err = clean(asked)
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
	var moves []library.Move
	for _, path := range catalog.Paths(catalog.Below(all, from), false) {
		// Asked here, so that a refusal cannot come when half of a folder has moved.
		next, err := library.DocumentPath(to + strings.TrimPrefix(path, from))
		if err != nil {
			return "", err
		}
		if len(catalog.Paths(catalog.Below(all, next), false)) > 0 {
			return "", library.Taken(next, "Choose another name.")
		}
		moves = append(moves, library.Move{From: path, To: next})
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
