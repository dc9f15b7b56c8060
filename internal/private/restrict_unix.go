//go:build unix

package private

import (
	"cmp"
	"fmt"
	"os"
	"os/user"
	"strconv"
	"syscall"
)

func restrict(path string) error {
	info, err := os.Stat(path)
	if err != nil || info.Mode().Perm()&0o077 == 0 {
		return err
	}
	return os.Chmod(path, info.Mode().Perm()&^0o077)
}

// Chown makes a private file another user's, which only root may do.
func Chown(file *os.File, to *user.User) error {
	uid, uidErr := strconv.Atoi(to.Uid)
	gid, gidErr := strconv.Atoi(to.Gid)
	if err := cmp.Or(uidErr, gidErr); err != nil {
		return err
	}
	return file.Chown(uid, gid)
}

// OwnedByOther reports whether a private folder is known to belong to someone other than this user.
func OwnedByOther(dir string, who *user.User) bool {
	info, err := os.Stat(dir)
	return err == nil && who.Uid != "0" && who.Uid != fmt.Sprint(info.Sys().(*syscall.Stat_t).Uid)
}
