package recall

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

const (
	changesPerPage = 64
	changeBytes    = 2 << 20
	// reindexTimeout is under the minute after which many clients give up.
	reindexTimeout = 45 * time.Second
	reindexPoll    = 100 * time.Millisecond
)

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
		item := vectors.Item{ID: d.Path, Sequence: changes[0].Sequence, Deleted: !d.Exists()}
		changes = changes[1:]
		if d.Sequence != item.Sequence { // it has moved to the end meanwhile
			continue
		}
		if d.Exists() {
			p := catalog.Parse(d.Path, d.Text())
			item.Title = p.Title()
			item.Text = p.Body()
		}
		items = append(items, item)
		size += len(item.Text)
	}
	return items, nil
}

func embeddingStatus(status vectors.Status) result {
	configured := status.State != vectors.NotConfigured && status.Model != ""
	out := result{"enabled": configured, "configured": configured, "model": status.Model, "state": status.State}
	if status.Reason != "" {
		out["reason"] = status.Reason
	}
	if configured {
		out["reachable"] = status.State != vectors.Unavailable
		out["index"] = result{
			"model": status.Model, "dimension": status.Dimension, "count": status.Items, "total": status.Total,
			"updated_at": status.UpdatedAt,
		}
	}
	return out
}

// reindex waits for the rebuild, but no longer than a client would.
func (r *recall) reindex(ctx context.Context, prefix string) (result, error) {
	if err := sdk.RequireOfNode(ctx, reindexPermission, "rebuild Recall's vectors"); err != nil {
		return nil, err
	}
	status, err := r.vectors.Rebuild(ctx, pathPrefix(prefix))
	if err != nil {
		return nil, err
	}
	reported := -1
	deadline := time.Now().Add(reindexTimeout)
	for ; status.State == vectors.Building && time.Now().Before(deadline); status = r.vectors.Status(ctx, false) {
		if status.Items > reported {
			reported = status.Items
			sdk.Progress(ctx, float64(status.Items), float64(status.Total), "embedding")
		}
		if !wakeup.Sleep(ctx, reindexPoll) {
			return nil, ctx.Err()
		}
	}
	if status.State == vectors.Unavailable {
		return nil, sdk.Errorf("EMBEDDING_UNAVAILABLE",
			"The rebuild is on record, and goes on when it can. %s", status.Reason)
	}
	out := result{
		"enabled": true, "model": status.Model, "prefix": prefix, "count": status.Items, "total": status.Total,
		"dimension": status.Dimension, "updated_at": status.UpdatedAt, "state": status.State,
	}
	if status.State == vectors.Building {
		out["note"] = "The rebuild goes on in the background. embedding_status shows how far it is."
	}
	return out, nil
}

// pathPrefix returns what all paths at or under a document or folder start with.
func pathPrefix(target string) string {
	if target == "" || library.IsDocument(target) {
		return target
	}
	return target + "/"
}
