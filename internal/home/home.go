// Package home expands ~ where no shell has: after --share=, in a variable, and on Windows.
// It also explains why macOS refuses parts of the home folder.
package home

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
)

// Cut returns what follows a leading ~ that stands for the home folder.
func Cut(path string) (rest string, found bool) {
	if path == "~" || strings.HasPrefix(filepath.ToSlash(path), "~/") {
		return path[1:], true
	}
	return path, false
}

// Expand replaces a leading ~ with this user's home folder.
func Expand(path string) string {
	dir, err := os.UserHomeDir()
	if rest, found := Cut(path); found && err == nil {
		return filepath.Join(dir, rest)
	}
	return path
}

// Set makes dir the home folder of this process.
func Set(dir string) error { return os.Setenv(variable(runtime.GOOS), dir) }

// variable is the one that os.UserHomeDir reads.
func variable(system string) string {
	if system == "windows" {
		return "USERPROFILE"
	}
	return "HOME"
}

// ExplainDenial adds the remedy to an error that macOS's privacy controls have caused.
func ExplainDenial(err error) error { return explainDenial(runtime.GOOS, err) }

// A file's mode refuses with EACCES, and the privacy controls with EPERM.
func explainDenial(system string, err error) error {
	if system != "darwin" || !errors.Is(err, syscall.EPERM) {
		return err
	}
	return fmt.Errorf("%w; macOS keeps a service out of Documents, Desktop, Downloads and other drives until "+
		"agentlink has Full Disk Access, in System Settings under Privacy & Security", err)
}
