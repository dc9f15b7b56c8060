// Package home expands ~ where no shell has: after --share=, in a variable, and on Windows.
package home

import (
	"os"
	"path/filepath"
	"strings"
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
