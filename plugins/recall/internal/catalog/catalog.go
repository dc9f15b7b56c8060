// Package catalog is what Recall knows of its documents in memory: their paths, a few facts of each, and the search
// index. It is a cache, which follows the library's changes before each use.
package catalog

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"hash/fnv"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/nexusd/nexusd/plugins/recall/internal/index"
	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/words"
)

const (
	changesPerPage = 500
	// batchBytes of text are indexed together.
	batchBytes = 256 << 10
)

// Entry describes one revision of a document. It never changes.
type Entry struct {
	Path           string
	Revision, Size int
	Modified       time.Time
	// Written tells this revision from any other, also from one of a database that was since restored.
	Written time.Time
	// Deletion is set if the document is deleted.
	Deletion time.Time
	Status   string
	// Verified is set for a document of high confidence that says when it was verified.
	Verified time.Time
	// Fingerprint is the same for bodies that differ only in their title, spacing and letter case.
	Fingerprint uint64

	// MovedTo is set if it was deleted by a move.
	MovedTo string
	// Imported is set if its latest revision is an import.
	Imported bool
	// Names are those by which a link can reach it, its file's first. Links are the distinct ones that it has.
	Names []Name
	Links []Reference
}

// Deleted reports whether the document is deleted.
func (e *Entry) Deleted() bool { return !e.Deletion.IsZero() }

// Undeletable reports whether it is deleted, and not by a move, after which it would be there twice.
func (e *Entry) Undeletable() bool { return e.Deleted() && e.MovedTo == "" }

// Catalog follows the library. New returns one.
type Catalog struct {
	// followLock is held while reading changes. Only its holder changes the fields below.
	followLock *semaphore.Weighted
	// format names the code whose snapshots can be used.
	format func() string
	cursor uint64
	// unconfirmed has the paths of a loaded snapshot that the library has not shown yet.
	unconfirmed map[string]bool
	unsaved     int

	mu    sync.RWMutex
	index *index.Index[*Entry] // nil until the first use
	// listing is replaced, never changed. It may be nil, and is out of date for the paths in unlisted.
	listing  *listing
	unlisted []string
}

// New returns a catalog that has read nothing yet.
func New(format func() string) *Catalog {
	return &Catalog{followLock: semaphore.NewWeighted(1), format: format}
}

// Follow takes in every change that was acknowledged before it was called.
func (c *Catalog) Follow(ctx context.Context) error {
	if err := c.followLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.followLock.Release(1)
	if c.index == nil {
		c.load(ctx)
	}
	for more := true; more; {
		var err error
		if more, err = c.readChanges(ctx); err != nil {
			return err
		}
	}
	for path := range c.unconfirmed {
		c.change(func() { c.index.Remove(path) }, path)
	}
	c.unconfirmed = nil
	return nil
}

// readChanges takes in one page of changes.
func (c *Catalog) readChanges(ctx context.Context) (more bool, err error) {
	changes, err := library.Changes(ctx, c.cursor, changesPerPage)
	if err != nil || len(changes) == 0 {
		return false, err
	}
	var unknown []string
	for _, change := range changes {
		delete(c.unconfirmed, change.Path)
		if known, ok := c.index.Get(change.Path); !ok || !known.Written.Equal(change.Time) {
			unknown = append(unknown, change.Path)
		}
	}
	var batch []library.Document
	size := 0
	for d, err := range library.GetMany(ctx, unknown) {
		if err != nil {
			return false, err
		}
		if d.Purged {
			c.change(func() { c.index.Remove(d.Path) }, d.Path)
			continue
		}
		batch = append(batch, d)
		if size += len(d.File); size > batchBytes {
			c.put(batch)
			batch, size = nil, 0
		}
	}
	c.put(batch)
	c.cursor = changes[len(changes)-1].Sequence
	return len(changes) == changesPerPage, nil
}

// put reads documents on all cores, and holds searches up only while it adds them.
func (c *Catalog) put(documents []library.Document) {
	drafts, paths := make([]*index.Draft[*Entry], len(documents)), make([]string, len(documents))
	var taken atomic.Int64
	var readers sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), len(documents)) {
		readers.Go(func() {
			// Here a panic would end the plugin. It comes again below, where it fails only this call.
			defer func() { _ = recover() }()
			for i := taken.Add(1) - 1; i < int64(len(documents)); i = taken.Add(1) - 1 {
				drafts[i] = c.read(documents[i])
			}
		})
	}
	readers.Wait()
	for i, d := range documents {
		if paths[i] = d.Path; drafts[i] == nil {
			drafts[i] = c.read(d)
		}
	}
	c.change(func() { c.index.Put(drafts...) }, paths...)
}

func (c *Catalog) read(d library.Document) *index.Draft[*Entry] {
	entry := &Entry{
		Path: d.Path, Revision: d.Number, Size: d.Size, Modified: d.Modified, Written: d.Time, Deletion: d.Deletion,
		MovedTo: d.MovedTo, Imported: d.Action == library.ImportAction,
		Names: []Name{fileName(d.Path)},
	}
	var head, body string
	if d.Exists() && library.IsDocument(d.Path) {
		p := Parse(d.Path, d.Text())
		head = p.head()
		body = p.Rest
		entry.Size = len(p.Block) + len(p.Rest)
		entry.Status = strings.Clone(p.Status())
		entry.Fingerprint = fingerprint(p.Body())
		entry.addLinks(p)
		if p.Choice("confidence") == "high" {
			entry.Verified = p.Fields.Time("verified_at")
		}
	}
	return c.index.Read(d.Path, entry, head, body)
}

// change changes the index under these paths.
func (c *Catalog) change(change func(), paths ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.unsaved += len(paths)
	if c.unlisted = append(c.unlisted, paths...); c.listing == nil || len(c.unlisted) > len(c.listing.files) {
		c.listing, c.unlisted = nil, nil
	}
}

// fingerprint is zero for a body with no word. A short text is another's duplicate only under the same title.
func fingerprint(body string) uint64 {
	const significant = 14
	heading := markdown.FirstHeading(body)
	if heading.Start == 0 && len(strings.TrimSpace(body[heading.End:])) >= significant {
		body = body[heading.End:]
	}
	text := strings.Join(strings.Fields(strings.ToLower(body)), " ")
	if !HasWords(text) {
		return 0
	}
	hash := fnv.New64a()
	hash.Write([]byte(text))
	return hash.Sum64()
}

// Found is the outcome of a Search.
type Found struct {
	Hits    []index.Hit[*Entry]
	Matcher *index.Matcher
	Guesses map[string][]string
	// RareWord is the weight of a word that only one document has. It grows with the library, and so do the scores.
	RareWord float64
}

// HasWords reports whether text has anything to search for.
func HasWords(text string) bool {
	for range words.Tokens(text) {
		return true
	}
	return false
}

// CountWords counts the different words of text, less its stop words.
func CountWords(text string) int {
	stems := map[string]bool{}
	for token := range words.Tokens(text) {
		if word := string(token.Text); !words.IsStop(word) {
			stems[words.Stem(word)] = true
		}
	}
	return len(stems)
}

// Search is index.Search on the documents as they now are.
func (c *Catalog) Search(ctx context.Context, text string, limit int, factor func(*Entry) float64) (Found, error) {
	if err := c.Follow(ctx); err != nil {
		return Found{}, err
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	query := c.index.Parse(text)
	return Found{c.index.Search(query, limit, factor), query.Matcher(), query.Guesses, c.index.Rarity(1)}, nil
}

// Lookup returns a document's entry as of the last Follow, or nil.
func (c *Catalog) Lookup(path string) *Entry {
	c.mu.RLock()
	defer c.mu.RUnlock()
	entry, _ := c.index.Get(path)
	return entry
}

// Count returns how many documents there are.
func (c *Catalog) Count(ctx context.Context) (count int, err error) {
	if err := c.Follow(ctx); err != nil {
		return 0, err
	}
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.index.Texts(), nil
}

func snapshotPath(ctx context.Context) string { return filepath.Join(sdk.CacheDir(ctx), "index") }

// load starts from the snapshot, if there is a valid one. Its entries count only once the
// library's list of changes has confirmed them.
func (c *Catalog) load(ctx context.Context) {
	var loaded *index.Index[*Entry]
	file, err := os.Open(snapshotPath(ctx))
	if err == nil {
		defer file.Close()
		loaded, err = index.Load[*Entry](file, c.format())
	}
	if err != nil {
		loaded = index.New[*Entry]()
		if !errors.Is(err, fs.ErrNotExist) {
			sdk.Log(ctx).Info("the saved search index cannot be used, and is built again", "cause", err.Error())
		}
	}
	c.unconfirmed = map[string]bool{}
	for entry := range loaded.Values() {
		c.unconfirmed[entry.Path] = true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.index = loaded
}

// Save writes a snapshot, if enough has changed since the last that it would shorten a start.
func (c *Catalog) Save(ctx context.Context) error {
	if err := c.followLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.followLock.Release(1)
	if c.index == nil || c.unsaved <= c.index.Texts()/20 {
		return nil
	}
	// An earlier process may have been killed while it saved.
	leftovers, _ := filepath.Glob(filepath.Join(sdk.CacheDir(ctx), "new-*")) // the pattern is valid
	for _, path := range leftovers {
		_ = os.Remove(path) // a leftover is harmless
	}
	if err := os.MkdirAll(sdk.CacheDir(ctx), 0o700); err != nil {
		return err
	}
	file, err := os.CreateTemp(sdk.CacheDir(ctx), "new-*")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	buffered := bufio.NewWriterSize(file, 1<<16)
	if err := cmp.Or(c.index.Save(buffered, c.format()), buffered.Flush(), file.Close()); err != nil {
		return err
	}
	c.unsaved = 0
	return os.Rename(file.Name(), snapshotPath(ctx))
}

// Forget drops the words of texts that are gone, from memory and from the snapshot.
func (c *Catalog) Forget(ctx context.Context) error {
	if err := c.Follow(ctx); err != nil {
		return err
	}
	if err := c.followLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.followLock.Release(1)
	c.change(c.index.Compact)
	c.unsaved += c.index.Texts() + 1
	return os.RemoveAll(snapshotPath(ctx))
}
