package disk

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/windows"
)

var fullErrors = []error{
	windows.ERROR_DISK_FULL, windows.ERROR_HANDLE_DISK_FULL, windows.ERROR_DISK_QUOTA_EXCEEDED,
	windows.ERROR_FILE_TOO_LARGE,
}

// FreeSpace is how many more bytes this user can store in dir.
func FreeSpace(dir string) (free uint64, err error) {
	path, err := windows.UTF16PtrFromString(dir)
	if err == nil {
		err = windows.GetDiskFreeSpaceEx(path, &free, nil, nil)
	}
	return free, err
}

// NoFollow is no flag here, where making a link takes a privilege.
const NoFollow = 0

// Allocated is a file's size. Holes count here.
func Allocated(info fs.FileInfo) int64 { return info.Size() }

// IsOwn is always true here, where access lists decide.
func IsOwn(fs.FileInfo) bool { return true }

// SameDevice reports whether two absolute paths are on one drive.
func SameDevice(a, b string) bool {
	return strings.EqualFold(filepath.VolumeName(a), filepath.VolumeName(b))
}

// hasOneName reports whether a file has no other hard link.
func hasOneName(file *os.File) bool {
	var info windows.ByHandleFileInformation
	return windows.GetFileInformationByHandle(windows.Handle(file.Fd()), &info) == nil && info.NumberOfLinks <= 1
}

// keepOwner does nothing here, where a new file inherits its folder's rights.
func keepOwner(*os.File, fs.FileInfo) {}

// Move renames an entry from one open folder into another. Both were opened through the root.
func Move(root *os.Root, from, to *os.File, name string) error {
	source, sourceErr := filepath.Rel(root.Name(), filepath.Join(from.Name(), name))
	target, targetErr := filepath.Rel(root.Name(), filepath.Join(to.Name(), name))
	if err := cmp.Or(sourceErr, targetErr); err != nil {
		return err
	}
	return root.Rename(source, target)
}

// CheckWritable finds nothing here, where only a write would tell.
func CheckWritable(string) error { return nil }

// TryLock reserves a file until it is closed, and reports false if another has. Some drives have no locks.
func TryLock(file *os.File) bool {
	const flags = windows.LOCKFILE_EXCLUSIVE_LOCK | windows.LOCKFILE_FAIL_IMMEDIATELY
	err := windows.LockFileEx(windows.Handle(file.Fd()), flags, 0, 1, 0, &windows.Overlapped{})
	return !errors.Is(err, windows.ERROR_LOCK_VIOLATION)
}
