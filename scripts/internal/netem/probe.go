//go:build linux

package netem

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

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
