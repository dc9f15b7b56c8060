package pluginhost

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/nexusd/nexusd/internal/sysdir"
)

const (
	// A socket's path has about 100 bytes, of which go-plugin's folder and file take 38.
	maxSocketDir   = 60
	fallbackPrefix = "/tmp/nexusd-plugins-"
)

// socketDir holds the private folders of plugin processes. It is in the data
// directory. If that path is too long it is in /tmp, and a link in its default path
// remembers it for the start after a crash.
type socketDir struct {
	dataDir string // absolute

	mu       sync.Mutex
	fallback string
}

func openSocketDir(dataDir string) *socketDir {
	f := &socketDir{dataDir: dataDir}
	f.remove()
	return f
}

func (f *socketDir) defaultPath() string { return filepath.Join(f.dataDir, "run", "plugins") }

func (f *socketDir) path() (string, error) {
	defaultPath := f.defaultPath()
	if len(defaultPath) <= maxSocketDir {
		return defaultPath, os.MkdirAll(defaultPath, 0o700)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	// Cleaners of /tmp remove old folders, and then anyone could make one of that name.
	info, err := os.Lstat(f.fallback)
	if err == nil && info.IsDir() && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() {
		return f.fallback, nil
	}
	if f.fallback, err = os.MkdirTemp(filepath.Split(fallbackPrefix)); err != nil {
		return "", sysdir.ErrSocketPathTooLong(f.dataDir)
	}
	_ = os.Remove(defaultPath) // there may be none
	return f.fallback, os.Symlink(f.fallback, defaultPath)
}

// remove leaves what it cannot take away, which is only untidy.
func (f *socketDir) remove() {
	if dir, err := os.Readlink(f.defaultPath()); err == nil && strings.HasPrefix(filepath.Clean(dir), fallbackPrefix) {
		_ = os.RemoveAll(dir)
	}
	_ = os.RemoveAll(f.defaultPath())
}
