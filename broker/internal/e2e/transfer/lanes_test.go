package transfer

import (
	"net/http"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/internal/wire"
)

// quicNode is linked through a relay, and shares the file "f", which is too small for the lanes of a TCP link.
type quicNode struct {
	*testbed.Broker
	relay      *testbed.Relay
	share      folder
	data, link string
}

func newQUICNode(t *testing.T) quicNode {
	// No lane is ever found silent.
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.Silence = time.Hour })
	b.Transport = "quic"
	n := quicNode{Broker: b, relay: b.NewRelay(), data: random(1 << 20)}
	_, n.share = newWritableNode(b, n.relay.URL)
	n.share.write("f", n.data)
	n.link = b.Publish("f").URL
	return n
}

func (n quicNode) moveBothWays(name string) {
	n.T.Helper()
	n.Get(n.link).Equals(n.T, http.StatusOK, n.data)
	put(n.Client, uploadLink(n.Client, name), n.data).Contains(n.T, http.StatusCreated)
	n.share.holds(n.T, name, n.data)
}

func (n quicNode) overTCP() (bytes int) {
	n.relay.Each(func(f *testbed.Flow) { bytes += int(f.Moved.Load()) })
	return bytes
}

func TestAQUICNodesFilesTravelOverLanesAndOutliveAChangeOfAddress(t *testing.T) {
	t.Parallel()
	n := newQUICNode(t)
	check.Eventually(t, "a download over the lanes", func() bool {
		before := n.overTCP()
		n.Get(n.link).Equals(t, http.StatusOK, n.data)
		return n.overTCP()-before >= len(n.data) && len(n.relay.LiveFlows()) > wire.MaxLanes
	})
	before := n.overTCP()
	n.moveBothWays("first")
	check.Equal(t, "both ways used the lanes", n.overTCP()-before >= 2*len(n.data), true)
	check.Equal(t, "the link", n.NodeInfo("n").Transport, "quic")

	n.relay.Rebinds.Store(true)
	n.relay.Freeze()
	n.moveBothWays("second")
}

func TestAQUICNodesFilesTravelWithoutTCP(t *testing.T) {
	t.Parallel()
	n := newQUICNode(t)
	n.relay.TCPDown.Store(true)
	before := n.overTCP()
	n.moveBothWays("up")
	check.Equal(t, "less than a file over TCP", n.overTCP()-before < len(n.data)/16, true)
}
