package recall

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"path"
	"strings"
	"time"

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
	earlier, relinked, err := r.finishMove(ctx)
	if err != nil || earlier.From == from && earlier.To == to {
		return relinked, err
	}
	links, err := r.catalog.Links(ctx)
	if err != nil {
		return 0, err
	}
	moves, err := planMoves(links.Files(), from, to)
	if err != nil {
		return 0, err
	}
	if err := r.writer.SetAside(ctx, displaced(links.Files(), moves)); err != nil {
		return 0, err
	}
	err = library.BeginMove(ctx, library.Moving{From: from, To: to, Began: time.Now(), Vaults: links.Vaults()})
	if err == nil {
		_, relinked, err = r.finishMove(ctx)
	}
	if err != nil {
		r.interrupted.Notify()
	}
	return relinked, err
}

// checkNotMoving refuses the purge of a place that a stopped move touches. The move needs the history there to find
// the links that it has yet to rewrite.
func checkNotMoving(ctx context.Context, target string) error {
	m, err := library.BegunMove(ctx)
	overlaps := func(place string) bool { return library.Within(place, target) || library.Within(target, place) }
	if err != nil || m.From == "" || !overlaps(m.From) && !overlaps(m.To) {
		return err
	}
	return sdk.Errorf(sdk.Conflict, "The move of %s to %s has not finished, so nothing was purged. "+
		"If it waits for space, purge another folder or raise --plugin-quota.", m.From, m.To)
}

// resumeMove finishes a move that a crash, a closed page or full storage has stopped.
func (r *recall) resumeMove(ctx context.Context) {
	r.reshaping.Lock()
	defer r.reshaping.Unlock()
	if _, _, err := r.finishMove(ctx); err != nil && ctx.Err() == nil {
		sdk.Log(ctx).Warn("a move could not be finished, and will be tried again", "cause", err.Error())
	}
}

// finishMove does what is left of the move that has begun, if there is one.
func (r *recall) finishMove(ctx context.Context) (m library.Moving, relinked int, err error) {
	if m, err = library.BegunMove(ctx); err != nil || m.From == "" {
		return m, 0, err
	}
	ctx = m.Context(ctx)
	links, err := r.catalog.Links(ctx)
	var left map[string]string
	var plan *catalog.Relinking
	if err == nil {
		left, plan = links.Plan(m)
		err = m.AddVaults(ctx)
	}
	if err == nil {
		err = r.writer.Move(ctx, left)
	}
	if err == nil {
		relinked, err = r.relink(ctx, plan, m.Began)
	}
	if err == nil {
		err = m.End(ctx)
	}
	if err != nil {
		err = sdk.Errorf(sdk.Code(err), "The move of %s has stopped, and goes on by itself as soon as it can. %s",
			m.From, sdk.Message(err))
	}
	return m, relinked, err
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
	for above := path.Dir(to); above != "."; above = path.Dir(above) {
		if e := catalog.At(files, above); e != nil && !e.Deleted() {
			return nil, sdk.Invalidf("%s is a file, and no folder.", above)
		}
	}
	moves = map[string]string{}
	for _, file := range catalog.Paths(catalog.Below(files, from), false) {
		next, err := library.FilePath(to + strings.TrimPrefix(file, from))
		if err := cmp.Or(err, library.Check(next, nil)); err != nil {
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

// relink rewrites the links of each document once, however often the move that began then is resumed.
func (r *recall) relink(ctx context.Context, plan *catalog.Relinking, began time.Time) (relinked int, err error) {
	err = r.writer.EditAll(ctx, plan.Documents(), func(d library.Document) (*library.Draft, error) {
		if d.Action == relinkAction && d.Time.After(began) {
			return nil, nil
		}
		file := markdown.Retarget(d.File, func(link markdown.Link) string { return plan.Target(d.Path, link) })
		if !d.Exists() || bytes.Equal(file, d.File) || library.Check(d.Path, file) != nil {
			return nil, nil
		}
		return &library.Draft{Action: relinkAction, File: file, Checked: true}, nil
	}, func(_ library.Document, changed bool) {
		if changed {
			relinked++
		}
	})
	return relinked, err
}
