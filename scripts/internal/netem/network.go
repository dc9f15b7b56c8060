//go:build linux

// Package netem joins two network namespaces by a link that delays, limits and
// drops real packets. A proxy that ended TCP would hide congestion control.
package netem

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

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

	encoded, err := json.Marshal(config)
	if err != nil {
		return err
	}
	_, err = n.relay.Start(proc.Spec{
		Name: RelayRole, Argv: []string{os.Args[0], RelayRole, string(encoded)}, Enter: n.Edge.Enter,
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
