// Package disk has the file operations with which both ends of a transfer make a file appear whole.
package disk

import (
	"errors"
	"slices"
)

// ErrFull is the failure of a write that was not tried, since it would not fit.
var ErrFull = errors.New("the disk is full")

// IsFull reports whether err means that a disk, a quota or a file system's largest file has no more room.
func IsFull(err error) bool {
	return errors.Is(err, ErrFull) ||
		slices.ContainsFunc(fullErrors, func(full error) bool { return errors.Is(err, full) })
}
