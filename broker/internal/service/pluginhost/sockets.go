package pluginhost

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/nexusd/nexusd/internal/sysdir"
)

const (
	// A socket's path has about 100 bytes, of which go-plugin's folder and file take 38.
	maxSocketDir   = 60
	fallbackPrefix = "/tmp/nexusd-plugins-"
)

func (h *Host) defaultSocketDir() string { return filepath.Join(h.opts.DataDir, "run", "plugins") }

// socketDir returns the directory for the private folders of plugin processes. It is in the data directory. If that
// path is too long it is in /tmp, and a link at its default path remembers it for the start after a crash.
func (h *Host) socketDir() (string, error) {
	defaultPath := h.defaultSocketDir()
	if len(defaultPath) <= maxSocketDir {
		return defaultPath, os.MkdirAll(defaultPath, 0o700)
	}
	h.socketsMu.Lock()
	defer h.socketsMu.Unlock()
	// Cleaners of /tmp remove old folders, and then anyone could make one of that name.
	info, err := os.Lstat(h.fallbackSockets)
	if err == nil && info.IsDir() && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() {
		return h.fallbackSockets, nil
	}
	if h.fallbackSockets, err = os.MkdirTemp(filepath.Split(fallbackPrefix)); err != nil {
		return "", sysdir.ErrSocketPathTooLong(h.opts.DataDir)
	}
	_ = os.Remove(defaultPath) // there may be none
	return h.fallbackSockets, os.Symlink(h.fallbackSockets, defaultPath)
}

// removeSockets leaves what it cannot take away, which is only untidy.
func (h *Host) removeSockets() {
	dir, err := os.Readlink(h.defaultSocketDir())
	if err == nil && strings.HasPrefix(filepath.Clean(dir), fallbackPrefix) {
		_ = os.RemoveAll(dir)
	}
	_ = os.RemoveAll(h.defaultSocketDir())
}
