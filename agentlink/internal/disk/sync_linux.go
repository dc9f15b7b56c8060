package disk

import (
	"os"

	"golang.org/x/sys/unix"
)

// SyncsAll says whether SyncAll works, so that files need not be flushed one by one.
const SyncsAll = true

// SyncAll flushes the whole file system that a file is on.
func SyncAll(file *os.File) error { return unix.Syncfs(int(file.Fd())) }
