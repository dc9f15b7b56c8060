package recall

import (
	"cmp"
	"context"
	"math"
	"path"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/vectors"
	"github.com/nexusd/nexusd/sdk/wakeup"
)

const (
	defaultPage = 200
	maxPage     = 1000
	// reindexTimeout is under the minute after which many clients give up.
	reindexTimeout = 45 * time.Second
	reindexPoll    = 100 * time.Millisecond
)

var maintainTool = sdk.Tool{
	Name: "recall_maintain", Local: true, Lenient: true,
	Description: "List Recall's documents (default), show a path's history of revisions, " +
		"lint for broken links, duplicates, stale cards or terms, or reindex vector search.",
	Choices: map[string][]string{"action": {"list", "history", "lint", "embedding_status", "reindex", "reindex_cards"}},
}

type maintainInput struct {
	Action      string   `json:"action,omitempty"`
	Prefix      string   `json:"prefix,omitempty" jsonschema:"a folder"`
	Path        string   `json:"path,omitempty"`
	Deleted     bool     `json:"deleted,omitempty"`
	Terms       []string `json:"terms,omitempty"`
	Regex       bool     `json:"regex,omitempty"`
	MaxEntries  int      `json:"max_entries,omitempty"`
	MaxFindings int      `json:"max_findings,omitempty"`
	MaxResults  int      `json:"max_results,omitempty"`
	Cursor      string   `json:"cursor,omitempty"`
}

// OnlyReads lets a read-only token do all but rebuild vectors.
func (in maintainInput) OnlyReads() bool { return !strings.HasPrefix(in.Action, "reindex") }

func (in maintainInput) pageSize(asked int) int {
	return limit(cmp.Or(asked, in.MaxResults), defaultPage, maxPage)
}

func (r *recall) maintain(ctx context.Context, in maintainInput) (out result, err error) {
	if in.Prefix, err = library.Prefix(cmp.Or(in.Path, in.Prefix)); err != nil {
		return nil, err
	}
	in.Action = cmp.Or(in.Action, "list")
	switch in.Action {
	case "list":
		out, err = r.list(ctx, in)
	case "history":
		out, err = history(ctx, in)
	case "lint":
		out, err = r.lint(ctx, in)
	case "embedding_status":
		out = embeddingStatus(r.vectors.Status(ctx, true))
	case "reindex":
		out, err = r.reindex(ctx, in.Prefix)
	case "reindex_cards":
		out, err = r.reindex(ctx, cmp.Or(in.Prefix, library.Cards))
	}
	if err != nil {
		return nil, err
	}
	out["recall_action"] = in.Action
	return withOrigin(ctx, out), nil
}

// paged marks a page as the last, if next is empty.
func paged(out result, next string) result {
	out["truncated"] = next != ""
	if next != "" {
		out["next_cursor"] = next
	}
	return out
}

var errCursor = sdk.Invalidf("The cursor is not a next_cursor of this action.")

type listed struct {
	Path     string `json:"path"`
	Name     string `json:"name"`
	Type     string `json:"type"`
	Size     int    `json:"size_bytes"`
	Modified string `json:"modified,omitempty"`
	Revision int    `json:"revision,omitempty"`
	Deleted  string `json:"deleted_at,omitempty"`
}

// list gives each folder just before its first document. A cursor is the last path, with a slash if it is a folder's.
func (r *recall) list(ctx context.Context, in maintainInput) (result, error) {
	if _, err := library.Prefix(in.Cursor); err != nil {
		return nil, errCursor
	}
	entries, err := r.catalog.Entries(ctx, in.Prefix)
	if err != nil {
		return nil, err
	}
	page := []listed{}
	last := in.Cursor
	size := in.pageSize(in.MaxEntries)
	for _, e := range entries[catalog.From(entries, in.Cursor):] {
		key := ""
		for segment := range strings.SplitAfterSeq(e.Path, "/") {
			key += segment
			if key <= last || strings.HasPrefix(in.Prefix+"/", key) && key != e.Path ||
				e.Deleted() != in.Deleted || e.MovedTo != "" {
				continue
			}
			if len(page) == size {
				return paged(result{"entries": page, "count": len(page)}, last), nil
			}
			page = append(page, listedAt(e, key))
			last = key
		}
	}
	return paged(result{"entries": page, "count": len(page)}, ""), nil
}

func listedAt(e *catalog.Entry, key string) listed {
	if folder, isFolder := strings.CutSuffix(key, "/"); isFolder {
		return listed{Path: folder, Name: path.Base(folder), Type: "directory"}
	}
	file := listed{
		Path: e.Path, Name: path.Base(e.Path), Type: "file", Size: e.Size, Modified: timestamp(e.Modified),
		Revision: e.Revision,
	}
	if e.Deleted() {
		file.Deleted = timestamp(e.Deletion)
	}
	return file
}

func history(ctx context.Context, in maintainInput) (result, error) {
	from, err := strconv.Atoi(cmp.Or(in.Cursor, strconv.Itoa(math.MaxInt)))
	if err != nil || from < 1 {
		return nil, errCursor
	}
	if in.Prefix == "" {
		return nil, sdk.Invalidf("history needs the path of a document.")
	}
	d, err := find(ctx, in.Prefix)
	if err != nil {
		return nil, err
	}
	revisions, next, err := d.History(ctx, from, in.pageSize(in.MaxEntries))
	out := result{"path": d.Path, "revisions": revisions, "count": len(revisions)}
	if next == 0 {
		return paged(out, ""), err
	}
	return paged(out, strconv.Itoa(next)), err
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
