//go:build linux

package stack

import (
	"context"
	"fmt"
	"net/url"
	"path/filepath"
	"time"
)

const (
	// linkTimeout covers a node that fell back to TCP and tries QUIC again.
	linkTimeout  = time.Minute
	fleetTimeout = 5 * time.Minute
)

// Nexusd is a broker with default settings, the node that is called, and any idle ones.
type Nexusd struct {
	*Broker
	transport string
	nodes     int
}

// StartNexusd starts a broker and one node that is linked over transport.
func (s *Env) StartNexusd(ctx context.Context, transport string, workload Workload) (*Nexusd, error) {
	broker, err := s.StartBroker(ctx)
	if err != nil {
		return nil, err
	}
	n := &Nexusd{Broker: broker, transport: transport, nodes: 1}
	if err := n.startNode(ctx, workload); err != nil {
		return nil, err
	}
	return n, n.awaitVerified(ctx)
}

func (n *Nexusd) startNode(ctx context.Context, workload Workload) error {
	s, stateDir := n.env, n.env.path("node")
	if n.transport == AgentDockTransport {
		var pairing pairing
		if err := n.Manage(ctx, &pairing, "pair"); err != nil {
			return err
		}
		return s.run(s.Network.Node, "the node", s.Programs.Self, agentDockRole, pairing.Endpoint, n.caFile(), pairing.Code,
			filepath.Join(s.Share, FileName))
	}
	if err := n.Pair(ctx, nodeName, stateDir, n.Endpoint()); err != nil {
		return err
	}

	argv := []string{s.Programs.Agentlink, "run", "--state-dir", stateDir, "--transport", n.transport}
	switch workload {
	case Library:
		argv = []string{s.Programs.Self, libraryNodeRole, stateDir, n.transport}
	case Stdio:
		argv = append(argv, "--", s.Programs.Self, stdioOriginRole)
	case Files:
		argv = append(argv, "--share", s.Share)
		fallthrough
	case HTTP:
		address, err := s.startOrigin(ctx)
		if err != nil {
			return err
		}
		if err := s.write("mcp.json", `{"mcpServers":{"origin":{"url":"http://`+address+`/mcp"}}}`); err != nil {
			return err
		}
		argv = append(argv, "--mcp-config", s.path("mcp.json"))
	}
	return s.run(s.Network.Node, "the node", argv...)
}

// FilePath implements Stack by publishing the file.
func (n *Nexusd) FilePath(ctx context.Context) (string, error) {
	callers, err := n.target.Connect(ctx, 1)
	if err != nil {
		return "", err
	}
	defer callers.Close()
	link, err := callers[0].Publish(FileName)
	if err != nil {
		return "", err
	}
	parsed, err := url.Parse(link)
	if err != nil {
		return "", err
	}
	return parsed.RequestURI(), nil
}

// census counts the nodes that are online, and those of them on the transport asked for.
func (n *Nexusd) countOnline(ctx context.Context) (online, onTransport int, err error) {
	var nodes []struct {
		Online    bool
		Transport string
	}
	err = n.Manage(ctx, &nodes, "node", "list")
	for _, node := range nodes {
		if node.Online {
			online++
			if node.Transport == n.transport {
				onTransport++
			}
		}
	}
	return online, onTransport, err
}

// Verify implements Stack. QUIC falls back to TCP, which must not pass for QUIC.
func (n *Nexusd) Verify(ctx context.Context) error {
	online, onTransport, err := n.countOnline(ctx)
	if err == nil && onTransport != n.nodes {
		err = fmt.Errorf("of %d nodes, %d are online and %d use %s", n.nodes, online, onTransport, n.transport)
	}
	return err
}

func (n *Nexusd) awaitVerified(ctx context.Context) error {
	if err := n.awaitLinks(ctx); err != nil {
		return err
	}
	return n.env.Await(ctx, "the nodes", linkTimeout, func() error { return n.Verify(ctx) })
}

// awaitLinks reads the log, since asking for a long node list would load the broker.
func (n *Nexusd) awaitLinks(ctx context.Context) error {
	timeout := min(linkTimeout+time.Duration(n.nodes)*50*time.Millisecond, fleetTimeout)
	return n.env.Await(ctx, "the nodes to link", timeout, func() error {
		if linked, _ := n.links.nodesLinked(); linked < n.nodes {
			return fmt.Errorf("%d of %d have", linked, n.nodes)
		}
		return nil
	})
}
