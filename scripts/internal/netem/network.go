//go:build linux

// Package netem joins two network namespaces by a link that delays, limits and
// drops real packets. A proxy that ended TCP would hide congestion control.
package netem

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

const (
	// Loopback is every host's address for itself.
	Loopback = "127.0.0.1"
	// RelayRole is the argument with which this program must call Relay.
	RelayRole = "relay"

	mtu = 1500
)

// Link describes both directions of a link. The zero Link is plain loopback.
type Link struct {
	RoundTrip time.Duration
	// BitsPerSecond counts IP packets; zero means no limit.
	BitsPerSecond float64
	// Queue is how much traffic may wait for the rate limit before the newest is dropped.
	Queue time.Duration
	// Loss is the share of packets dropped at random, each way.
	Loss float64
}

func (l Link) String() string {
	if l == (Link{}) {
		return "loopback"
	}
	text := fmt.Sprintf("%v round trip", l.RoundTrip)
	if l.BitsPerSecond > 0 {
		text += fmt.Sprintf(", %g Mbit/s, drop-tail queue of %.0f kB", l.BitsPerSecond/1e6,
			l.BitsPerSecond/8e3*l.Queue.Seconds())
	}
	if l.Loss > 0 {
		text += fmt.Sprintf(", %g%% loss each way", 100*l.Loss)
	}
	return text
}

// Network is the edge's host, the node's host and the link between them.
type Network struct {
	Edge, Node *Host
	relay      proc.Group
}

// Local returns the network in which both hosts are this machine.
func Local() *Network { return &Network{Edge: &Host{IP: Loopback}, Node: &Host{IP: Loopback}} }

// Open builds a network. seed decides which packets are lost.
func Open(ctx context.Context, link Link, seed uint64) (*Network, error) {
	if link == (Link{}) {
		return Local(), nil
	}
	n := &Network{Edge: &Host{IP: "10.213.0.1"}, Node: &Host{IP: "10.213.0.2"}}
	if err := n.join(ctx, relayConfig{link, seed}); err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

func (n *Network) join(ctx context.Context, config relayConfig) error {
	if err := cmp.Or(n.Edge.isolate(ctx, n.Node), n.Node.isolate(ctx, n.Edge)); err != nil {
		return err
	}
	_, err := n.relay.Start(proc.Spec{
		Name: RelayRole, Argv: []string{os.Args[0], RelayRole, string(mcp.Encode(config))}, Enter: n.Edge.Enter,
		Files: []*os.File{n.Edge.tun, n.Node.tun},
	})
	return err
}

// Close ends the relay and lets go of the namespaces.
func (n *Network) Close() {
	n.relay.Close()
	for _, file := range []*os.File{n.Edge.tun, n.Edge.namespace, n.Node.tun, n.Node.namespace} {
		_ = file.Close() // nil on loopback
	}
}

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

const (
	pings           = 11
	rampUp          = time.Second
	probeTimeout    = 20 * time.Second
	manyConnections = 8
)

// Capacity is what bare TCP gets from the node to the edge, in MB/s.
type Capacity struct {
	Link        string  `json:"link"`
	RoundTripMS float64 `json:"round_trip_ms"`
	// One connection is often held back by the kernel's largest send buffer.
	One float64 `json:"one_connection_mb_per_s"`
	// Many connections together show what the emulator carries.
	Many float64 `json:"many_connections_mb_per_s"`
	// RelayCores is the relay's load under Many; at 1 it is the bottleneck.
	RelayCores float64 `json:"relay_cores"`
}

// Probe measures a link's idle round trip, and then each rate for the given time.
func Probe(ctx context.Context, link Link, window time.Duration) (Capacity, error) {
	capacity := Capacity{Link: link.String()}
	n, err := Open(ctx, link, 0)
	if err != nil {
		return capacity, err
	}
	defer n.Close()
	ctx, cancel := context.WithTimeout(ctx, 2*window+probeTimeout)
	p := &probe{Network: n}
	defer p.flows.Wait()
	defer cancel()

	roundTrip, err := p.roundTrip(ctx)
	if err != nil {
		return capacity, err
	}
	capacity.RoundTripMS = roundTrip.Seconds() * 1e3
	if capacity.One, _, err = p.addFlows(ctx, 1, window); err != nil {
		return capacity, err
	}
	capacity.Many, capacity.RelayCores, err = p.addFlows(ctx, manyConnections-1, window)
	return capacity, err
}

type probe struct {
	*Network
	flows    sync.WaitGroup
	received atomic.Int64
}

func (p *probe) roundTrip(ctx context.Context) (time.Duration, error) {
	edge, node, err := p.connect(ctx)
	if err != nil {
		return 0, err
	}
	return load.MedianTime(pings, func() error { return errors.Join(passByte(edge, node), passByte(node, edge)) })
}

// addFlows starts transfers that last until ctx ends, and measures all that are running.
func (p *probe) addFlows(
	ctx context.Context, count int, window time.Duration,
) (mbPerSecond, relayCores float64, err error) {
	for range count {
		edge, node, err := p.connect(ctx)
		if err != nil {
			return 0, 0, err
		}
		p.flows.Go(func() { pump(node.Write, new(atomic.Int64)) })
		p.flows.Go(func() { pump(edge.Read, &p.received) })
	}
	if err := proc.Sleep(ctx, rampUp); err != nil {
		return 0, 0, err
	}
	cpu := p.relay.CPU()
	received := p.received.Load()
	start := time.Now()
	err = proc.Sleep(ctx, window)
	seconds := time.Since(start).Seconds()
	return float64(p.received.Load()-received) / 1e6 / seconds, (p.relay.CPU() - cpu).Seconds() / seconds, err
}

// connect returns both ends of a connection, which close when ctx ends.
func (n *Network) connect(ctx context.Context) (edge, node net.Conn, err error) {
	closeLater := func(c io.Closer) { context.AfterFunc(ctx, func() { _ = c.Close() }) }
	listener, err := n.Edge.listen(n.Edge.IP)
	if err != nil {
		return nil, nil, err
	}
	closeLater(listener)
	if node, err = n.Node.Dial(listener.Addr().String()); err != nil {
		return nil, nil, err
	}
	closeLater(node)
	if edge, err = listener.Accept(); err != nil {
		return nil, nil, err
	}
	closeLater(edge)
	return edge, node, nil
}

func passByte(from, to net.Conn) error {
	one := []byte{0}
	if _, err := from.Write(one); err != nil {
		return err
	}
	_, err := io.ReadFull(to, one)
	return err
}

// pump repeats a read or a write until its connection closes.
func pump(move func([]byte) (int, error), moved *atomic.Int64) {
	block := make([]byte, 256<<10)
	for err := error(nil); err == nil; {
		var n int
		n, err = move(block)
		moved.Add(int64(n))
	}
}
