package recall

import (
	"context"
	"maps"
	"sync"
	"time"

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
	if sdk.CallerOf(ctx).Kind != sdk.NodeCaller { // spares all others the parsing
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

// allowances keep one node from using up everyone's storage through the inbox.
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

// readings remembers which revision a node has just read. A node edits by reading a whole
// file and writing it back with no revision, which would undo a change made in between.
type recentReads struct {
	mu     sync.Mutex
	byNode map[string]map[string]recentRead // then by path
	swept  time.Time
}

type readKey struct{ node, path string }

type recentRead struct {
	revision int
	at       time.Time
}

func (r recentRead) expired() bool { return time.Since(r.at) > readTTL }

// note drops the node's oldest reading if there is no room.
func (r *recentReads) note(key readKey, revision int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sweep()
	own := r.byNode[key.node]
	if own == nil {
		own = map[string]recentRead{}
		r.byNode[key.node] = own
	}
	own[key.path] = recentRead{revision, time.Now()}
	if len(own) <= maxRecentReads {
		return
	}
	oldest := key.path
	for path, other := range own {
		if other.at.Before(own[oldest].at) {
			oldest = path
		}
	}
	delete(own, oldest)
}

func (r *recentReads) sweep() {
	if time.Since(r.swept) < readTTL {
		return
	}
	r.swept = time.Now()
	maps.DeleteFunc(r.byNode, func(_ string, own map[string]recentRead) bool {
		maps.DeleteFunc(own, func(_ string, old recentRead) bool { return old.expired() })
		return len(own) == 0
	})
}

// revision is nil if the node has not just read the document.
func (r *recentReads) revision(key readKey) *int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if last, ok := r.byNode[key.node][key.path]; ok && !last.expired() {
		return &last.revision
	}
	return nil
}

func (r *recentReads) forget(key readKey) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byNode[key.node], key.path)
}
