package catalog

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
)

// listing has the entries of one moment by path, deleted ones too.
type listing struct {
	files, documents []*Entry
	// These are built on their first use. cameFrom has the paths that were moved to each path.
	named    func() map[Name][]*Entry
	cameFrom func() map[string][]string
	existing func() []string
}

func newListing(files []*Entry) *listing {
	slices.SortFunc(files, func(a, b *Entry) int { return strings.Compare(a.Path, b.Path) })
	isAttachment := func(e *Entry) bool { return !library.IsDocument(e.Path) }
	return listingOf(files, slices.DeleteFunc(slices.Clone(files), isAttachment))
}

func listingOf(files, documents []*Entry) *listing {
	return &listing{
		files:     files,
		documents: documents,
		existing:  sync.OnceValue(func() []string { return Paths(files, false) }),
		named:     sync.OnceValue(func() map[Name][]*Entry { return byName(files) }),
		cameFrom:  sync.OnceValue(func() map[string][]string { return byDestination(files) }),
	}
}

func (c *Catalog) list(ctx context.Context) (*listing, error) {
	if err := c.Follow(ctx); err != nil {
		return nil, err
	}
	return c.currentListing(), nil
}

func (c *Catalog) currentListing() *listing {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.listing == nil {
		c.listing = newListing(slices.Collect(c.index.Values()))
	} else if len(c.unlisted) > 0 {
		slices.Sort(c.unlisted)
		paths := slices.Compact(c.unlisted)
		files := c.relist(c.listing.files, paths)
		paths = slices.DeleteFunc(paths, func(path string) bool { return !library.IsDocument(path) })
		c.listing = listingOf(files, c.relist(c.listing.documents, paths))
	}
	c.unlisted = nil
	return c.listing
}

// relist copies entries, with those that the index now has for the paths. Both are sorted.
func (c *Catalog) relist(old []*Entry, paths []string) []*Entry {
	entries := make([]*Entry, 0, len(old)+len(paths))
	for _, path := range paths {
		at := From(old, path)
		entries, old = append(entries, old[:at]...), old[at:]
		if len(old) > 0 && old[0].Path == path {
			old = old[1:]
		}
		if e, ok := c.index.Get(path); ok {
			entries = append(entries, e)
		}
	}
	return append(entries, old...)
}

// AllPaths lists the files that are not deleted, in order. Do not change the slice.
func (c *Catalog) AllPaths(ctx context.Context) ([]string, error) {
	l, err := c.list(ctx)
	if err != nil {
		return nil, err
	}
	return l.existing(), nil
}

// Entries returns the documents at or below a path, by path, deleted ones too. Do not change the slice.
func (c *Catalog) Entries(ctx context.Context, prefix string) ([]*Entry, error) {
	l, err := c.list(ctx)
	if err != nil {
		return nil, err
	}
	return Below(l.documents, prefix), nil
}

// Files is Entries with the attachments.
func (c *Catalog) Files(ctx context.Context, prefix string) ([]*Entry, error) {
	l, err := c.list(ctx)
	if err != nil {
		return nil, err
	}
	return Below(l.files, prefix), nil
}

// Below narrows entries that are sorted by path to a file, or to what a folder holds.
func Below(sorted []*Entry, prefix string) []*Entry {
	if prefix == "" {
		return sorted
	}
	file := sorted[From(sorted, prefix):From(sorted, prefix+"\x00")]
	within := sorted[From(sorted, prefix+"/"):From(sorted, prefix+"0")] // 0 follows /
	if len(within) == 0 || len(file) > 0 && !file[0].Deleted() {
		return file
	}
	return within
}

// At returns the entry of a path among those that are sorted by path, or nil.
func At(sorted []*Entry, path string) *Entry {
	if at := From(sorted, path); at < len(sorted) && sorted[at].Path == path {
		return sorted[at]
	}
	return nil
}

// From returns the index of the first entry whose path is not before this one.
func From(sorted []*Entry, path string) int {
	at, _ := slices.BinarySearchFunc(sorted, path, func(e *Entry, path string) int {
		return strings.Compare(e.Path, path)
	})
	return at
}

// Paths lists those of the entries that are deleted, or of those that are not.
func Paths(entries []*Entry, deleted bool) (paths []string) {
	for _, entry := range entries {
		if entry.Deleted() == deleted {
			paths = append(paths, entry.Path)
		}
	}
	return paths
}
