//go:build unix

package upstream

import (
	"errors"
	"net"
	"syscall"
)

const canPeek = true

// stillOpen reports, without waiting, that the server has neither closed an idle connection nor written to it.
func stillOpen(conn *net.TCPConn) (open bool) {
	raw, err := conn.SyscallConn()
	return err == nil && raw.Control(func(fd uintptr) {
		var one [1]byte
		_, err := syscall.Read(int(fd), one[:])
		open = errors.Is(err, syscall.EAGAIN)
	}) == nil && open
}
