//go:build linux

package stack

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/url"
	"path/filepath"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/bench/load"
	"github.com/nexusd/nexusd/scripts/internal/bench/proc"
)

const (
	// linkPatience covers a node that fell back to TCP and tries QUIC again.
	linkPatience  = time.Minute
	fleetPatience = 5 * time.Minute

	apiTokenVariable = "NEXUS_AUTH_TOKEN"
)

// Nexusd is a broker with default settings, the node that is called, and any idle ones.
type Nexusd struct {
	site      *Site
	transport string
	apiToken  string
	target    load.Target
	broker    *proc.Process
	links     *linkLog
	nodes     int
}

// StartNexusd starts a broker and one node that is linked over transport.
func (s *Site) StartNexusd(ctx context.Context, transport string, workload Workload) (*Nexusd, error) {
	address, err := s.Network.Edge.FreeAddress(s.Network.Edge.IP)
	if err != nil {
		return nil, err
	}
	n := &Nexusd{site: s, transport: transport, apiToken: rand.Text() + rand.Text(), target: s.target(address), nodes: 1}
	if err := n.startBroker(); err != nil {
		return nil, err
	}
	var created struct{ Token string }
	if err := s.Await(ctx, "the broker", startPatience, func() error { return n.manage(ctx, &created, "token", "create", "bench") }); err != nil {
		return nil, err
	}
	n.target.Token = created.Token
	if n.target.TLS, err = trusting(n.caFile()); err != nil {
		return nil, err
	}
	if err := n.startNode(ctx, workload); err != nil {
		return nil, err
	}
	return n, n.awaitVerified(ctx)
}

func (n *Nexusd) endpoint() string { return "https://" + n.target.Address }
func (n *Nexusd) dataDir() string  { return n.site.path("data") }
func (n *Nexusd) caFile() string   { return filepath.Join(n.dataDir(), "tls", "ca.pem") }

func (n *Nexusd) startBroker() (err error) {
	n.links = newLinkLog()
	n.broker, err = n.site.Start(proc.Spec{
		Name: "nexusd", Enter: n.site.Network.Edge.Enter, Env: []string{apiTokenVariable + "=" + n.apiToken}, Watch: n.links,
		Argv: []string{
			n.site.Programs.Nexusd, "serve", "--self-signed", "--data-dir", n.dataDir(), "--listen", n.target.Address, "--public-url", n.endpoint(),
		},
	})
	return err
}

// manage runs a nexusd command and decodes what it prints.
func (n *Nexusd) manage(ctx context.Context, into any, args ...string) error {
	return n.manageWithin(ctx, startPatience, into, args...)
}

func (n *Nexusd) manageWithin(ctx context.Context, patience time.Duration, into any, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	argv := append([]string{n.site.Programs.Nexusd, "--json", "--data-dir", n.dataDir()}, args...)
	out, err := proc.Output(proc.Command(ctx, argv...))
	if err != nil {
		return err
	}
	return json.Unmarshal(out, into)
}

func (n *Nexusd) startNode(ctx context.Context, workload Workload) error {
	s, stateDir := n.site, n.site.path("node")
	var ticket pairing
	if err := n.manage(ctx, &ticket, "pair"); err != nil {
		return err
	}
	if n.transport == DockTransport {
		return s.run(s.Network.Node, "the node", s.Programs.Self, dockRole, ticket.Endpoint, n.caFile(), ticket.Code, filepath.Join(s.Share, FileName))
	}
	pair := proc.Command(ctx, s.Programs.Agentlink, "pair", "--state-dir", stateDir, "--name", nodeName,
		"--endpoint", ticket.Endpoint, "--code", ticket.Code, "--ca-pin", ticket.CAPin)
	if err := s.Network.Node.Enter(func() error { _, err := proc.Output(pair); return err }); err != nil {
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

// Target implements Stack.
func (n *Nexusd) Target() load.Target { return n.target }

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
func (n *Nexusd) census(ctx context.Context) (online, onTransport int, err error) {
	var nodes []struct {
		Online    bool
		Transport string
	}
	err = n.manage(ctx, &nodes, "node", "list")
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
	online, onTransport, err := n.census(ctx)
	if err == nil && onTransport != n.nodes {
		err = fmt.Errorf("of %d nodes, %d are online and %d use %s", n.nodes, online, onTransport, n.transport)
	}
	return err
}

func (n *Nexusd) awaitVerified(ctx context.Context) error {
	if err := n.awaitLinks(ctx); err != nil {
		return err
	}
	return n.site.Await(ctx, "the nodes", linkPatience, func() error { return n.Verify(ctx) })
}

// awaitLinks reads the log, since asking for a long node list would load the broker.
func (n *Nexusd) awaitLinks(ctx context.Context) error {
	patience := min(linkPatience+time.Duration(n.nodes)*50*time.Millisecond, fleetPatience)
	return n.site.Await(ctx, "the nodes to link", patience, func() error {
		if linked, _ := n.links.nodesLinked(); linked < n.nodes {
			return fmt.Errorf("%d of %d have", linked, n.nodes)
		}
		return nil
	})
}
