package directio

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// maxWrite keeps a system call that the scheduler does not know of to a few microseconds. Reads need no bound, since
// they only copy.
const maxWrite = 32 << 10

// conn has the deadlines, Close and poller of its TCPConn.
type conn struct {
	*net.TCPConn
	raw     syscall.RawConn
	in, out direction
}

// direction is the one read, or the one write, that is running.
type direction struct {
	mu     sync.Mutex
	trap   uintptr
	try    func(fd uintptr) bool // tryOnce, bound once so that a call allocates nothing
	buffer []byte
	done   int
	errno  syscall.Errno
}

func wrap(original net.Conn) net.Conn {
	tcp, isTCP := original.(*net.TCPConn)
	if !isTCP {
		return original
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return original
	}
	c := &conn{TCPConn: tcp, raw: raw, in: direction{trap: unix.SYS_RECVFROM}, out: direction{trap: unix.SYS_SENDTO}}
	c.in.try, c.out.try = c.in.tryOnce, c.out.tryOnce
	return c
}

// tryOnce reports false if the socket is not ready. Go's sockets never block, so no signal can interrupt it.
func (d *direction) tryOnce(fd uintptr) bool {
	start := unsafe.Pointer(&d.buffer[0]) //nolint:gosec // as package syscall does
	n, _, errno := unix.RawSyscall6(d.trap, fd, uintptr(start), uintptr(len(d.buffer)), 0, 0, 0)
	d.done, d.errno = int(n), errno
	return errno != unix.EAGAIN
}

// run moves some of p, and fails as package net does. The caller holds d.mu.
func (c *conn) run(d *direction, op string, await func(func(uintptr) bool) error, p []byte) (int, error) {
	d.buffer = p
	err := await(d.try)
	d.buffer = nil
	alertMonitor()
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		failure.Op = op
	}
	switch {
	case err != nil:
		return 0, err
	case d.errno != 0:
		return 0, &net.OpError{
			Op: op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: os.NewSyscallError(op, d.errno),
		}
	}
	return d.done, nil
}

func (c *conn) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return c.TCPConn.Read(p)
	}
	c.in.mu.Lock()
	defer c.in.mu.Unlock()
	n, err := c.run(&c.in, "read", c.raw.Read, p)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (c *conn) Write(p []byte) (written int, err error) {
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	if len(p) == 0 || len(p) > maxWrite {
		return c.TCPConn.Write(p)
	}
	for written < len(p) && err == nil {
		var n int
		n, err = c.run(&c.out, "write", c.raw.Write, p[written:])
		written += n
	}
	return written, err
}
