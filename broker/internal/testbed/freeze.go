package testbed

import (
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Freeze stops a process until it gets SIGCONT. It waits for that, since a process on a busy machine can still answer
// a request after the signal has been sent.
func Freeze(t *testing.T, pid int) {
	t.Helper()
	must.Do(syscall.Kill(pid, syscall.SIGSTOP))
	check.Eventually(t, "the process to stop", func() bool {
		states, err := exec.Command("ps", "-L", "-o", "state=", "-p", strconv.Itoa(pid)).Output()
		// Each thread is stopped, or its supervisor has been quick to kill it.
		return err != nil || strings.Trim(string(states), "TZ \n") == ""
	})
}
