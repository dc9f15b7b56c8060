package recall

import (
	"context"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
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

// mayWrite keeps a node to the inbox, which the context index never shows, unless the owner has granted it more.
func mayWrite(ctx context.Context, path, status string) error {
	// A card's front matter wins over its folder, so both must say inbox.
	inboxCard := catalog.IsCard(path) && status == "inbox" && catalog.Parse(path, "").Status() == "inbox"
	if inboxCard || library.Within(path, library.Inbox) {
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

// A node writes at once after the read of an edit, and gives each request 30 s.
// The bound is for each node, so that one that reads much leaves the others' edits protected.
const (
	readTTL        = time.Minute
	maxRecentReads = 1024
)

// nodeState is what Recall remembers of a node.
type nodeState struct {
	// quota keeps it from using up everyone's storage through the inbox. A debt delays its next write.
	quota *rate.Limiter
	// reads has the revisions that it has just read, by path. A node edits by reading a whole file
	// and writing it back with no revision, which would undo a change made in between.
	reads *lru.Cache[string, recentRead]
	used  time.Time
}

type recentRead struct {
	revision int
	at       time.Time
}

// node returns the caller's state, and now and then frees the expired reads of the nodes that are idle.
func (c *callbacks) node(ctx context.Context) *nodeState {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.swept) >= readTTL {
		c.swept = time.Now()
		for _, node := range c.nodes {
			if time.Since(node.used) > readTTL {
				node.reads.Purge()
			}
		}
	}
	id := sdk.CallerOf(ctx).ID
	if c.nodes[id] == nil {
		quota := rate.NewLimiter(rate.Limit(dailyBytes/(24*time.Hour).Seconds()), dailyBytes)
		reads, _ := lru.New[string, recentRead](maxRecentReads) // the size is positive
		c.nodes[id] = &nodeState{quota: quota, reads: reads}
	}
	c.nodes[id].used = time.Now()
	return c.nodes[id]
}
