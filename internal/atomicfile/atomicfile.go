// Package atomicfile writes files that a crash leaves whole or absent: it fills a temporary file, flushes it to disk
// and renames it.
package atomicfile

import (
	"cmp"
	"io"
	"os"
	"path/filepath"
)

// TempPattern matches the temporary files of this package's Write functions, which a crash may leave behind.
const TempPattern = ".new-*"

// File is a temporary file that gets its name from Commit.
type File struct{ *os.File }

// Create is os.CreateTemp, so the file has mode 0600. The caller defers Discard.
func Create(dir, pattern string) (File, error) {
	file, err := os.CreateTemp(dir, pattern)
	return File{file}, err
}

// Commit flushes and closes the file, and renames it to path. The new name survives a power cut only after SyncDir.
func (f File) Commit(path string) error { return f.commit(path, os.Rename) }

func (f File) commit(path string, rename func(from, to string) error) error {
	if err := cmp.Or(f.Sync(), f.Close()); err != nil {
		return err
	}
	return rename(f.Name(), path)
}

// Discard removes the file, unless it has been committed.
func (f File) Discard() {
	_ = f.Close() // both fail after a commit
	_ = os.Remove(f.Name())
}

// WriteFile is Write for data in memory.
func WriteFile(path string, data []byte, mode os.FileMode) error {
	return Write(path, mode, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

// Write replaces path with what fill writes, and returns once both the content and the name are on disk.
func Write(path string, mode os.FileMode, fill func(io.Writer) error) error {
	return write(path, mode, fill, os.Rename)
}

// WriteNew is a Write that fails with fs.ErrExist instead of replacing a file.
func WriteNew(path string, mode os.FileMode, fill func(io.Writer) error) error {
	return write(path, mode, fill, renameNoReplace)
}

func write(path string, mode os.FileMode, fill func(io.Writer) error, rename func(from, to string) error) error {
	file, err := Create(filepath.Dir(path), TempPattern)
	if err != nil {
		return err
	}
	defer file.Discard()
	if err := fill(file); err != nil {
		return err
	}
	if mode != 0o600 { // the file has that mode already, and chmod fails on a FAT memory stick
		if err := file.Chmod(mode); err != nil {
			return err
		}
	}
	if err := file.commit(path, rename); err != nil {
		return err
	}
	return SyncDir(filepath.Dir(path))
}

func renameNoReplace(from, to string) error {
	if os.Link(from, to) == nil {
		return os.Remove(from)
	}
	// Either the name is taken, or the file system has no hard links.
	placeholder, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return cmp.Or(placeholder.Close(), os.Rename(from, to))
}

// SyncDir flushes a directory's entries to disk. It fails on Windows, and so do the Write functions.
func SyncDir(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return cmp.Or(dir.Sync(), dir.Close())
}
