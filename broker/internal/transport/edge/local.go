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
func ListenLocal(dataDir string) (listener net.Listener, err error) {
	// The folder keeps others out from the first moment, whatever the umask.
	dir := filepath.Join(dataDir, socketDir)
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil { //nolint:gosec // a folder
		return nil, err
	}
	err = withSocketPath(dataDir, func(path string) error {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		if listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: path}); err != nil {
			return err
		}
		if err := os.Chmod(path, 0o600); err != nil {
			return errors.Join(err, listener.Close())
		}
		return nil
	})
	return listener, err
}

// DialLocal connects to the owner's socket.
func DialLocal(ctx context.Context, dataDir string) (conn net.Conn, err error) {
	err = withSocketPath(dataDir, func(path string) error {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", path)
		return err
	})
	return conn, err
}

// withSocketPath reaches a socket whose path is too long through a short-lived link.
func withSocketPath(dataDir string, use func(path string) error) error {
	dir, err := filepath.Abs(filepath.Join(dataDir, socketDir))
	if err != nil {
		return err
	}
	if path := filepath.Join(dir, socketName); len(path) <= maxSocketPath {
		return use(path)
	}
	temp, err := os.MkdirTemp("/tmp", "nexusd")
	if err != nil {
		return sysdir.ErrSocketPathTooLong(dataDir)
	}
	defer os.RemoveAll(temp)
	if err := os.Symlink(dir, filepath.Join(temp, socketDir)); err != nil {
		return err
	}
	return use(filepath.Join(temp, socketDir, socketName))
}
