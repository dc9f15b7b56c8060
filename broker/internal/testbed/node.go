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

func (b *Broker) Pair(name, endpoint string) *Node {
	b.T.Helper()
	pairing := b.NewPairingCode()
	n := &Node{Broker: b, Log: check.NewTranscript(b.T, "node "+name), Config: agentlink.Config{StateDir: b.T.TempDir()}}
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

func (n *Node) Start(config agentlink.Config) *Node {
	config.StateDir = cmp.Or(config.StateDir, n.Config.StateDir)
	config.Transport, config.Log = n.Broker.Transport, zerolog.New(n.Log)
	n.Config = config
	n.Stop = RunUntilStopped(n.Broker.T, func(ctx context.Context) error { return agentlink.Run(ctx, config) })
	n.Broker.T.Cleanup(n.Stop)
	return n
}

func (n *Node) Connect(config agentlink.Config) *Node {
	n.Broker.T.Helper()
	n.Start(config)
	n.AwaitLink(cmp.Or(n.Broker.Transport, "tcp"))
	return n
}

func (n *Node) AwaitLink(transport string) {
	n.Broker.T.Helper()
	check.Eventually(n.Broker.T, n.Name+" online over "+transport, func() bool {
		info := n.Broker.NodeInfo(n.NodeID)
		return info.Online && info.Transport == transport
	})
}

func WithTools(tools ...agentlink.Tool) agentlink.Config { return agentlink.Config{Tools: tools} }

func (b *Broker) NewFullNode(config mcpconfig.Server) *Node {
	n := b.NewNode("n", WithServers(config))
	b.AwaitTools("agentdock_context ask chatter counts hold sample secret_tool")
	return n
}

func (c Client) AwaitCounts(want string) {
	c.T.Helper()
	check.Eventually(c.T, want, func() bool { return c.Call("counts", `{"node_id":"n"}`).Text(c.T) == want })
}

func WithServers(servers ...mcpconfig.Server) agentlink.Config {
	return agentlink.Config{Servers: servers}
}

func PairRequest(code, name string) string {
	return must.Encode(map[string]string{"code": code, "device_id": authn.NewID("device_"), "name": name})
}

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

func (n *Node) Restart(config agentlink.Config) {
	n.Stop()
	n.Broker.AwaitOnline("n", false)
	n.Connect(config)
}

func (b *Broker) StartGatedCall(g *mock.Gate) <-chan CallResult {
	called := b.CallAsync("wait", `{"node_id":"n","mark":1}`)
	check.Receive(b.T, g.Started)
	return called
}
