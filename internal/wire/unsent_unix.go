//go:build linux || darwin

package wire

import (
	"net"

	"golang.org/x/sys/unix"
)

// limitUnsent keeps a link's backlog in its outbox, where credentials take turns and small frames go
// first. The kernel would otherwise queue megabytes in their order, which is seconds on a slow uplink.
func limitUnsent(conn net.Conn) {
	const maxUnsent = 128 << 10
	if records := RecordsOf(conn); records != nil {
		conn = records
	}
	if records, wrapped := conn.(*RecordConn); wrapped {
		conn = records.Conn
	}
	tcp, isTCP := conn.(*net.TCPConn)
	if !isTCP {
		return
	}
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // the link works without it
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsent)
		})
	}
}
