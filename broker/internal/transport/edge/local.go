package edge

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"github.com/nexusd/nexusd/internal/sysdir"
)

const (
	socketDir  = "run"
	socketName = "nexusd.sock"
	// maxSocketPath is what macOS allows; Linux allows a little more.
	maxSocketPath = 100
)

// ListenLocal opens the owner's socket. The caller must hold the data directory's
// lock, so that a socket found there is a dead broker's.
func ListenLocal(dataDir string) (net.Listener, error) {
	// The folder keeps others out from the first moment, whatever the umask.
	dir := filepath.Join(dataDir, socketDir)
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil { //nolint:gosec // a folder
		return nil, err
	}
	return withSocketPath(dataDir, func(path string) (net.Listener, error) {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
		if err != nil {
			return nil, err
		}
		if err := os.Chmod(path, 0o600); err != nil {
			return nil, errors.Join(err, listener.Close())
		}
		return listener, nil
	})
}

// DialLocal connects to the owner's socket.
func DialLocal(ctx context.Context, dataDir string) (net.Conn, error) {
	dial := func(path string) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", path) }
	return withSocketPath(dataDir, dial)
}

// withSocketPath reaches a socket whose path is too long through a short-lived link.
func withSocketPath[T any](dataDir string, open func(path string) (T, error)) (none T, err error) {
	dir, err := filepath.Abs(filepath.Join(dataDir, socketDir))
	if err != nil {
		return none, err
	}
	if path := filepath.Join(dir, socketName); len(path) <= maxSocketPath {
		return open(path)
	}
	temp, err := os.MkdirTemp("/tmp", "nexusd")
	if err != nil {
		return none, sysdir.ErrSocketPathTooLong(dataDir)
	}
	defer os.RemoveAll(temp)
	if err := os.Symlink(dir, filepath.Join(temp, socketDir)); err != nil {
		return none, err
	}
	return open(filepath.Join(temp, socketDir, socketName))
}
