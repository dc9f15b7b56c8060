//go:build linux

package netlab

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"time"
)

const (
	pings         = 11
	rampUp        = 1500 * time.Millisecond
	probePatience = 20 * time.Second
)

// Capacity is what one bare TCP connection gets from the node to the edge. A
// stack that comes close to it is limited by the link or its emulator.
type Capacity struct {
	Link        string  `json:"link"`
	RoundTripMS float64 `json:"round_trip_ms"`
	MBPerSecond float64 `json:"bare_tcp_mb_per_s"`
	RelayCores  float64 `json:"relay_cores"`
}

// Probe measures a link's idle round trip, and then its rate for the given time.
func Probe(ctx context.Context, link Link, window time.Duration) (Capacity, error) {
	capacity := Capacity{Link: link.String()}
	n, err := Open(ctx, link, 0)
	if err != nil {
		return capacity, err
	}
	defer n.Close()
	edge, node, err := n.connect(time.Now().Add(window + probePatience))
	if err != nil {
		return capacity, err
	}
	var sender sync.WaitGroup
	defer sender.Wait()
	hangUp := func() { _, _ = edge.Close(), node.Close() }
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()

	trips := make([]time.Duration, pings)
	for i := range trips {
		began := time.Now()
		if err := errors.Join(passByte(edge, node), passByte(node, edge)); err != nil {
			return capacity, err
		}
		trips[i] = time.Since(began)
	}
	slices.Sort(trips)
	capacity.RoundTripMS = trips[pings/2].Seconds() * 1e3

	sender.Go(func() { flood(node) })
	if _, err := drain(edge, rampUp); err != nil {
		return capacity, err
	}
	cpu := n.relay.CPU()
	received, err := drain(edge, window)
	capacity.MBPerSecond = float64(received) / 1e6 / window.Seconds()
	capacity.RelayCores = (n.relay.CPU() - cpu).Seconds() / window.Seconds()
	return capacity, err
}

func (n *Network) connect(deadline time.Time) (edge, node net.Conn, err error) {
	listener, err := n.Edge.listen(n.Edge.IP)
	if err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	defer time.AfterFunc(time.Until(deadline), func() { _ = listener.Close() }).Stop()
	if node, err = n.Node.Dial(listener.Addr().String()); err != nil {
		return nil, nil, err
	}
	if edge, err = listener.Accept(); err != nil {
		return nil, nil, errors.Join(err, node.Close())
	}
	return edge, node, errors.Join(edge.SetDeadline(deadline), node.SetDeadline(deadline))
}

func passByte(from, to net.Conn) error {
	one := []byte{0}
	if _, err := from.Write(one); err != nil {
		return err
	}
	_, err := io.ReadFull(to, one)
	return err
}

// flood writes until conn is closed or its deadline passes.
func flood(conn net.Conn) {
	block := make([]byte, 256<<10)
	for err := error(nil); err == nil; {
		_, err = conn.Write(block)
	}
}

func drain(conn net.Conn, window time.Duration) (received int, err error) {
	block := make([]byte, 256<<10)
	for err = conn.SetReadDeadline(time.Now().Add(window)); err == nil; {
		var n int
		n, err = conn.Read(block)
		received += n
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = nil
	}
	return received, err
}
