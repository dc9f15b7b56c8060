package disk

import (
	"cmp"
	"errors"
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

// StagingName is the name of the folder, beside a part, in which its archive is unpacked.
func StagingName(part string) string { return part + "-staging" }

// RemovePart removes a part and its staging folder. It is no error if there is none.
func RemovePart(dir *os.Root, name string) error {
	return cmp.Or(dir.RemoveAll(StagingName(name)), dir.RemoveAll(name))
}

// Attributes are what a file keeps besides its content.
type Attributes struct {
	// Modified is now, if it is zero.
	Modified time.Time
	// Mode defaults to that of the file that is replaced, and then to that of any new file.
	Mode *fs.FileMode
}

// Target is the file that a part becomes, in the same folder.
type Target struct {
	Attributes
	Name string
	// Old is the file that has the name now, if there is one.
	Old       fs.FileInfo
	Overwrite bool
}

// CommitPart closes a part that has been flushed, and renames it. Without Overwrite it may fail with fs.ErrExist.
func CommitPart(dir *os.Root, name string, part *os.File, target Target) error {
	written, err := part.Stat()
	if err != nil {
		return err
	}
	if named, err := dir.Lstat(name); err != nil || !os.SameFile(named, written) {
		return errors.New("the bytes that had arrived were removed; start again")
	}
	if target.Old != nil {
		keepOwner(part, target.Old)
	}
	switch {
	case target.Mode != nil:
		SetMode(part, *target.Mode)
	case target.Old != nil:
		SetMode(part, target.Old.Mode())
	default:
		SetMode(part, newFileMode(dir, StagingName(name)))
	}
	if err := part.Close(); err != nil {
		return err
	}
	SetModified(dir, name, target.Modified)
	defer SyncFolder(dir)
	if target.Overwrite {
		return dir.Rename(name, target.Name)
	}
	return renameNoReplace(dir, name, target.Name)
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

// renameNoReplace fails with fs.ErrExist if the new name is taken.
func renameNoReplace(dir *os.Root, from, to string) error {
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

// newFileMode returns the permissions that a new file gets in dir. The umask cannot be read without
// changing it for every thread, so this makes a file of that name for a moment.
func newFileMode(dir *os.Root, name string) fs.FileMode {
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
