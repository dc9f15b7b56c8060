package disk

import (
	"os"

	"golang.org/x/sys/unix"
)

// SyncsAll says whether SyncAll works, so that files need not be flushed one by one.
const SyncsAll = true

// SyncAll flushes the whole file system that a folder is on.
func SyncAll(dir *os.Root) error {
	file, err := dir.Open(".")
	if err != nil {
		return err
	}
	defer file.Close()
	return unix.Syncfs(int(file.Fd()))
}
