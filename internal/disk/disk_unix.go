//go:build unix

package disk

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

var fullErrors = []error{unix.ENOSPC, unix.EDQUOT, unix.EFBIG}

// FreeSpace is how many more bytes this user can store in dir.
func FreeSpace(dir string) (uint64, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	if err == nil && stat.Blocks == 0 { // some network and FUSE drives give no figures
		err = unix.ENOTSUP
	}
	blockSize := max(uint64(stat.Bsize), 1)
	return min(stat.Bavail, math.MaxUint64/blockSize) * blockSize, err
}

// NoFollow is the flag with which os.OpenFile refuses a symbolic link.
const NoFollow = unix.O_NOFOLLOW

// Allocated is a file's size without its holes.
func Allocated(info fs.FileInfo) int64 { return info.Sys().(*syscall.Stat_t).Blocks * 512 }

// IsOwn reports whether a file belongs to this process's user.
func IsOwn(info fs.FileInfo) bool { return int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() }

// SameDevice reports whether two paths are on one file system.
func SameDevice(a, b string) bool {
	var first, second unix.Stat_t
	return unix.Stat(a, &first) == nil && unix.Stat(b, &second) == nil && first.Dev == second.Dev
}

// hasOneName reports whether a file has no other hard link.
func hasOneName(file *os.File) bool {
	var stat unix.Stat_t
	return unix.Fstat(int(file.Fd()), &stat) == nil && stat.Nlink <= 1
}

// keepOwner gives a file the owner and group of the one that it replaces, as far as this user may.
func keepOwner(file *os.File, old fs.FileInfo) {
	if stat, ok := old.Sys().(*syscall.Stat_t); ok && file.Chown(int(stat.Uid), int(stat.Gid)) != nil {
		_ = file.Chown(-1, int(stat.Gid))
	}
}

// Move renames an entry from one open folder into another. Both were opened through the root.
func Move(_ *os.Root, from, to *os.File, name string) error {
	return unix.Renameat(int(from.Fd()), name, int(to.Fd()), name)
}

// CheckWritable says why this process cannot make files in dir.
func CheckWritable(dir string) error { return unix.Access(dir, unix.W_OK|unix.X_OK) }

// TryLock reserves a file until it is closed, and reports false if another has. Some drives have no locks.
func TryLock(file *os.File) bool {
	return !errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK)
}
