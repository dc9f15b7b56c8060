package pluginhost

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/nexusd/nexusd/broker/internal/transport/edge"
)

const (
	// A socket's path has about 100 bytes, of which go-plugin's folder and file take 38.
	maxSocketFolder = 60
	standInPrefix   = "/tmp/nexusd-plugins-"
)

// socketFolder holds the private folders of plugin processes. It is in the data
// directory. If that path is too long it is in /tmp, and a link in its usual place
// remembers it for the start after a crash.
type socketFolder struct {
	dataDir string

	mu      sync.Mutex
	standIn string
}

func openSocketFolder(dataDir string) *socketFolder {
	f := &socketFolder{dataDir: dataDir}
	f.remove()
	return f
}

func (f *socketFolder) usual() string { return filepath.Join(f.dataDir, "run", "plugins") }

func (f *socketFolder) path() (string, error) {
	usual, err := filepath.Abs(f.usual())
	if err != nil {
		return "", err
	}
	if len(usual) <= maxSocketFolder {
		return usual, os.MkdirAll(usual, 0o700)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	// Cleaners of /tmp remove old folders, and then anyone could make one of that name.
	if info, err := os.Lstat(f.standIn); err == nil && info.IsDir() && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() {
		return f.standIn, nil
	}
	if f.standIn, err = os.MkdirTemp(filepath.Split(standInPrefix)); err != nil {
		return "", edge.ErrSocketPathTooLong(f.dataDir)
	}
	_ = os.Remove(usual) // there may be none
	return f.standIn, os.Symlink(f.standIn, usual)
}

// remove leaves what it cannot take away, which is only untidy.
func (f *socketFolder) remove() {
	if dir, err := os.Readlink(f.usual()); err == nil && strings.HasPrefix(filepath.Clean(dir), standInPrefix) {
		_ = os.RemoveAll(dir)
	}
	_ = os.RemoveAll(f.usual())
}
