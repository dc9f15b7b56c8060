//go:build linux && !race

package directio

import "net"

// Wrap returns a connection that behaves as conn does. For a TCP connection it is also a syscall.Conn.
func Wrap(conn net.Conn) net.Conn { return wrap(conn) }
