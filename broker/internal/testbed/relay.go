package testbed

import (
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Relay is the network between a node and its broker: TCP and UDP on one port, which a test can break.
type Relay struct {
	URL    string
	target string
	// next, if set, gives the target of each TCP connection.
	next atomic.Pointer[func() string]
	tcp  net.Listener
	udp  *net.UDPConn
	// udpTargets, if set, get the sources of UDP packets in turn.
	udpTargets []string

	Down, TCPDown, UDPDown atomic.Bool
	// Rebinds has the UDP packets of a dead flow go on from another port, as after a change of network.
	Rebinds atomic.Bool
	// UDPAllowance, if set, is how many packets pass from each source.
	UDPAllowance atomic.Int32
	// Pause, a Duration, is how long each read of a TCP connection is held. That makes the path far and slow.
	Pause atomic.Int64
	// BytesUp and BytesDown count what has come over TCP from the node and from the broker.
	BytesUp, BytesDown atomic.Int64
	workers            sync.WaitGroup

	mu     sync.Mutex
	flows  []*Flow
	closed bool
}

// Flow is one TCP connection, or the UDP packets of one source.
type Flow struct {
	Conns []net.Conn
	Moved atomic.Int64 // bytes over TCP, both ways
	sent  int32        // UDP packets from the node
	Dead  atomic.Bool  // it swallows everything, without a word
	mute  atomic.Bool  // it swallows what the node sends
}

// NewRelay starts a relay to the broker. A node that pairs at its URL links through it.
func (b *Broker) NewRelay() *Relay {
	return NewRelayTo(b.T, b.URL[strings.Index(b.URL, "//")+2:])
}

// NewRelayTo starts a relay to any address.
func NewRelayTo(t *testing.T, target string) *Relay {
	r := &Relay{target: target}
	for r.udp == nil {
		r.tcp = must.Get(net.Listen("tcp", "127.0.0.1:0"))
		r.udp, _ = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(r.tcp.Addr().String())))
		if r.udp == nil {
			must.Do(r.tcp.Close())
		}
	}
	must.Do(r.udp.SetReadBuffer(4 << 20))
	r.URL = "https://" + r.tcp.Addr().String()
	r.workers.Go(r.relayTCP)
	r.workers.Go(r.relayUDP)
	t.Cleanup(func() {
		_ = r.tcp.Close()
		r.close()
	})
	return r
}

// newUDPBalancer gives each source of packets to the next target, until close.
func newUDPBalancer(address string, targets []string) *Relay {
	r := &Relay{udpTargets: targets}
	r.udp = must.Get(net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(address))))
	must.Do(r.udp.SetReadBuffer(4 << 20))
	r.workers.Go(r.relayUDP)
	return r
}

func (r *Relay) close() {
	r.mu.Lock()
	r.closed = true
	r.mu.Unlock()
	_ = r.udp.Close()
	r.Cut()
	r.workers.Wait()
}

func (r *Relay) add(conns ...net.Conn) *Flow {
	r.mu.Lock()
	defer r.mu.Unlock()
	f := &Flow{Conns: conns}
	r.flows = append(r.flows, f)
	if r.closed {
		f.Close()
	}
	return f
}

// Close closes both sides.
func (f *Flow) Close() {
	f.Dead.Store(true)
	for _, conn := range f.Conns {
		_ = conn.Close()
	}
}

// Each calls do for every flow.
func (r *Relay) Each(do func(*Flow)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, f := range r.flows {
		do(f)
	}
}

// Cut closes every connection, and forgets every UDP source.
func (r *Relay) Cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, f := range r.flows {
		f.Close()
	}
	r.flows = nil
}

// Freeze makes the open paths die silently. New ones work.
func (r *Relay) Freeze() { r.Each(func(f *Flow) { f.Dead.Store(true) }) }

// LiveFlows returns the paths that still pass data, oldest first.
func (r *Relay) LiveFlows() (flows []*Flow) {
	r.Each(func(f *Flow) {
		if !f.Dead.Load() {
			flows = append(flows, f)
		}
	})
	return flows
}

// MuteNode loses what the node sends on the open paths.
func (r *Relay) MuteNode() { r.Each(func(f *Flow) { f.mute.Store(true) }) }

// Outage cuts everything, and lets nothing through until restore.
func (r *Relay) Outage() {
	r.Down.Store(true)
	r.Cut()
}

// Point has new TCP connections go to these addresses, in turn.
func (r *Relay) Point(targets ...string) {
	var turn atomic.Uint32
	r.next.Store(new(func() string { return targets[int(turn.Add(1))%len(targets)] }))
}

// Restore ends an Outage.
func (r *Relay) Restore() { r.Down.Store(false) }

func (r *Relay) relayTCP() {
	for {
		fromNode, err := r.tcp.Accept()
		if err != nil {
			return
		}
		target := r.target
		if next := r.next.Load(); next != nil {
			target = (*next)()
		}
		toBroker, err := net.DialTimeout("tcp", target, time.Second)
		if err != nil {
			_ = fromNode.Close()
			continue
		}
		f := r.add(fromNode, toBroker)
		if r.Down.Load() || r.TCPDown.Load() {
			f.Close()
		}
		r.workers.Go(func() { f.pump(toBroker, slowed{fromNode, r, &r.BytesUp}, true) })
		r.workers.Go(func() { f.pump(fromNode, slowed{toBroker, r, &r.BytesDown}, false) })
	}
}

// slowed counts what is read, and holds it for the relay's Pause.
type slowed struct {
	net.Conn
	relay *Relay
	count *atomic.Int64
}

func (s slowed) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	s.count.Add(int64(n))
	time.Sleep(time.Duration(s.relay.Pause.Load()))
	return n, err
}

func (f *Flow) passes(fromNode bool) bool { return !f.Dead.Load() && (!fromNode || !f.mute.Load()) }

func (f *Flow) pump(to, from net.Conn, fromNode bool) {
	buffer := make([]byte, 32<<10)
	for {
		n, err := from.Read(buffer)
		if f.passes(fromNode) {
			f.Moved.Add(int64(n))
			_, _ = to.Write(buffer[:n])
			if err != nil {
				f.Close()
			}
		}
		if err != nil {
			return
		}
	}
}

func (r *Relay) udpPasses() bool { return !r.Down.Load() && !r.UDPDown.Load() }

func (r *Relay) relayUDP() {
	sources := map[netip.AddrPort]*Flow{}
	buffer := make([]byte, 2048)
	for {
		n, source, err := r.udp.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return
		}
		if !r.udpPasses() {
			continue
		}
		// Each QUIC handshake has a long header, and may come from a port that was used before.
		if f := sources[source]; f == nil || f.Dead.Load() && (buffer[0]&0x80 != 0 || r.Rebinds.Load()) {
			target := r.target
			if r.udpTargets != nil {
				target = r.udpTargets[len(sources)%len(r.udpTargets)]
			}
			f = r.add(must.Get(net.Dial("udp", target)))
			sources[source] = f
			r.workers.Go(func() { r.returnUDP(f, source) })
		}
		if f := sources[source]; f.passes(true) {
			_, _ = f.Conns[0].Write(buffer[:n])
			f.sent++
			if f.sent == r.UDPAllowance.Load() {
				f.mute.Store(true)
			}
		}
	}
}

func (r *Relay) returnUDP(f *Flow, source netip.AddrPort) {
	buffer := make([]byte, 2048)
	for !f.Dead.Load() {
		if n, err := f.Conns[0].Read(buffer); err == nil && f.passes(false) && r.udpPasses() {
			_, _ = r.udp.WriteToUDPAddrPort(buffer[:n], source)
		}
	}
}
