package store

import (
	"bytes"
	"cmp"
	"io"
	"os"
	"path/filepath"
)

// WriteFile writes one of the data directory's plain files, so that a crash
// leaves it whole or absent.
func WriteFile(path string, data []byte, mode os.FileMode) error {
	return WriteWhole(path, mode, Rename, func(file io.Writer) error {
		_, err := io.Copy(file, bytes.NewReader(data))
		return err
	})
}

// UnfinishedFiles matches the names of files that WriteWhole has not finished.
const UnfinishedFiles = ".new-*"

// WriteWhole lets write fill a hidden file, and once that is on disk has place give it its name.
func WriteWhole(path string, mode os.FileMode, place func(from, path string) error, write func(io.Writer) error) error {
	file, err := os.CreateTemp(filepath.Dir(path), UnfinishedFiles)
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	if err = write(file); err == nil && mode != 0o600 { // it has that mode, and a memory stick takes no other
		err = file.Chmod(mode)
	}
	if err != nil {
		return err
	}
	if err := cmp.Or(file.Sync(), file.Close()); err != nil {
		return err
	}
	return place(file.Name(), path)
}

// Rename returns when the new name is on disk.
func Rename(from, path string) error {
	if err := os.Rename(from, path); err != nil {
		return err
	}
	return syncDir(filepath.Dir(path))
}

// RenameNew is a Rename that fails with fs.ErrExist instead of replacing a file.
func RenameNew(from, path string) error {
	if os.Link(from, path) == nil {
		return cmp.Or(os.Remove(from), syncDir(filepath.Dir(path)))
	}
	// The name is taken, or the file system has no links.
	claim, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return cmp.Or(claim.Close(), Rename(from, path))
}

func syncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return cmp.Or(dir.Sync(), dir.Close())
}
