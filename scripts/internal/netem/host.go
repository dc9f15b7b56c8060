//go:build linux

package netem

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nexusd/nexusd/scripts/internal/proc"
)

const (
	threadNamespace = "/proc/thread-self/ns/net"
	device          = "bench0"
	dialTimeout     = 10 * time.Second
)

// Host is one end of a Network.
type Host struct {
	IP string
	// namespace is nil for this machine's own. It has no name, so the kernel
	// removes it with its last user, however the benchmark ends.
	namespace *os.File
	tun       *os.File
}

// Enter runs do inside the host: sockets and processes that it makes stay there.
func (h *Host) Enter(do func() error) error {
	if h.namespace == nil {
		return do()
	}
	return inNamespace(func() error { return unix.Setns(int(h.namespace.Fd()), unix.CLONE_NEWNET) }, do)
}

// inNamespace runs do on a thread that move has put in another namespace.
func inNamespace(move, do func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	original, err := os.Open(threadNamespace)
	if err != nil {
		return err
	}
	defer original.Close()
	if err := move(); err != nil {
		return fmt.Errorf("cannot change the network namespace: %w", err)
	}
	err = do()
	if stuck := unix.Setns(int(original.Fd()), unix.CLONE_NEWNET); stuck != nil {
		panic(stuck) // any goroutine could get this thread next
	}
	return err
}

// Dial connects from the host to a numeric TCP address.
func (h *Host) Dial(address string) (conn net.Conn, err error) {
	err = h.Enter(func() error {
		conn, err = net.DialTimeout("tcp", address, dialTimeout)
		return err
	})
	return conn, err
}

func (h *Host) listen(ip string) (listener net.Listener, err error) {
	err = h.Enter(func() error {
		listener, err = net.Listen("tcp", net.JoinHostPort(ip, "0"))
		return err
	})
	return listener, err
}

// FreeAddress returns ip with a TCP port that nothing on the host uses.
func (h *Host) FreeAddress(ip string) (string, error) {
	listener, err := h.listen(ip)
	if err != nil {
		return "", err
	}
	return listener.Addr().String(), listener.Close()
}

// isolate gives the host a namespace whose only way out is a TUN device.
func (h *Host) isolate(ctx context.Context, peer *Host) error {
	return inNamespace(func() error { return unix.Unshare(unix.CLONE_NEWNET) }, func() (err error) {
		if h.namespace, err = os.Open(threadNamespace); err != nil {
			return err
		}
		if h.tun, err = openTUN(); err != nil {
			return err
		}
		for _, argv := range [][]string{
			{"ip", "link", "set", "lo", "up"},
			{"ip", "address", "add", h.IP, "peer", peer.IP, "dev", device},
			// The long device queue leaves all dropping to the relay.
			{"ip", "link", "set", device, "mtu", fmt.Sprint(mtu), "txqueuelen", "30000", "up"},
		} {
			if err := proc.Run(proc.Command(ctx, argv...)); err != nil {
				return err
			}
		}
		return nil
	})
}

func openTUN() (*os.File, error) {
	request, err := unix.NewIfreq(device)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("cannot open /dev/net/tun: %w", err)
	}
	tun := os.NewFile(uintptr(fd), device)
	return tun, unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
}
