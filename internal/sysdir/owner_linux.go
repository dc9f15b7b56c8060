package sysdir

import (
	"cmp"
	"os"
	"syscall"
)

func owner(dir string) (uid, gid int, found bool) {
	info, err := os.Stat(dir)
	if err != nil || !info.IsDir() {
		return 0, 0, false
	}
	stat := info.Sys().(*syscall.Stat_t)
	return int(stat.Uid), int(stat.Gid), true
}

func become(uid, gid int) error {
	return cmp.Or(syscall.Setgroups(nil), syscall.Setgid(gid), syscall.Setuid(uid))
}
