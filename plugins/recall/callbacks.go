package recall

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"github.com/nexusd/nexusd/plugins/recall/internal/catalog"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
)

const (
	// The permissions of a node.
	writePermission   = "write"
	reindexPermission = "reindex"

	nodeResults  = 8
	maxNodeIndex = 32 << 10
	// dailyBytes is what a node without writePermission may write. A small write counts as minWriteBytes.
	dailyBytes    = 8 << 20
	minWriteBytes = 4 << 10
	// readTTL is enough, since a node writes at once after the read of an edit, and gives each request 30 s.
	readTTL = time.Minute
	// maxRecentReads is for each node, so that one that reads much leaves the others' edits protected.
	maxRecentReads = 1024
)

var callbackStatuses = map[string]int{
	library.AlreadyExists:   http.StatusConflict,
	"EMBEDDING_DISABLED":    http.StatusServiceUnavailable,
	"EMBEDDING_UNAVAILABLE": http.StatusServiceUnavailable,
}

// callbacks translates the requests of AgentDock nodes. docs/reference/callbacks.md lists them.
type callbacks struct {
	recall *recall

	mu    sync.Mutex
	nodes map[string]*nodeState // by ID
	swept time.Time
}

func handle[In any](p *sdk.Plugin, pattern string, handler func(*http.Request, In) (any, error)) {
	p.Handle(pattern, sdk.Callback(callbackStatuses, handler), sdk.AgentDockNodes)
}

func addCallbacks(p *sdk.Plugin, r *recall) {
	p.AddNodePermission(writePermission, "Write and delete anywhere in Recall, and so in every model's context.")
	p.AddNodePermission(reindexPermission, "Have Recall embedded again.")
	c := &callbacks{recall: r, nodes: map[string]*nodeState{}}
	// A document is never the path of a POST, so those routes hide none.
	handle(p, "GET /v1/recall", c.list)
	handle(p, "GET /v1/recall/{path...}", c.read)
	handle(p, "DELETE /v1/recall/{path...}", c.delete)
	handle(p, "POST /v1/recall", c.write)
	handle(p, "POST /v1/recall/preview", c.preview)
	handle(p, "POST /v1/recall/search", c.search)
	handle(p, "POST /v1/recall/context-index", c.contextIndex)
	handle(p, "GET /v1/embeddings/status", func(req *http.Request, _ struct{}) (any, error) {
		return r.maintain(req.Context(), maintainInput{Action: "embedding_status"})
	})
	handle(p, "POST /v1/embeddings/reindex", func(req *http.Request, in struct{ Prefix string }) (any, error) {
		return r.maintain(req.Context(), maintainInput{Action: "reindex", Prefix: in.Prefix})
	})
}

func (c *callbacks) list(req *http.Request, _ struct{}) (any, error) {
	query := req.URL.Query()
	maxEntries, err := strconv.Atoi(cmp.Or(query.Get("max_entries"), "0"))
	if err != nil {
		return nil, sdk.Invalidf("max_entries must be a whole number.")
	}
	return c.recall.maintain(req.Context(),
		maintainInput{Prefix: query.Get("prefix"), MaxEntries: maxEntries, Cursor: query.Get("cursor")})
}

type nodeSearch struct {
	searchInput
	ExcludePrefix string `json:"exclude_prefix"`
}

func (c *callbacks) search(req *http.Request, in nodeSearch) (any, error) {
	folder, folderErr := library.Prefix(in.Prefix)
	except, exceptErr := library.Prefix(in.ExcludePrefix)
	if err := cmp.Or(folderErr, exceptErr); err != nil {
		return nil, err
	}
	in.MaxResults = limit(in.MaxResults, nodeResults, maxResults)
	out, err := c.recall.searchWithin(req.Context(), in.searchInput, scope{folder, except})
	if err != nil {
		return nil, err
	}
	return sdk.CutForNode(out.Count, func(n int) any {
		cut := out
		cut.Results, cut.Count = out.Results[:n], n
		return cut
	}), nil
}

// read never cuts the content, since the node may write it back. The body only repeats it.
func (c *callbacks) read(req *http.Request, _ struct{}) (any, error) {
	d, err := find(req.Context(), req.PathValue("path"))
	if err != nil {
		return nil, err
	}
	if err := d.Missing(); err != nil {
		c.node(req.Context()).reads.Remove(d.Path)
		return nil, err
	}
	c.node(req.Context()).reads.Add(d.Path, recentRead{d.Number, time.Now()})
	document := show(d)
	if !sdk.FitsNode(result{"recall": document}) {
		document.Body = ""
	}
	return result{"recall": document}, nil
}

type nodeWrite struct {
	Path, Content, Type, Scope, Project, Source, Confidence string
	Tags                                                    []string
	Confirmed, Overwrite                                    bool
}

// input uses the other fields only for content that has no front matter of its own.
func (w nodeWrite) input(node string) writeInput {
	in := writeInput{Target: "markdown", Action: "create", Path: w.Path, Content: w.Content, Confirmed: w.Confirmed}
	if w.Overwrite && !isBlank(w.Path) {
		in.Action = "replace"
	}
	if markdown.Split(markdown.Tidy(w.Content)).Block != "" {
		return in
	}
	in.documentType = strings.TrimSpace(w.Type)
	in.Project = w.Project
	in.Source = cmp.Or(w.Source, "node "+node)
	in.Tags = w.Tags
	// Nodes may send any value. An unknown one gets the default.
	in.Scope = catalog.Choice("scope", strings.TrimSpace(w.Scope))
	in.Confidence = catalog.Choice("confidence", strings.TrimSpace(w.Confidence))
	return in
}

func (c *callbacks) preview(req *http.Request, w nodeWrite) (any, error) {
	in := w.input(sdk.CallerOf(req.Context()).Name)
	in.DryRun = true
	return c.recall.editMarkdown(req.Context(), in)
}

func (c *callbacks) write(req *http.Request, w nodeWrite) (any, error) {
	in := w.input(sdk.CallerOf(req.Context()).Name)
	node := c.node(req.Context())
	if node.quota.Tokens() <= 0 {
		if err := sdk.RequireOfNode(req.Context(), writePermission, "write over 8 MiB a day"); err != nil {
			return nil, err
		}
	}
	if in.Action == "replace" {
		path, err := in.documentPath()
		// Without confirmation the tool would preview, which a node would take for a write.
		if err := cmp.Or(err, in.checkConfirmed(path)); err != nil {
			return nil, err
		}
		in.Confirmed = true
		if last, ok := node.reads.Peek(path); ok && time.Since(last.at) <= readTTL {
			in.ExpectedRevision = &last.revision
		}
	}
	out, err := c.recall.editMarkdown(req.Context(), in)
	if err != nil {
		return nil, err
	}
	document := out["recall"].(shown)
	node.quota.ReserveN(time.Now(), max(len(w.Content), minWriteBytes))
	c.changed(req, "write", document.Path)
	// It is stored, so the answer must not fail for its size.
	for _, spare := range []*string{&document.Body, &document.Content} {
		if !sdk.FitsNode(out) {
			*spare = ""
			out["recall"] = document
		}
	}
	return out, nil
}

func (c *callbacks) delete(req *http.Request, _ struct{}) (any, error) {
	if !library.IsDocument(req.PathValue("path")) {
		if err := sdk.RequireOfNode(req.Context(), writePermission, "delete a folder"); err != nil {
			return nil, err
		}
	}
	out, err := c.recall.delete(req.Context(), writeInput{
		Action: "delete", Path: req.PathValue("path"), Confirmed: req.URL.Query().Get("confirmed") == "true",
	})
	if err == nil {
		c.changed(req, "delete", out["path"].(string))
	}
	return out, err
}

func (c *callbacks) changed(req *http.Request, action, path string) {
	c.node(req.Context()).reads.Remove(path)
	_ = sdk.Audit(req.Context(), action, "") // the change is made, and its revision names the node
}

type nodeIndexRequest struct {
	// Project is the same from every node, so it chooses nothing.
	Project  string `json:"project"`
	MaxBytes int    `json:"max_bytes"`
}

// nodeIndex is the context index in parts, from which a node makes its own descriptions.
type nodeIndex struct {
	nodeIndexRequest
	Items      []nodeIndexItem `json:"items"`
	TotalBytes int             `json:"total_bytes"`
	Truncated  bool            `json:"truncated"`
	Omitted    int             `json:"omitted_count,omitempty"`
}

type nodeIndexItem struct {
	Path     string   `json:"path"`
	Kind     string   `json:"kind"`
	Title    string   `json:"title,omitempty"`
	Summary  string   `json:"summary,omitempty"`
	Keywords []string `json:"keywords,omitempty"`
	Aliases  []string `json:"aliases,omitempty"`
	Tags     []string `json:"tags,omitempty"`
	CardType string   `json:"card_type,omitempty"`
}

func (c *callbacks) contextIndex(req *http.Request, in nodeIndexRequest) (any, error) {
	in.MaxBytes = limit(in.MaxBytes, indexBytes, maxNodeIndex)
	index := nodeIndex{nodeIndexRequest: in, Items: []nodeIndexItem{}}
	qualified, err := c.recall.eachChosen(req.Context(), func(p catalog.Parsed, k kind) {
		item := nodeIndexItem{
			Path: p.Path, Kind: k.name, Title: p.Title(), CardType: p.Choice("card_type"),
			Keywords: splitList(p.Fields["keywords"]), Aliases: splitList(p.Fields["aliases"]),
			Tags: splitList(p.Fields["tags"]),
		}
		if k.summary > 0 {
			item.Summary = markdown.OneLine(summaryOf(p), k.summary)
		}
		encoded, _ := json.Marshal(item) // strings always encode
		if total := index.TotalBytes + len(encoded); total <= in.MaxBytes {
			index.Items = append(index.Items, item)
			index.TotalBytes = total
		}
	})
	index.Omitted = qualified - len(index.Items)
	index.Truncated = index.Omitted > 0
	return result{"context_index": index}, err
}

// splitList splits a comma-separated field of the front matter.
func splitList(list string) (items []string) {
	for item := range strings.SplitSeq(markdown.OneLine(list, maxDescription), ",") {
		if !isBlank(item) {
			items = append(items, strings.TrimSpace(item))
		}
	}
	return items
}

// mayWrite keeps a node to the inbox, which the context index never shows, unless an admin has granted it more.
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
	err := mayWrite(ctx, next.Path, catalog.Parse(next.Path, next.Text()).Status())
	if err == nil && current.Exists() {
		return mayWrite(ctx, current.Path, catalog.Parse(current.Path, current.Text()).Status())
	}
	return err
}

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
