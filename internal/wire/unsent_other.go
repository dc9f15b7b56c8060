//go:build !linux && !darwin

package wire

import "net"

// limitUnsent has no socket option to use here.
func limitUnsent(net.Conn) {}
