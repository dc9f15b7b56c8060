//go:build !linux

package sysdir

import "errors"

func owner(string) (uid, gid int, found bool) { return 0, 0, false }

func become(int, int) error { return errors.ErrUnsupported }
