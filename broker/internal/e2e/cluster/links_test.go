//go:build cluster

package cluster

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

// wiredCluster is brokers that reach each other through relays, and a node "n" that reaches them through another.
type wiredCluster struct {
	brokers []*testbed.Broker
	// peerPorts has the relay in front of each broker's port for the others.
	peerPorts []*testbed.Relay
	door      *testbed.Relay
	node      *testbed.Node
}

// newWiredCluster links the node to the first broker.
func newWiredCluster(t *testing.T, count int, node agentlink.Config, changes ...func(*broker.Config)) *wiredCluster {
	w := &wiredCluster{}
	w.brokers = testbed.NewCluster(t, count, append(changes, func(c *broker.Config) {
		c.Cluster.PeerListen = strings.TrimPrefix(c.Cluster.PeerURL, "https://")
		relay := testbed.NewRelayTo(t, c.Cluster.PeerListen)
		c.Cluster.PeerURL, w.peerPorts = relay.URL, append(w.peerPorts, relay)
	})...)
	w.door = w.brokers[0].NewRelay()
	w.node = w.brokers[0].Pair("n", w.doorURL()).Connect(node)
	return w
}

func (w *wiredCluster) doorURL() string { return strings.Replace(w.door.URL, "https", "http", 1) }

// moveTo cuts the node's link, and has its next go to a broker.
func (w *wiredCluster) moveTo(i int) {
	w.door.Point(w.brokers[i].Config.Listen)
	w.door.Cut()
}

// awaitLinks waits until a broker has welcomed the node so many times.
func (w *wiredCluster) awaitLinks(i, count int) {
	b := w.brokers[i]
	check.Eventually(b.T, fmt.Sprint("link ", count, " to broker ", i), func() bool {
		return strings.Count(b.Log.String(), `"node linked"`) >= count
	})
}

func TestCallsAndCancelsReachANodeThroughAnyBroker(t *testing.T) {
	t.Parallel()
	gate := mock.NewGate()
	w := newWiredCluster(t, 3, testbed.WithTools(mock.Echo, gate.Tool()))
	for _, b := range w.brokers {
		check.Equal(t, "online", b.NodeInfo("n").Online, true)
		for _, size := range []int{1, 300 << 10} {
			text := `"a":"` + strings.Repeat("x", size) + `"}`
			check.Equal(t, "the echo is whole", b.Call("echo", `{"node_id":"n",`+text).Text(t) == "{"+text, true)
		}
		ctx, cancel := context.WithCancel(t.Context())
		called := testbed.Async(func() testbed.Response { return b.CallModern(ctx, "wait", `{"node_id":"n"}`) })
		check.Receive(t, gate.Started)
		cancel()
		check.Receive(t, gate.Cancelled)
		check.Receive(t, called)
		check.Contains(t, b.ManageNode("GET mcp", nil), "servers")
	}

	w.node.Stop()
	for _, b := range w.brokers {
		b.AwaitOnline("n", false)
		b.Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_OFFLINE")
	}
}
