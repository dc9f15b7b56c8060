//go:build linux

package chaos

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/netem"
)

const (
	// A QUIC connection is cut only after so many packets, or its node would take the relay for a firewall and stay
	// with TCP.
	minPacketsBeforeCut = 48
	// flowIdleTimeout is how long a UDP flow is kept without a packet from its node.
	flowIdleTimeout = 3 * time.Second
)

// relay carries TCP and UDP from one port on loopback to the broker, and can cut what it carries.
type relay struct {
	broker  string
	tcp     net.Listener
	udp     *net.UDPConn
	workers sync.WaitGroup

	mu     sync.Mutex
	pipes  []*pipe
	flows  map[netip.AddrPort]*flow
	closed bool
}

// pipe is a TCP connection.
type pipe struct {
	node, broker net.Conn
	// silent keeps the broker from learning of a cut.
	silent atomic.Bool
}

// flow is a QUIC connection.
type flow struct {
	broker           net.Conn
	packets, lastUse atomic.Int64
	cut              atomic.Bool
}

func openRelay(broker string) (r *relay, err error) {
	r = &relay{broker: broker, flows: map[netip.AddrPort]*flow{}}
	if r.tcp, err = net.Listen("tcp", netem.Loopback+":0"); err != nil {
		return nil, err
	}
	if r.udp, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(r.tcp.Addr().(*net.TCPAddr).AddrPort())); err != nil {
		return nil, errors.Join(err, r.tcp.Close())
	}
	r.workers.Go(r.accept)
	r.workers.Go(r.forward)
	return r, nil
}

func (r *relay) endpoint() string { return "https://" + r.tcp.Addr().String() }

func closeAll(closers ...io.Closer) {
	for _, closer := range closers {
		_ = closer.Close() // it may be closed already
	}
}

func (r *relay) accept() {
	for {
		node, err := r.tcp.Accept()
		if err != nil {
			return
		}
		r.workers.Go(func() { r.proxyConn(node) })
	}
}

func (r *relay) proxyConn(node net.Conn) {
	defer node.Close()
	broker, err := net.Dial("tcp", r.broker)
	if err != nil {
		return
	}
	defer broker.Close()
	p := &pipe{node: node, broker: broker}
	r.mu.Lock()
	r.pipes = append(r.pipes, p)
	if r.closed {
		closeAll(node, broker)
	}
	r.mu.Unlock()
	r.workers.Go(func() {
		copyPlain(broker, node)
		if !p.silent.Load() {
			closeAll(broker)
		}
	})
	copyPlain(node, broker)
	if p.silent.Load() {
		copyPlain(io.Discard, broker)
	}
	r.mu.Lock()
	r.pipes = slices.DeleteFunc(r.pipes, func(other *pipe) bool { return other == p })
	r.mu.Unlock()
}

// copyPlain hides both ends' types from io.Copy, whose splice would cost four more descriptors for each link.
func copyPlain(to io.Writer, from io.Reader) {
	_, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from}) // either end may be cut
}

func (r *relay) forward() {
	packet := make([]byte, 64<<10)
	for {
		n, node, err := r.udp.ReadFromUDPAddrPort(packet)
		if err != nil {
			return
		}
		if f := r.flowOf(node); f != nil && !f.cut.Load() {
			_, _ = f.broker.Write(packet[:n]) // UDP may lose it
		}
	}
}

func (r *relay) flowOf(node netip.AddrPort) *flow {
	r.mu.Lock()
	defer r.mu.Unlock()
	f := r.flows[node]
	if f == nil {
		broker, err := net.Dial("udp", r.broker)
		if err != nil {
			return nil
		}
		f = &flow{broker: broker}
		r.flows[node] = f
		defer r.workers.Go(func() { r.forwardReplies(node, f) })
	}
	f.lastUse.Store(time.Now().UnixNano())
	return f
}

func (r *relay) forwardReplies(node netip.AddrPort, f *flow) {
	packet := make([]byte, 2<<10)
	for time.Since(time.Unix(0, f.lastUse.Load())) < flowIdleTimeout {
		_ = f.broker.SetReadDeadline(time.Now().Add(time.Second)) // Read reports it
		if n, err := f.broker.Read(packet); err == nil && !f.cut.Load() {
			f.packets.Add(1)
			_, _ = r.udp.WriteToUDPAddrPort(packet[:n], node) // UDP may lose it
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.flows, node)
	closeAll(f.broker)
}

// cutOdds are the chances that a connection is cut, and that the broker is not told of a TCP cut.
type cutOdds struct{ cut, silent float64 }

// cut ends connections, and returns how many. A QUIC one falls silent for both ends.
func (r *relay) cut(random *rand.Rand, chance cutOdds) (tcp, quic int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.pipes {
		if random.Float64() < chance.cut && !p.silent.Load() {
			p.silent.Store(random.Float64() < chance.silent)
			closeAll(p.node)
			tcp++
		}
	}
	for _, f := range r.flows {
		if random.Float64() < chance.cut && f.packets.Load() >= minPacketsBeforeCut && !f.cut.Swap(true) {
			quic++
		}
	}
	return tcp, quic
}

// closeConns ends every TCP connection at both ends.
func (r *relay) closeConns() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.pipes {
		closeAll(p.node, p.broker)
	}
}

func (r *relay) close() {
	r.mu.Lock()
	r.closed = true
	for _, f := range r.flows {
		f.lastUse.Store(0)
	}
	r.mu.Unlock()
	closeAll(r.tcp, r.udp)
	r.closeConns()
	r.workers.Wait()
}
