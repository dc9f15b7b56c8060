// Package directio reads and writes TCP connections on Linux without telling Go's scheduler of each system call.
//
// The scheduler must assume that a system call may block. So it wakes its monitor thread, and hands the processor to
// another thread if the call takes over 20 µs, as a write to a socket often does. A socket never blocks, and that work
// is a tenth of what a small call costs.
package directio

import "net"

// Listener wraps the connections that it accepts.
type Listener struct{ net.Listener }

// Accept implements net.Listener.
func (l Listener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return Wrap(conn), nil
}
