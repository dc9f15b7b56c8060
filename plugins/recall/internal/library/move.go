package library

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/nexusd/nexusd/sdk"
)

const movingKey = "moving"

// Moving is a move of a file or a folder. It takes many writes, so it is on record until the last, to be resumed.
type Moving struct {
	From  string    `json:"from"`
	To    string    `json:"to"`
	Began time.Time `json:"began"`
	// Vaults are all that there were before it.
	Vaults []string `json:"vaults"`
	// By is set by BeginMove.
	By By `json:"by,omitzero"`
}

// Context returns one whose changes name whoever began the move, although someone else may finish it.
func (m Moving) Context(ctx context.Context) context.Context {
	if m.By == (By{}) {
		return ctx
	}
	return context.WithValue(ctx, byKey{}, m.By)
}

// BeginMove records a move. There is one at a time.
func BeginMove(ctx context.Context, m Moving) error {
	m.By = byOf(ctx)
	_, err := sdk.Apply(ctx, sdk.PutJSON(movingKey, m))
	return err
}

// BegunMove returns the move that has not ended, or else the zero Moving.
func BegunMove(ctx context.Context) (Moving, error) {
	m, _, err := sdk.GetJSON[Moving](ctx, movingKey)
	return m, err
}

// PathAfter is the path that the move gives a file or a folder.
func (m Moving) PathAfter(path string) string {
	if !Within(path, m.From) {
		return path
	}
	return m.To + path[len(m.From):]
}

// VaultsAfter is Vaults, at their new paths.
func (m Moving) VaultsAfter() (vaults []string) {
	for _, vault := range m.Vaults {
		vaults = append(vaults, m.PathAfter(vault))
	}
	return vaults
}

// AddVaults records the new paths of the vaults that move. Until the End they are in both places.
func (m Moving) AddVaults(ctx context.Context) error {
	return ChangeVaults(ctx, func(vaults []string) []string {
		for _, vault := range m.Vaults {
			if Within(vault, m.From) {
				vaults = append(vaults, m.PathAfter(vault))
			}
		}
		return vaults
	})
}

// End forgets the vaults' old paths, and then the move.
func (m Moving) End(ctx context.Context) error {
	after := m.VaultsAfter()
	err := ChangeVaults(ctx, func(vaults []string) []string {
		return slices.DeleteFunc(vaults, func(v string) bool { return Within(v, m.From) && !slices.Contains(after, v) })
	})
	if err == nil {
		_, err = sdk.Apply(ctx, sdk.Delete(movingKey))
	}
	return err
}

// Move deletes each document and writes it under the path that next has for it, both or neither. Its earlier
// revisions stay where they were, and the new one continues them. All the paths must differ.
func (w *Writer) Move(ctx context.Context, next map[string]string) error {
	var paths []string
	for _, from := range slices.Sorted(maps.Keys(next)) {
		paths = append(paths, from, next[from])
	}
	var leaving Document
	now := time.Now().UTC()
	return w.editInGroups(ctx, paths, 2, func(current Document) (*Draft, error) {
		if to, leaves := next[current.Path]; leaves {
			leaving = current
			return &Draft{Action: "move", Deletion: now, movedTo: to}, current.Missing()
		}
		if current.Exists() {
			return nil, ExistsError(current.Path, "Choose another name.")
		}
		return &Draft{
			Action: "move", File: leaving.File, Modified: leaving.Modified, movedFrom: leaving.Path,
			continues: leaving.Number,
		}, nil
	}, func(Document, bool) {})
}

// SetAside copies deleted documents, whose names are about to be taken, so that they can
// still be undeleted. from has the path of each by that of its copy.
func (w *Writer) SetAside(ctx context.Context, from map[string]string) error {
	return w.EditAll(ctx, slices.Sorted(maps.Keys(from)), func(current Document) (*Draft, error) {
		d, err := Get(ctx, from[current.Path])
		if err != nil || !d.Deleted || d.Purged || current.Exists() {
			return nil, err
		}
		return &Draft{
			Action: d.Action, File: d.File, Modified: d.Modified, Deletion: d.Deletion, movedFrom: d.Path,
			continues: d.Number - 1,
		}, nil
	}, func(Document, bool) {})
}

// find returns the first wanted revision under the document's own path, from one number up.
func (d Document) find(ctx context.Context, from int, wanted func(Revision) bool) (Revision, bool, error) {
	after := revisionKey(d.Path, max(from, 1)-1)
	for entry, err := range sdk.Scan(ctx, sdk.Range{Prefix: revisionsOf(d.Path), After: after}) {
		var e earlier
		if _, err := decode(entry, err, &e); err != nil || e.Number < d.Number && wanted(e.Revision) {
			return e.Revision, err == nil, err
		}
	}
	return d.Revision, wanted(d.Revision), nil
}

// Successor follows the document of one revision through its later moves, and returns it as it is now. That need not
// be what has its old path now.
func (d Document) Successor(ctx context.Context, number int) (Document, error) {
	for r, err := range d.stored(ctx) {
		if err != nil {
			return d, err
		}
		if r.Number <= number || r.Continues > 0 { // an earlier one was under another path, and arrived with this
			number = max(number, r.Number)
			break
		}
	}
	start := d
	// A clock that was set back could lead round in a circle.
	const maxMoves = 1000
	for range maxMoves {
		deleted := false
		left, found, err := d.find(ctx, number, func(r Revision) bool {
			replaced := deleted && r.Action != "undelete" && r.Action != "restore"
			deleted = r.Deleted
			return r.MovedTo != "" || replaced
		})
		if err != nil || !found {
			return d, err
		}
		if left.MovedTo == "" { // it was deleted, and another has its path
			return start, nil
		}
		next, err := Get(ctx, left.MovedTo)
		if err != nil {
			return d, err
		}
		arrived, found, err := next.find(ctx, 1, func(r Revision) bool {
			return r.MovedFrom == d.Path && !r.Time.Before(left.Time)
		})
		if err != nil || !found {
			return next, err
		}
		d, number = next, arrived.Number
	}
	return d, nil
}

const vaultsKey = "vaults"

// Vaults lists the folders that were imported as a whole. A link by name does not lead out of one.
func Vaults(ctx context.Context) ([]string, error) {
	folders, _, err := sdk.GetJSON[[]string](ctx, vaultsKey)
	return folders, err
}

// ChangeVaults replaces that list with what change makes of a copy.
func ChangeVaults(ctx context.Context, change func(folders []string) []string) error {
	_, err := sdk.Update(ctx, func() ([]sdk.Op, error) {
		folders, version, err := sdk.GetJSON[[]string](ctx, vaultsKey)
		next := slices.Compact(slices.Sorted(slices.Values(change(slices.Clone(folders)))))
		if err != nil || slices.Equal(next, folders) {
			return nil, err
		}
		return []sdk.Op{sdk.PutJSON(vaultsKey, next).IfVersion(version)}, nil
	})
	return err
}
