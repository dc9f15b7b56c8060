// Package recall is the plugin that keeps the fleet's shared memory: Markdown
// documents and experience cards, with revisions and ranked search.
package recall

import (
	"cmp"
	"context"
	"runtime/debug"
	"sync"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

const (
	name = "recall"
	// indexFormat rises with any change to what is indexed, or how. Released builds also differ by their version.
	indexFormat = "2"
	// indexDelay lets a burst of writes to one document be indexed once.
	indexDelay   = 200 * time.Millisecond
	saveInterval = 30 * time.Second
	// Most of the heap is the long-lived index, so the default GC target would double memory for little gain.
	gcPercent = 50
	// A call has many copies of its document, which may be 1 MiB.
	documentsAtOnce = 4
	// A page of changes for the vector plugin holds about this much.
	changesPerPage = 64
	changeBytes    = 2 << 20
)

type recall struct {
	writer  *library.Writer
	catalog *catalog.Catalog
	vectors vectors.Client
	// reshaping is held by an import's batch, a move and a purge, each of which writes by what it has read before.
	reshaping sync.Mutex
	// interrupted gets a signal when a move has stopped before its end.
	interrupted wakeup.Signal
	// transfers has a *transfers for each user, by their id.
	transfers sync.Map
	spools    spools
}

// New returns the plugin.
func New() *sdk.Plugin {
	p := sdk.New(name)
	p.Description = "Shared memory: Markdown documents and experience cards"
	r := &recall{
		writer: library.NewWriter(), vectors: vectors.Client{Source: name}, interrupted: wakeup.New(),
		catalog: catalog.New(func() string { return indexFormat + " " + p.Version }),
	}
	sdk.AddTool(p, searchTool, r.search)
	sdk.AddTool(p, readTool, read)
	sdk.AddTool(p, writeTool, r.write)
	sdk.AddTool(p, maintainTool, r.maintain)
	addRoutes(p, r)
	addCommands(p, r)
	addCallbacks(p, r)
	addPages(p, r)
	vectors.Offer(p, r.changes)
	p.SharedContext = r.sharedContext
	p.Run = r.keepIndex
	return p
}

// keepIndex updates the index in the background, so that the next search does not have to.
// It also finishes a move that has stopped.
func (r *recall) keepIndex(ctx context.Context) error {
	defer debug.SetGCPercent(debug.SetGCPercent(gcPercent))
	save := time.NewTicker(saveInterval)
	defer save.Stop()
	for saving := true; ctx.Err() == nil; {
		if saving {
			r.resumeMove(ctx)
		}
		err := r.catalog.Follow(ctx)
		if err == nil && saving {
			err = r.catalog.Save(ctx)
		}
		if err != nil && ctx.Err() == nil {
			sdk.Log(ctx).Warn("the search index could not be kept up", "cause", err.Error())
		}
		select {
		case <-save.C:
			saving = true
			r.expireTransfers(time.Now().Add(-spoolLife))
		case <-r.interrupted:
			saving = true
		case <-r.writer.Written:
			saving = false
			wakeup.Sleep(ctx, indexDelay)
		case <-ctx.Done():
		}
	}
	return nil
}

// origin is in every result, as prompts for NexusDock expect.
type origin struct {
	Store    string `json:"recall_store"`
	Endpoint string `json:"recall_endpoint"`
}

func originOf(ctx context.Context) origin { return origin{"Nexusd Recall", sdk.PublicURL(ctx)} }

// result is an answer whose fields depend on the action.
type result = map[string]any

func withOrigin(ctx context.Context, fields result) result {
	from := originOf(ctx)
	fields["recall_store"], fields["recall_endpoint"] = from.Store, from.Endpoint
	return fields
}

// limit returns fallback for zero or less, and otherwise asked, up to maximum.
func limit(asked, fallback, maximum int) int { return min(cmp.Or(max(asked, 0), fallback), maximum) }

// changes feeds the vector plugin. Front matter is left out, as it is of the lexical index.
func (r *recall) changes(ctx context.Context, after uint64) (page vectors.Changes, err error) {
	if page.Total, err = r.catalog.Count(ctx); err != nil {
		return page, err
	}
	for len(page.Items) == 0 {
		changes, err := library.Changes(ctx, after, changesPerPage)
		if err != nil || len(changes) == 0 {
			return page, err
		}
		if page.Items, err = itemsOf(ctx, changes); err != nil {
			return page, err
		}
		after = changes[len(changes)-1].Sequence
	}
	return page, nil
}

func itemsOf(ctx context.Context, changes []library.Change) (items []vectors.Item, err error) {
	size := 0
	paths := make([]string, len(changes))
	for i, change := range changes {
		paths[i] = change.Path
	}
	for d, err := range library.GetMany(ctx, paths) {
		if err != nil || size > changeBytes {
			return items, err
		}
		item := vectors.Item{ID: d.Path, Sequence: changes[0].Sequence}
		item.Deleted = !d.Exists() || !library.IsDocument(d.Path)
		changes = changes[1:]
		if d.Sequence != item.Sequence { // it has moved to the end meanwhile
			continue
		}
		if !item.Deleted {
			p := catalog.Parse(d.Path, d.Text())
			item.Title = p.Title()
			item.Text = p.Body()
		}
		items = append(items, item)
		size += len(item.Text)
	}
	return items, nil
}

// pathPrefix returns what all paths at or under a document or folder start with.
func pathPrefix(target string) string {
	if target == "" || library.IsDocument(target) {
		return target
	}
	return target + "/"
}
