// Package private keeps files from other users: by their mode, or on Windows by
// their access list.
package private

import (
	"errors"
	"fmt"
	"os"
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

// CreateTemp is os.CreateTemp for a file that will hold a secret.
func CreateTemp(dir, pattern string) (*os.File, error) {
	file, err := os.CreateTemp(dir, pattern)
	if err != nil {
		return nil, err
	}
	if err := restrict(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close(), os.Remove(file.Name()))
	}
	return file, nil
}

// ReadFile reads a secret, and closes it to others again if it is a copy that
// lost its permissions on the way.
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
