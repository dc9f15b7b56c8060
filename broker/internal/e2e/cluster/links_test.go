//go:build cluster

package cluster

import (
	"context"
	"fmt"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// wiredCluster is brokers that reach each other through relays, and a node "n" that reaches them through another.
type wiredCluster struct {
	brokers []*testbed.Broker
	// peerPorts has the relay in front of each broker's port for the others.
	peerPorts []*testbed.Relay
	// databases has the relay between each broker and the database.
	databases []*testbed.Relay
	relay     *testbed.Relay
	node      *testbed.Node
}

// newWiredCluster links the node to the first broker.
func newWiredCluster(t *testing.T, count int, node agentlink.Config, changes ...func(*broker.Config)) *wiredCluster {
	w := &wiredCluster{}
	w.brokers = testbed.NewCluster(t, count, append(changes, func(c *broker.Config) {
		c.Cluster.PeerListen = strings.TrimPrefix(c.Cluster.PeerURL, "https://")
		relay := testbed.NewRelayTo(t, c.Cluster.PeerListen)
		c.Cluster.PeerURL, w.peerPorts = relay.URL, append(w.peerPorts, relay)
		database := must.Get(url.Parse(c.Cluster.DatabaseURL))
		relay = testbed.NewRelayTo(t, database.Host)
		database.Host = strings.TrimPrefix(relay.URL, "https://")
		c.Cluster.DatabaseURL, w.databases = database.String(), append(w.databases, relay)
	})...)
	w.relay = w.brokers[0].NewRelay()
	w.node = w.brokers[0].Pair("n", w.relayURL()).Connect(node)
	return w
}

func (w *wiredCluster) relayURL() string { return strings.Replace(w.relay.URL, "https", "http", 1) }

// moveTo cuts the node's link, and has its next go to a broker.
func (w *wiredCluster) moveTo(i int) {
	w.relay.Point(w.brokers[i].Config.Listen)
	w.relay.Cut()
}

// awaitFirstLink waits until a broker has welcomed the node.
func (w *wiredCluster) awaitFirstLink(i int) {
	b := w.brokers[i]
	check.Eventually(b.T, fmt.Sprint("a link to broker ", i), func() bool {
		return strings.Count(b.Log.String(), `"node linked"`) >= 1
	})
}

func TestCallsAndCancelsReachANodeThroughAnyBroker(t *testing.T) {
	t.Parallel()
	gate := mock.NewGate()
	w := newWiredCluster(t, 3, testbed.WithTools(mock.Echo, gate.Tool()))
	for _, b := range w.brokers {
		b.AwaitOnline("n", true)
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

// handNode is a node whose frames the test sends. Like the first release, it has no features.
type handNode struct {
	t     *testing.T
	token string
}

func (n handNode) hello(b *testbed.Broker, hello wire.Hello) (*wire.Conn, wire.Welcome, error) {
	server := wire.Server{Name: "hand", Status: wire.ServerReady, Tools: []mcp.Raw{mcp.Raw(mock.Definition("work"))}}
	hello.Version, hello.Manifest = wire.Version, mcp.Encode(wire.Manifest{Servers: []wire.Server{server}})
	conn := must.Get(b.DialLink(n.token))
	conn.Send(wire.Frame{Kind: wire.KindHello, Payload: mcp.Encode(hello)})
	welcome, err := wire.Expect[wire.Welcome](conn, wire.KindWelcome)
	return conn, welcome, err
}

func (n handNode) link(b *testbed.Broker, hello wire.Hello) (*wire.Conn, wire.Welcome) {
	conn, welcome, err := n.hello(b, hello)
	must.Do(err)
	return conn, welcome
}

// next returns the id of the next frame, which must be of this kind.
func (n handNode) next(conn *wire.Conn, kind wire.Kind) uint64 {
	n.t.Helper()
	frame := check.Receive(n.t, testbed.Async(func() wire.Frame { frame, _ := conn.Receive(); return frame }))
	check.Equal(n.t, "the next frame's kind", frame.Kind, kind)
	return frame.ID
}

func answer(conn *wire.Conn, id uint64, text string) {
	conn.Send(wire.Frame{Kind: wire.KindResult, ID: id, Payload: mcp.TextResult(text)})
}

func TestOneIdentityHasOneLinkInTheCluster(t *testing.T) {
	t.Parallel()
	w := newWiredCluster(t, 3, testbed.WithTools(mock.Echo))
	first, second, third := w.brokers[0], w.brokers[1], w.brokers[2]
	_, _, err := handNode{t, w.node.Token}.hello(second, wire.Hello{Boot: "a copy", Generation: 1})
	check.Equal(t, "a copy's refusal", fault.CodeOf(err), fault.DuplicateIdentity)
	for _, b := range w.brokers {
		check.Eventually(t, "the warning", func() bool {
			info := b.NodeInfo("n")
			return info.Online && strings.Contains(info.Warning, "DUPLICATE_IDENTITY")
		})
		check.Equal(t, "the original's answer", b.Call("echo", `{"node_id":"n"}`).Text(t), "{}")
	}

	n := handNode{t, first.Pair("hand", first.URL).Token}
	older, _ := n.link(first, wire.Hello{Boot: "boot", Generation: 2})
	_, _, err = n.hello(second, wire.Hello{Boot: "boot", Generation: 1})
	check.Equal(t, "a delayed hello is refused", err != nil, true)
	newer, _ := n.link(third, wire.Hello{Boot: "boot", Generation: 3})
	n.next(older, 0) // it has ended
	called := first.CallAsync("work", `{"node_id":"hand"}`)
	answer(newer, n.next(newer, wire.KindCall), "done")
	check.Equal(t, "the answer", check.Receive(t, called).Text(t), "done")

	newer.Goodbye(fault.New(fault.NodeOffline, "The node was stopped."))
	first.AwaitOnline("hand", false)
	check.Equal(t, "another version is refused",
		fault.CodeOf(testbed.SendHello(must.Get(second.DialLink(n.token)), wire.Version+1, 4)), fault.VersionMismatch)
	for _, b := range w.brokers {
		check.Eventually(t, "the warning", func() bool {
			return strings.Contains(b.NodeInfo("hand").Warning, "VERSION_MISMATCH")
		})
		b.Call("work", `{"node_id":"hand"}`).Fails(t, "NODE_OFFLINE")
	}
}

func TestANodeWithoutFeaturesKeepsItsCallsAndNoOtherCanAnswerThem(t *testing.T) {
	t.Parallel()
	w := newWiredCluster(t, 3, testbed.WithTools(mock.Echo))
	first, second, entry := w.brokers[0], w.brokers[1], w.brokers[2]
	n, other := handNode{t, first.Pair("hand", first.URL).Token}, handNode{t, first.Pair("other", first.URL).Token}
	conn, welcome := n.link(first, wire.Hello{Boot: "boot", Generation: 1})
	heldCall := entry.CallAsync("work", `{"node_id":"hand"}`)
	held := n.next(conn, wire.KindCall)
	lostCall := entry.CallAsync("work", `{"node_id":"hand"}`)
	lost := n.next(conn, wire.KindCall)

	forger, _ := other.link(first, wire.Hello{Boot: "b", Generation: 1, Epoch: welcome.Epoch, Held: []uint64{held}})
	answer(forger, held, "forged")
	check.Equal(t, "the call that the other node is told to forget", other.next(forger, wire.KindCancel), held)

	// So many ids make a welcome of several pieces, which no frame may overtake. They leave no place for the lost call.
	ids := []uint64{held}
	for i := range uint64(wire.MaxCalls) {
		ids = append(ids, (1<<43+i)<<20|99)
	}
	conn, welcome = n.link(second, wire.Hello{Boot: "boot", Generation: 2, Epoch: welcome.Epoch, Held: ids})
	check.Equal(t, "wanted calls", len(welcome.Wanted), len(ids))
	answer(conn, held, "held")
	check.Equal(t, "the answer", check.Receive(t, heldCall).Text(t), "held")
	check.Receive(t, lostCall).Fails(t, "NODE_BUSY")

	conn, _ = n.link(first, wire.Hello{Boot: "boot", Generation: 3, Epoch: welcome.Epoch})
	lostCall = entry.CallAsync("work", `{"node_id":"hand"}`)
	check.Equal(t, "ids rise", n.next(conn, wire.KindCall) > lost, true)
	conn, _ = n.link(second, wire.Hello{Boot: "boot", Generation: 4, Epoch: welcome.Epoch})
	answer(conn, n.next(conn, wire.KindCall), "sent again")
	check.Equal(t, "the answer", check.Receive(t, lostCall).Text(t), "sent again")
}

func TestANodesLimitHoldsForAllBrokersTogether(t *testing.T) {
	t.Parallel()
	gate := mock.NewGate()
	w := newWiredCluster(t, 3, testbed.WithTools(gate.Tool()), func(c *broker.Config) { c.Limits.NodeCalls = 2 })
	calls := []<-chan testbed.CallResult{w.brokers[1].StartGatedCall(gate), w.brokers[2].StartGatedCall(gate)}
	for _, b := range w.brokers {
		b.Call("wait", `{"node_id":"n"}`).Fails(t, "NODE_BUSY")
	}
	calls = append(calls, w.brokers[1].NamedToken("another").CallAsync("wait", `{"node_id":"n","mark":1}`))
	check.Receive(t, gate.Started)
	gate.Release()
	for _, called := range calls {
		check.Equal(t, "the answer", check.Receive(t, called).Text(t), `{"mark":1}`)
	}
}

func TestLargeResultsCrossBothWaysWithLittleMemory(t *testing.T) {
	t.Parallel()
	result := strings.Repeat("x", 700<<10)
	large := testbed.WithTools(countingTool(&sync.Map{}, func(string) string { return result }))
	w := newWiredCluster(t, 2, large, func(c *broker.Config) { c.Limits.Memory = 8 << 20 })
	w.brokers[1].NewNode("m", large)
	var callers sync.WaitGroup
	defer callers.Wait()
	for i := range 12 {
		callers.Go(func() {
			got := w.brokers[i%2].Call("count", fmt.Sprintf(`{"node_id":%q}`, []string{"m", "n"}[i%2]))
			if !got.Succeeded() || got.Result.Content[0].Text != result {
				t.Errorf("call %d: %.200s %v", i, got.Body, got.Err)
			}
		})
	}
}

func TestALinkMovesAndCallsGoOnWithoutTheDatabase(t *testing.T) {
	t.Parallel()
	gate := mock.NewGate()
	w := newWiredCluster(t, 3, testbed.WithTools(mock.Echo, gate.Tool()), func(c *broker.Config) {
		c.Timing.RecordAfter = time.Hour
	})
	entry := w.brokers[2]
	called := entry.StartGatedCall(gate)
	for _, database := range w.databases {
		database.Outage()
		defer database.Restore()
	}
	w.moveTo(1)
	w.awaitFirstLink(1)
	gate.Release()
	check.Equal(t, "the call from before", check.Receive(t, called).Text(t), `{"mark":1}`)
	check.Equal(t, "a new call", entry.Call("echo", `{"node_id":"n"}`).Text(t), "{}")
}
