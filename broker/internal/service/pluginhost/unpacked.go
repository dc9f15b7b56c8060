package pluginhost

import (
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost/folder"
)

// unpackedDir has the folders that plugins run from, each under its archive's SHA-256. Every start of the broker
// empties it, so nothing in it needs to be flushed, repaired or backed up.
func (h *Host) unpackedDir() string { return filepath.Join(h.opts.DataDir, "run", "folders") }

// removeUnpacked empties unpackedDir. The enabled plugins that were there may take their space back even from the
// disk's reserve, or a restart on a nearly full disk would leave them down.
func (h *Host) removeUnpacked() error {
	entries, _ := os.ReadDir(h.unpackedDir()) // there may be none
	for _, entry := range entries {
		h.wasUnpacked = append(h.wasUnpacked, entry.Name())
	}
	return os.RemoveAll(h.unpackedDir())
}

// launcherOf unpacks an archive, unless an earlier process has needed it, and returns the path of its launcher.
func (h *Host) launcherOf(sha256 string, archive io.Reader) (string, error) {
	dir := filepath.Join(h.unpackedDir(), sha256)
	launcher := filepath.Join(dir, folder.Launcher)
	if _, err := os.Stat(launcher); err == nil {
		return launcher, nil
	}
	if err := os.MkdirAll(h.unpackedDir(), 0o700); err != nil {
		return "", err
	}
	staging, err := os.MkdirTemp(h.unpackedDir(), sha256+".") // sweepFiles knows whose it is
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(staging)
	priority := store.Ordinary
	if slices.Contains(h.wasUnpacked, sha256) {
		priority = store.Vital
	}
	limit := func(file io.Writer) io.Writer { return badger.LimitToPriority(file, h.opts.DataDir, priority) }
	if err := folder.Unpack(staging, archive, limit); err != nil {
		return "", err
	}
	h.unpackedMu.Lock()
	defer h.unpackedMu.Unlock()
	if _, err := os.Stat(launcher); err == nil { // a restart and the supervisor have both unpacked it
		return launcher, nil
	}
	if err := os.RemoveAll(dir); err != nil { // it has lost its launcher
		return "", err
	}
	return launcher, os.Rename(staging, dir)
}
