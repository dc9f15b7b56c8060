//go:build !linux

package disk

import "os"

// SyncsAll says whether SyncAll works, so that files need not be flushed one by one.
const SyncsAll = false

// SyncAll does nothing here.
func SyncAll(*os.Root) error { return nil }
