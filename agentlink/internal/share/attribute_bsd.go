//go:build darwin || freebsd

package share

import (
	"io/fs"
	"syscall"
)

// hiddenFlag is UF_HIDDEN, which "chflags hidden" sets.
const hiddenFlag = 0x8000

func hasHiddenAttribute(info fs.FileInfo) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && stat.Flags&hiddenFlag != 0
}
