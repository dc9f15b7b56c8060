// Package private keeps files from other users: by their mode, or on Windows by their access list.
package private

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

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

// TempPrefix begins the name of a file that WriteJSON has not finished. A crash may leave one behind.
const TempPrefix = ".draft-"

// WriteJSON replaces a file that holds a secret, and makes its folder if need be.
func WriteJSON(path string, value any) error {
	dir := filepath.Dir(path)
	if err := MkdirAll(dir); err != nil {
		return err
	}
	temp, err := CreateTemp(dir, TempPrefix+"*")
	if err != nil {
		return err
	}
	defer temp.Discard()
	if err := json.NewEncoder(temp).Encode(value); err != nil {
		return err
	}
	defer atomicfile.SyncDir(dir) // the change is made even where this fails
	return temp.Commit(path)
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
