package recall

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/sdk"
)

// The permissions of a node.
const (
	writePermission   = "write"
	reindexPermission = "reindex"
)

// inInbox reports whether a document is one that the context index never shows. A card's
// front matter wins over its folder, so both must say so.
func inInbox(path, status string) bool {
	return library.Within(path, library.Inbox) ||
		catalog.IsCard(path) && status == "inbox" && catalog.Parse(path, "").Status() == "inbox"
}

// mayWrite keeps a node to the inbox, unless the owner has granted it more.
func mayWrite(ctx context.Context, path, status string) error {
	if inInbox(path, status) {
		return nil
	}
	return sdk.RequireOfNode(ctx, writePermission,
		"change Recall outside "+library.Inbox+"/ and the cards whose folder and status are both inbox")
}

// mayChange is mayWrite for a document as it is and as it would be.
func mayChange(ctx context.Context, current, next library.Document) error {
	if sdk.CallerOf(ctx).Kind != sdk.NodeCaller { // other callers need no parsing
		return nil
	}
	if current.Exists() {
		if err := mayWrite(ctx, current.Path, catalog.Parse(current.Path, current.Text()).Status()); err != nil {
			return err
		}
	}
	return mayWrite(ctx, next.Path, catalog.Parse(next.Path, next.Text()).Status())
}

// dailyBytes is what a node without writePermission may write. A small write counts as minWriteBytes.
const (
	dailyBytes    = 8 << 20
	minWriteBytes = 4 << 10
)

// writeQuotas keep one node from using up everyone's storage through the inbox.
type writeQuotas struct{ byNode sync.Map }

func (a *writeQuotas) of(ctx context.Context) *rate.Limiter {
	limiter, _ := a.byNode.LoadOrStore(sdk.CallerOf(ctx).ID,
		rate.NewLimiter(rate.Limit(dailyBytes/(24*time.Hour).Seconds()), dailyBytes))
	return limiter.(*rate.Limiter)
}

func (a *writeQuotas) check(ctx context.Context) error {
	if a.of(ctx).Tokens() > 0 {
		return nil
	}
	return sdk.RequireOfNode(ctx, writePermission, "write over 8 MiB a day")
}

// spend may leave a debt, which delays the next write.
func (a *writeQuotas) spend(ctx context.Context, size int) {
	a.of(ctx).ReserveN(time.Now(), max(size, minWriteBytes))
}

// A node writes at once after the read of an edit, and gives each request 30 s.
// The bound is for each node, so that one that reads much leaves the others' edits protected.
const (
	readTTL        = time.Minute
	maxRecentReads = 1024
)

// recentReads remembers which revision a node has just read. A node edits by reading a whole
// file and writing it back with no revision, which would undo a change made in between.
type recentReads struct {
	mu     sync.Mutex
	byNode map[string]*simplelru.LRU[string, recentRead] // then by path
	swept  time.Time
}

type recentRead struct {
	revision int
	at       time.Time
}

func (r recentRead) fresh() bool { return time.Since(r.at) <= readTTL }

// of returns the calling node's reads, and now and then drops the nodes that have no fresh one. The caller holds mu.
func (r *recentReads) of(ctx context.Context) *simplelru.LRU[string, recentRead] {
	if time.Since(r.swept) >= readTTL {
		r.swept = time.Now()
		maps.DeleteFunc(r.byNode, func(_ string, reads *simplelru.LRU[string, recentRead]) bool {
			return !slices.ContainsFunc(reads.Values(), recentRead.fresh)
		})
	}
	node := sdk.CallerOf(ctx).ID
	if r.byNode[node] == nil {
		r.byNode[node], _ = simplelru.NewLRU[string, recentRead](maxRecentReads, nil) // the size is positive
	}
	return r.byNode[node]
}

func (r *recentReads) add(ctx context.Context, path string, revision int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.of(ctx).Add(path, recentRead{revision, time.Now()})
}

// revision is nil if the node has not just read the document.
func (r *recentReads) revision(ctx context.Context, path string) *int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if last, ok := r.of(ctx).Peek(path); ok && last.fresh() {
		return &last.revision
	}
	return nil
}

func (r *recentReads) forget(ctx context.Context, path string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.of(ctx).Remove(path)
}
