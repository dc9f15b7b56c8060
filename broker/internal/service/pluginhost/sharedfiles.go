package pluginhost

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/sharedfile"
)

// sharedDir has a cluster's programs in the store, under the names that they have in a data directory.
const sharedDir = programDirName + "/"

// shareFile puts a program where every broker finds it. Installing it again also repairs a damaged copy.
func (h *Host) shareFile(ctx context.Context, sha256 string) error {
	if h.opts.Cluster == nil {
		return nil
	}
	file, err := os.Open(filepath.Join(h.programDir(), sha256))
	if err != nil {
		return err
	}
	defer file.Close()
	return sharedfile.Write(ctx, h.opts.Store, sharedDir+sha256, programMode, file)
}

// fetchFile copies a program from the store into the data directory, under the SHA-256 that it turns out to have.
func (h *Host) fetchFile(sha256 string) error {
	h.caching.Lock()
	defer h.caching.Unlock()
	err := h.opts.Store.View(h.ctx, func(tx store.Tx) error {
		info, err := sharedfile.Stat(tx, sharedDir+sha256)
		if err != nil {
			return err
		}
		sum, err := h.storeFile(sharedfile.Open(tx, info))
		if err == nil && sum != sha256 {
			return errors.New("its file in the database does not have the SHA-256 that it was installed with; " +
				"install it again")
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		return errors.New("its file is missing from the database; install it again")
	}
	return err
}

// sweepShared deletes the programs that no record names, and that are not being deployed. It needs h.managing.
func (h *Host) sweepShared() error {
	term := h.term.Load()
	if h.opts.Cluster == nil || term == nil {
		return nil
	}
	return h.opts.Store.Update(*term, func(tx store.Tx) error {
		records, _, err := readRecords(tx)
		if err != nil {
			return err
		}
		var used []string
		for _, r := range records {
			used = append(used, r.SHA256)
		}
		for _, v := range h.deploying {
			used = append(used, v.sha256)
		}
		files, err := sharedfile.List(tx, sharedDir)
		for _, file := range files {
			if !slices.Contains(used, strings.TrimPrefix(file.Name, sharedDir)) {
				err = errors.Join(err, sharedfile.Delete(tx, file.Name))
			}
		}
		return err
	})
}

func (h *Host) tidyFiles() error {
	release, err := h.HoldFiles(h.ctx)
	if err != nil {
		return err
	}
	defer release()
	h.sweepFiles()
	// A cache may hold what has been deleted elsewhere since.
	stillRuns := func(p *plugin) bool {
		p.retire(nil)
		return len(p.draining) > 0
	}
	if leader := h.bulletin.Load().Leader; !h.leads() && h.opts.Cluster != nil && h.opts.Cluster.Has(leader) &&
		!h.ownsCaches() && !slices.ContainsFunc(h.sorted(), stillRuns) {
		return os.RemoveAll(h.cachesDir())
	}
	return h.sweepShared()
}

// cacheOwnerFile names the last member that led from this data directory. No plugin's name starts with a dot.
func (h *Host) cacheOwnerFile() string { return filepath.Join(h.cachesDir(), ".leader") }

func (h *Host) cacheOwner(member cluster.ID) string {
	return h.opts.Cluster.Epoch() + " " + member.String()
}

// ownsCaches reports whether the plugins last ran from this data directory.
func (h *Host) ownsCaches() bool {
	owner, _ := os.ReadFile(h.cacheOwnerFile()) // without it, they did not
	return string(owner) == h.cacheOwner(h.bulletin.Load().Leader)
}

// takeCaches empties the caches if the plugins have run elsewhere since, because they may count on seeing every write.
func (h *Host) takeCaches() error {
	if !h.ownsCaches() {
		if err := os.RemoveAll(h.cachesDir()); err != nil {
			return err
		}
	}
	// Without the file, the next start only empties them again.
	if os.MkdirAll(h.cachesDir(), 0o700) == nil {
		_ = os.WriteFile(h.cacheOwnerFile(), []byte(h.cacheOwner(h.opts.Cluster.Self())), 0o600)
	}
	return nil
}
