package testbed

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Node is an agentlink in this process.
type Node struct {
	agentlink.Identity
	Broker *Broker
	Config agentlink.Config
	Log    *check.Transcript
	Stop   func()
}

// Pair pairs a node that reaches the broker at endpoint, such as b.URL or a Relay's. It is yet to start.
func (b *Broker) Pair(name, endpoint string) *Node {
	b.T.Helper()
	return b.PairWith(b.NewPairingCode(), name, endpoint)
}

// PairWith is Pair with a given code, such as a user's.
func (b *Broker) PairWith(pairing admin.Pairing, name, endpoint string) *Node {
	b.T.Helper()
	n := &Node{Broker: b, Log: check.NewTranscript(b.T,
		"node "+name), Config: agentlink.Config{StateDir: b.T.TempDir()}}
	n.Identity = must.Get(agentlink.Pair(context.Background(), agentlink.PairOptions{
		StateDir: n.Config.StateDir, Endpoint: endpoint, Code: pairing.Code, CAPin: pairing.CAPin, Name: name,
	}))
	return n
}

// NewNode pairs a node and returns when it is online.
func (b *Broker) NewNode(name string, config agentlink.Config) *Node {
	b.T.Helper()
	return b.Pair(name, b.URL).Connect(config)
}

// Start runs the node until Stop, or until the test ends.
func (n *Node) Start(config agentlink.Config) *Node {
	config.StateDir = cmp.Or(config.StateDir, n.Config.StateDir)
	config.Transport = n.Broker.Transport
	config.Log = zerolog.New(n.Log)
	n.Config = config
	n.Stop = RunUntilStopped(n.Broker.T, func(ctx context.Context) error { return agentlink.Run(ctx, config) })
	n.Broker.T.Cleanup(n.Stop)
	return n
}

// Connect is Start, and waits until the node is online.
func (n *Node) Connect(config agentlink.Config) *Node {
	n.Broker.T.Helper()
	n.Start(config)
	n.AwaitLink(cmp.Or(n.Broker.Transport, "tcp"))
	return n
}

// AwaitLink waits until the node is online over "tcp" or "quic".
func (n *Node) AwaitLink(transport string) {
	n.Broker.T.Helper()
	check.Eventually(n.Broker.T, n.Name+" online over "+transport, func() bool {
		info := n.Broker.NodeInfo(n.NodeID)
		return info.Online && info.Transport == transport
	})
}

// WithTools configures a node with tools of its own.
func WithTools(tools ...agentlink.Tool) agentlink.Config { return agentlink.Config{Tools: tools} }

// NewFullNode starts the node "n" with a server of mock.NewFullServer, and waits for its tools.
func (b *Broker) NewFullNode(config mcpconfig.Server) *Node {
	n := b.NewNode("n", WithServers(config))
	b.AwaitTools("agentdock_context ask chatter counts hold sample secret_tool")
	return n
}

// AwaitCounts waits until the tool "counts" of mock.NewFullServer on the node "n" returns want.
func (c Client) AwaitCounts(want string) {
	c.T.Helper()
	check.Eventually(c.T, want, func() bool { return c.Call("counts", `{"node_id":"n"}`).Text(c.T) == want })
}

// WithServers configures a node that attaches MCP servers.
func WithServers(servers ...mcpconfig.Server) agentlink.Config {
	return agentlink.Config{Servers: servers}
}

// PairRequest returns a body for POST /v1/nodes/pair.
func PairRequest(code, name string) string {
	return must.Encode(map[string]string{"code": code, "device_id": authn.NewID("device_"), "name": name})
}

// AwaitHangs waits until so many calls of mock.NewSDKServer's "hang" on the node "n" have started, and been cancelled.
func (b *Broker) AwaitHangs(started, cancelled int) {
	b.T.Helper()
	want := fmt.Sprint(started, cancelled)
	check.Eventually(b.T, "calls started and cancelled: "+want, func() bool {
		return b.Call("hangs", `{"node_id":"n"}`).Text(b.T) == want
	})
}

// ManageNode makes a request, such as "GET mcp", of the node "n".
func (b *Broker) ManageNode(request string, body any) string {
	b.T.Helper()
	var answer json.RawMessage
	method, path, _ := strings.Cut(request, " ")
	b.Manage(method, "/v1/nodes/n/"+path, body, &answer)
	return string(answer)
}

// Restart stops the node "n", and connects it again with another configuration.
func (n *Node) Restart(config agentlink.Config) {
	n.Stop()
	n.Broker.AwaitOnline("n", false)
	n.Connect(config)
}

// StartGatedCall calls the gate's tool on the node "n", and returns once the call waits there.
func (b *Broker) StartGatedCall(g *mock.Gate) <-chan CallResult {
	called := b.CallAsync("wait", `{"node_id":"n","mark":1}`)
	check.Receive(b.T, g.Started)
	return called
}
