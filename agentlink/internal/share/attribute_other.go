//go:build !windows && !darwin && !freebsd

package share

import "io/fs"

func hasHiddenAttribute(fs.FileInfo) bool { return false }
