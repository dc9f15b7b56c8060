package recall

import (
	"bytes"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
)

// relinkAction is that of a revision in which a move has rewritten links.
const relinkAction = "relink"

// move gives a file or a folder another path, and returns how many documents' links it has rewritten.
// A folder may join one that exists.
func (r *recall) move(ctx context.Context, from, to string) (relinked int, err error) {
	r.reshaping.Lock()
	defer r.reshaping.Unlock()
	links, err := r.catalog.Links(ctx)
	if err != nil {
		return 0, err
	}
	moves, err := planMoves(links.Files(), from, to)
	if err != nil {
		return 0, err
	}
	var staying, arriving []string
	for _, vault := range links.Vaults() {
		if library.Within(vault, from) {
			arriving = append(arriving, to+strings.TrimPrefix(vault, from))
		} else {
			staying = append(staying, vault)
		}
	}
	plan := links.Relinking(moves, append(staying, arriving...))
	err = library.ChangeVaults(ctx, func(vaults []string) []string { return append(vaults, arriving...) })
	if err == nil {
		err = r.writer.SetAside(ctx, displaced(links.Files(), moves))
	}
	if err != nil {
		return 0, err
	}
	moved, err := r.writer.Move(ctx, moves)
	if err != nil && moved > 0 {
		err = sdk.Errorf(sdk.Code(err), "The move stopped after %d of %d files; repeat it for the rest. %s", moved,
			len(moves), sdk.Message(err))
	}
	if err == nil {
		err = library.ChangeVaults(ctx, func(vaults []string) []string {
			return slices.DeleteFunc(vaults, func(vault string) bool {
				return library.Within(vault, from) && !slices.Contains(arriving, vault)
			})
		})
	}
	if err != nil {
		return 0, err
	}
	return r.relink(ctx, plan)
}

// planMoves checks every path first, so that a refusal cannot come when half of a folder has moved.
func planMoves(files []*catalog.Entry, from, to string) (moves map[string]string, err error) {
	switch {
	case library.IsDocument(to) != library.IsDocument(from):
		return nil, sdk.Invalidf("The name of a folder or an attachment may not end like a document's.")
	case to == from:
		return nil, sdk.Invalidf("That is where it is now.")
	case library.Within(to, from):
		return nil, sdk.Invalidf("A folder cannot move into itself.")
	}
	moves = map[string]string{}
	for _, file := range catalog.Paths(catalog.Below(files, from), false) {
		next, err := library.FilePath(to + strings.TrimPrefix(file, from))
		if err != nil {
			return nil, err
		}
		if len(catalog.Paths(catalog.Below(files, next), false)) > 0 {
			return nil, library.ExistsError(next, "Choose another name.")
		}
		moves[file] = next
	}
	if len(moves) == 0 {
		return nil, errNothingAt(from)
	}
	return moves, nil
}

// displaced finds another name for each deleted file whose path a move takes, and returns the old by the new.
func displaced(files []*catalog.Entry, moves map[string]string) map[string]string {
	taken, aside := map[string]bool{}, map[string]string{}
	for _, to := range moves {
		taken[to] = true
	}
	for to := range taken {
		if e := catalog.At(files, to); e == nil || !e.Undeletable() {
			continue
		}
		stem := strings.TrimSuffix(to, path.Ext(to))
		name := stem + " (deleted)" + path.Ext(to)
		for number := 2; taken[name] || catalog.At(files, name) != nil; number++ {
			name = fmt.Sprintf("%s (deleted %d)%s", stem, number, path.Ext(to))
		}
		if _, err := library.FilePath(name); err != nil { // too long
			name = path.Join(path.Dir(to), uniqueName()+path.Ext(to))
		}
		aside[name] = to
	}
	return aside
}

// relink rewrites links. One that it does not get to still leads to its file, by the old path.
func (r *recall) relink(ctx context.Context, plan *catalog.Relinking) (relinked int, err error) {
	err = r.writer.EditAll(ctx, plan.Documents(), func(d library.Document) (*library.Draft, error) {
		file := markdown.Retarget(d.File, func(link markdown.Link) string { return plan.Target(d.Path, link) })
		if storable := library.Check(d.Path, file) == nil; !storable || !d.Exists() || bytes.Equal(file, d.File) {
			return nil, nil
		}
		return &library.Draft{Action: relinkAction, File: file}, nil
	}, func(_ library.Document, changed bool) {
		if changed {
			relinked++
		}
	})
	if err != nil {
		err = sdk.Errorf(sdk.Code(err), "It is moved, but not all links to it are rewritten. %s", sdk.Message(err))
	}
	return relinked, err
}
