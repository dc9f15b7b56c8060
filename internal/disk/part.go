package disk

import (
	"cmp"
	"io/fs"
	"os"
	"runtime"
	"syscall"
	"time"
)

// OpenPart opens a private file that is being filled, or makes it.
// It starts afresh if the name is a link of either kind, through which another file would be written.
func OpenPart(dir *os.Root, name string) (*os.File, error) {
	if info, err := dir.Lstat(name); err == nil {
		if file := reopen(dir, name, info); file != nil {
			return file, nil
		}
		if err := dir.Remove(name); err != nil {
			return nil, err
		}
	}
	return dir.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
}

// reopen returns nil unless it has opened the regular file that info describes, and that has no other name.
func reopen(dir *os.Root, name string, info fs.FileInfo) *os.File {
	if !info.Mode().IsRegular() {
		return nil
	}
	file, err := dir.OpenFile(name, os.O_RDWR|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	if opened, err := file.Stat(); err != nil || !os.SameFile(info, opened) || !hasOneName(file) {
		_ = file.Close() // nothing was written
		return nil
	}
	return file
}

// SetMode may fail, as on a FAT memory stick, and then leaves the file private.
func SetMode(file *os.File, mode fs.FileMode) {
	if runtime.GOOS != "windows" { // where all that it could do is keep the file from being replaced
		_ = file.Chmod(mode.Perm())
	}
}

// SetModified may fail on a network drive, which is no reason to lose the file.
func SetModified(dir *os.Root, name string, modified time.Time) {
	if modified.IsZero() {
		modified = time.Now()
	}
	_ = dir.Chtimes(name, time.Time{}, modified)
}

// RenameNoReplace fails with fs.ErrExist if the new name is taken.
func RenameNoReplace(dir *os.Root, from, to string) error {
	if dir.Link(from, to) == nil {
		return dir.Remove(from)
	}
	// Either the name is taken, or the file system has no hard links. A placeholder takes the name, or fails.
	placeholder, err := dir.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err = cmp.Or(placeholder.Close(), dir.Rename(from, to)); err != nil {
		_ = dir.Remove(to) // err says more
	}
	return err
}

// SyncFolder makes a folder's names survive a power cut, on the systems that have a way to ask for that.
func SyncFolder(dir *os.Root) {
	if file, err := dir.Open("."); err == nil {
		_ = file.Sync()
		_ = file.Close()
	}
}

// NewFileMode returns the permissions that a new file gets in dir. The umask cannot be read without
// changing it for every thread, so this makes a file of that name for a moment.
func NewFileMode(dir *os.Root, name string) fs.FileMode {
	probe, err := dir.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return 0o600
	}
	info, err := probe.Stat()
	if cmp.Or(err, probe.Close(), dir.Remove(name)) != nil {
		return 0o600
	}
	return info.Mode()
}
