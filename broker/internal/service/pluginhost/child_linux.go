package pluginhost

import "syscall"

// The signal also ends a plugin that is frozen, or that does not watch its stdin.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}
