package pluginhost

import (
	"os"
	"syscall"
)

// No broker runs on Windows. These let its commands build there.

func childAttributes() *syscall.SysProcAttr { return nil }

func killGroup(leader *os.Process) error { return leader.Kill() }
