package library

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

// Move is a document's path, and its next.
type Move struct{ From, To string }

// Move deletes each document and writes it under its next path, both or neither. Its earlier revisions
// stay where they were. All the paths must differ. It returns how many have moved.
func (w *Writer) Move(ctx context.Context, moves []Move) (moved int, err error) {
	paths, next := make([]string, 0, 2*len(moves)), map[string]string{}
	for _, move := range moves {
		paths, next[move.From] = append(paths, move.From, move.To), move.To
	}
	var leaving Document
	now := time.Now().UTC()
	err = w.editInGroups(ctx, paths, 2, func(current Document) (*Draft, error) {
		if to, leaves := next[current.Path]; leaves {
			leaving = current
			return &Draft{Action: "move", Deletion: now, movedTo: to}, current.Missing()
		}
		if current.Exists() {
			return nil, Taken(current.Path, "Choose another name.")
		}
		return &Draft{Action: "move", File: leaving.File, Modified: leaving.Modified, movedFrom: leaving.Path}, nil
	}, func(d Document, _ bool) {
		if d.Exists() {
			moved++
		}
	})
	return moved, err
}

// AlreadyExists is the code of Taken.
const AlreadyExists = "ALREADY_EXISTS"

// Taken is the error for a path that has a document.
func Taken(path, advice string) error {
	return sdk.Errorf(AlreadyExists, "%s already exists, so nothing was written. %s", path, advice)
}
