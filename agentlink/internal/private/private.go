// Package private keeps files from other users: by their mode, or on Windows by their access list.
package private

import (
	"fmt"
	"os"

	"github.com/nexusd/nexusd/internal/atomicfile"
)

// MkdirAll makes a folder that only this user can open. One that exists stays as
// it is, because it may hold more than our files.
func MkdirAll(dir string) error {
	if info, err := os.Stat(dir); err == nil && info.IsDir() {
		return nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return restrict(dir)
}

// CreateTemp is atomicfile.Create for a file that will hold a secret.
func CreateTemp(dir, pattern string) (atomicfile.File, error) {
	file, err := atomicfile.Create(dir, pattern)
	if err != nil {
		return file, err
	}
	if err = restrict(file.Name()); err != nil {
		file.Discard()
	}
	return file, err
}

// ReadFile reads a secret, and closes it to others again if it is a copy that lost its permissions on the way.
func ReadFile(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if err := restrict(path); err != nil {
		return nil, fmt.Errorf("other users can read %s: %w", path, err)
	}
	return data, nil
}
