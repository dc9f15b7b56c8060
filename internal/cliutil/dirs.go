package cliutil

import (
	"os"
	"path/filepath"
	"runtime"

	"github.com/nexusd/nexusd/internal/sysdir"
)

// DefaultDir is where a program keeps its state unless told otherwise, or "" for
// a user who has no home. For root it is the system service's folder, if there is
// one and root has none of its own, so that sudo is enough to reach the service.
func DefaultDir(program string) string {
	own, service := userDir(program), sysdir.Of(program)
	if _, err := os.Stat(own); err != nil && service.Reachable() {
		return service.Dir
	}
	return own
}

// UsualDirs are all the folders that DefaultDir may choose.
func UsualDirs(program string) []string { return []string{userDir(program), sysdir.Of(program).Dir} }

// LoginDir is where "nexusd login" keeps its credential, or "". It is not nexusd's DefaultDir, whose existence says
// that this machine has a broker.
func LoginDir() string { return userDir("nexusd-login") }

func userDir(program string) string {
	find := os.UserConfigDir
	if runtime.GOOS == "windows" {
		find = os.UserCacheDir // %LocalAppData%: %AppData% roams, and would take an identity to other machines
	}
	base, err := find()
	if err != nil {
		return ""
	}
	return filepath.Join(base, program)
}

// DirInHome is the default folder of another user, whose variables are not known.
func DirInHome(homeDir, program string) string {
	switch runtime.GOOS {
	case "windows":
		return filepath.Join(homeDir, "AppData", "Local", program)
	case "darwin":
		return filepath.Join(homeDir, "Library", "Application Support", program)
	}
	return filepath.Join(homeDir, ".config", program)
}
