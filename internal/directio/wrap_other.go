//go:build !linux || race

package directio

import "net"

// Wrap returns conn. The race detector learns only from package syscall that a read follows its write.
func Wrap(conn net.Conn) net.Conn { return conn }
