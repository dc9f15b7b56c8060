//go:build unix

package service

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
)

// ForSystem reports whether this process installs a service of the system's, not of its user's.
func ForSystem() bool { return os.Geteuid() == 0 }

// NewManager returns the manager of this machine.
func NewManager() (Manager, error) {
	switch {
	case runtime.GOOS == "darwin" && ForSystem():
		return launchd{systemDomain, "/Library/LaunchDaemons"}, nil
	case runtime.GOOS == "darwin":
		home, err := os.UserHomeDir()
		return launchd{fmt.Sprint("gui/", os.Geteuid()), filepath.Join(home, "Library", "LaunchAgents")}, err
	case ForSystem():
		return systemd{system: true, unitDir: "/etc/systemd/system", packaged: "/lib/systemd/system/" + unitName}, nil
	}
	config, err := os.UserConfigDir()
	return systemd{unitDir: filepath.Join(config, "systemd", "user")}, err
}

// Definitions lists the files that may hold this user's service, or its settings.
func Definitions() []string {
	paths := []string{"/etc/default/" + name}
	switch manager, _ := NewManager(); manager := manager.(type) { // without a home there is no user's service
	case launchd:
		paths = append(paths, manager.path())
	case systemd:
		paths = append(paths, manager.path(), manager.path()+".d", manager.packaged)
	}
	return paths
}

// Host runs the service's work, and gives it the writer for its log.
func Host(ctx context.Context, work func(context.Context, io.Writer) error) error {
	return work(ctx, os.Stderr)
}
