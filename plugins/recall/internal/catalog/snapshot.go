package catalog

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/nexusd/nexusd/plugins/recall/internal/index"
	"github.com/nexusd/nexusd/sdk"
)

func snapshotPath(ctx context.Context) string { return filepath.Join(sdk.CacheDir(ctx), "index") }

// load starts from the snapshot, if there is a sound one. Nothing in it is
// believed until the library's list of changes has confirmed it.
func (c *Catalog) load(ctx context.Context) {
	loaded, err := readSnapshot(snapshotPath(ctx), c.format())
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

func readSnapshot(path, format string) (*index.Index[*Entry], error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return index.Load[*Entry](file, format)
}

// Save writes a snapshot, if enough has changed since the last that it would shorten a start.
func (c *Catalog) Save(ctx context.Context) error {
	if err := c.following.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.following.Release(1)
	if c.index == nil || c.unsaved <= c.index.Texts()/20 {
		return nil
	}
	// An earlier process may have been killed while it saved.
	leftovers, _ := filepath.Glob(filepath.Join(sdk.CacheDir(ctx), "new-*")) // the pattern is sound
	for _, path := range leftovers {
		_ = os.Remove(path) // it is only untidy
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
	if err := c.following.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.following.Release(1)
	c.change(c.index.Compact)
	c.unsaved += c.index.Texts()
	return os.RemoveAll(snapshotPath(ctx))
}
