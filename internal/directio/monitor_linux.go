package directio

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// maxUnmonitored is how long work that a read has started may run before it can be preempted.
const maxUnmonitored = 50 * time.Millisecond

// monitorDue is set while the scheduler's monitor knows of a timer within maxUnmonitored.
var monitorDue atomic.Bool

// alertMonitor is for when a socket has become ready. The monitor of an idle process sleeps until a system call or the
// next timer, which may be many seconds away. Until then it preempts nothing, so a busy tool would stall other calls.
func alertMonitor() {
	if monitorDue.Load() || monitorDue.Swap(true) {
		return
	}
	time.AfterFunc(maxUnmonitored, func() { monitorDue.Store(false) })
	_, _, _ = unix.Syscall(unix.SYS_GETPID, 0, 0, 0) // wakes it, to learn of that timer
}
