package e2e

import (
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// relay is the network between a node and its broker: TCP and UDP on one port,
// which a test can break.
type relay struct {
	url    string
	target string
	tcp    net.Listener
	udp    *net.UDPConn

	down, udpDown atomic.Bool
	// udpAllowance, if set, is how many packets pass from each source.
	udpAllowance atomic.Int32
	workers      sync.WaitGroup

	mu     sync.Mutex
	paths  []*path
	closed bool
}

// path is one TCP connection, or the UDP packets of one source.
type path struct {
	conns []net.Conn
	sent  int32       // UDP packets from the node
	dead  atomic.Bool // it swallows everything, without a word
	mute  atomic.Bool // it swallows what the node sends
}

func (w *world) newRelay() *relay {
	r := &relay{target: w.url[strings.Index(w.url, "//")+2:]}
	for r.udp == nil {
		r.tcp = value(net.Listen("tcp", "127.0.0.1:0"))
		r.udp, _ = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(r.tcp.Addr().String())))
		if r.udp == nil {
			must(r.tcp.Close())
		}
	}
	must(r.udp.SetReadBuffer(4 << 20))
	r.url = "https://" + r.tcp.Addr().String()
	r.workers.Go(r.relayTCP)
	r.workers.Go(r.relayUDP)
	w.t.Cleanup(func() {
		r.mu.Lock()
		r.closed = true
		r.mu.Unlock()
		_, _ = r.tcp.Close(), r.udp.Close()
		r.cut()
		r.workers.Wait()
	})
	return r
}

func (r *relay) add(conns ...net.Conn) *path {
	r.mu.Lock()
	defer r.mu.Unlock()
	p := &path{conns: conns}
	r.paths = append(r.paths, p)
	if r.closed {
		p.close()
	}
	return p
}

func (p *path) close() {
	p.dead.Store(true)
	for _, conn := range p.conns {
		_ = conn.Close()
	}
}

func (r *relay) each(do func(*path)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.paths {
		do(p)
	}
}

// cut closes every connection, and forgets every UDP source.
func (r *relay) cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.paths {
		p.close()
	}
	r.paths = nil
}

// freeze makes the open paths die silently. New ones work.
func (r *relay) freeze() { r.each(func(p *path) { p.dead.Store(true) }) }

// live returns the paths that still pass data, oldest first.
func (r *relay) live() (paths []*path) {
	r.each(func(p *path) {
		if !p.dead.Load() {
			paths = append(paths, p)
		}
	})
	return paths
}

// muteNode loses what the node sends on the open paths.
func (r *relay) muteNode() { r.each(func(p *path) { p.mute.Store(true) }) }

// outage cuts everything, and lets nothing through until restore.
func (r *relay) outage() {
	r.down.Store(true)
	r.cut()
}

func (r *relay) restore() { r.down.Store(false) }

func (r *relay) relayTCP() {
	for {
		fromNode, err := r.tcp.Accept()
		if err != nil {
			return
		}
		toBroker, err := net.DialTimeout("tcp", r.target, time.Second)
		if err != nil {
			_ = fromNode.Close()
			continue
		}
		p := r.add(fromNode, toBroker)
		if r.down.Load() {
			p.close()
		}
		r.workers.Go(func() { p.pump(toBroker, fromNode, true) })
		r.workers.Go(func() { p.pump(fromNode, toBroker, false) })
	}
}

func (p *path) passes(fromNode bool) bool { return !p.dead.Load() && (!fromNode || !p.mute.Load()) }

func (p *path) pump(to, from net.Conn, fromNode bool) {
	buffer := make([]byte, 32<<10)
	for {
		n, err := from.Read(buffer)
		if p.passes(fromNode) {
			_, _ = to.Write(buffer[:n])
			if err != nil {
				p.close()
			}
		}
		if err != nil {
			return
		}
	}
}

func (r *relay) udpPasses() bool { return !r.down.Load() && !r.udpDown.Load() }

func (r *relay) relayUDP() {
	sources := map[netip.AddrPort]*path{}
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
		if p := sources[source]; p == nil || p.dead.Load() && buffer[0]&0x80 != 0 {
			p = r.add(value(net.Dial("udp", r.target)))
			sources[source] = p
			r.workers.Go(func() { r.returnUDP(p, source) })
		}
		if p := sources[source]; p.passes(true) {
			_, _ = p.conns[0].Write(buffer[:n])
			p.sent++
			if p.sent == r.udpAllowance.Load() {
				p.mute.Store(true)
			}
		}
	}
}

func (r *relay) returnUDP(p *path, source netip.AddrPort) {
	buffer := make([]byte, 2048)
	for !p.dead.Load() {
		if n, err := p.conns[0].Read(buffer); err == nil && p.passes(false) && r.udpPasses() {
			_, _ = r.udp.WriteToUDPAddrPort(buffer[:n], source)
		}
	}
}
