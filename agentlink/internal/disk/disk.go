// Package disk has the file operations that differ by operating system.
package disk

import (
	"errors"
	"slices"
)

// IsFull reports whether err means that a disk, a quota or a file system's largest file has no more room.
func IsFull(err error) bool {
	return slices.ContainsFunc(fullErrors, func(full error) bool { return errors.Is(err, full) })
}
