//go:build linux

package stack

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/proc"
)

const (
	// linkTimeout covers a node that fell back to TCP and tries QUIC again.
	linkTimeout  = time.Minute
	fleetTimeout = 5 * time.Minute
)

// Nexusd is a broker with default settings, the node that is called, and any idle ones.
type Nexusd struct {
	*Broker
	// Node is the agentlink command, in the workloads that run it.
	Node      *proc.Process
	transport string
	nodes     int
}

// StartNexusd starts a broker and one node that is linked over transport.
func (e *Env) StartNexusd(ctx context.Context, transport string, workload Workload) (*Nexusd, error) {
	broker, err := e.StartBroker(ctx)
	if err != nil {
		return nil, err
	}
	return broker.WithNode(ctx, transport, workload)
}

// WithNode starts one node that is linked to this broker over transport.
func (b *Broker) WithNode(ctx context.Context, transport string, workload Workload) (*Nexusd, error) {
	n := &Nexusd{Broker: b, transport: transport, nodes: 1}
	if err := n.startNode(ctx, workload); err != nil {
		return nil, err
	}
	return n, n.awaitVerified(ctx)
}

func (n *Nexusd) startNode(ctx context.Context, workload Workload) error {
	env := n.Env
	if n.transport == AgentDockTransport {
		var pairing pairingCode
		if err := n.Manage(ctx, &pairing, "pair"); err != nil {
			return err
		}
		return env.run(env.Network.Node, "the node",
			os.Args[0], agentDockRole, pairing.Endpoint, n.caFile, pairing.Code, filepath.Join(env.Share, FileName))
	}
	args := []string{"--transport", n.transport}
	switch workload {
	case Library:
		stateDir, err := n.pair(ctx, nodeName, n.Endpoint())
		if err != nil {
			return err
		}
		return env.run(env.Network.Node, "the node", os.Args[0], libraryNodeRole, stateDir, n.transport)
	case Stdio:
		args = append(args, "--", os.Args[0], stdioOriginRole)
	case Files:
		if err := os.Mkdir(env.Inbox(), 0o700); err != nil {
			return err
		}
		args = append(args, "--share", env.Share, "--share-write", env.Inbox())
		fallthrough
	case HTTP:
		address, err := env.startOrigin(ctx)
		if err != nil {
			return err
		}
		config, err := env.WriteMCPConfig(map[string]string{"origin": "http://" + address + "/mcp"})
		if err != nil {
			return err
		}
		args = append(args, "--mcp-config", config)
	}
	var err error
	n.Node, err = n.StartAgentlink(ctx, nodeName, n.Endpoint(), args...)
	return err
}

// FilePath implements Stack by publishing the file.
func (n *Nexusd) FilePath(ctx context.Context) (string, error) { return n.Publish(ctx, FileName) }

// Publish returns the path from which a shared file can be downloaded.
func (n *Nexusd) Publish(ctx context.Context, name string) (string, error) {
	result := n.Client(0).Publish(ctx, "file_publish", fmt.Sprintf(`{"node_id":%q,"path":%q}`, nodeName, name))
	return result.Text, result.Err()
}

// countOnline counts the nodes that are online, and those of them on the transport asked for.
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
	if err := n.awaitLoggedLinks(ctx); err != nil {
		return err
	}
	return n.Env.Await(ctx, "the nodes", linkTimeout, func() error { return n.Verify(ctx) })
}

// awaitLoggedLinks reads the log, since asking for a long node list would load the broker.
func (n *Nexusd) awaitLoggedLinks(ctx context.Context) error {
	timeout := min(linkTimeout+time.Duration(n.nodes)*50*time.Millisecond, fleetTimeout)
	return n.Env.Await(ctx, "the nodes to link", timeout, func() error {
		if linked, _ := n.links.nodesLinked(); linked < n.nodes {
			return fmt.Errorf("%d of %d have", linked, n.nodes)
		}
		return nil
	})
}

// Grow pairs and links idle nodes, all in one process, until the broker has total. Call it once.
func (n *Nexusd) Grow(ctx context.Context, total int) error {
	return n.GrowWith(ctx, total, nodeGroupRole)
}

// GrowWith is Grow for nodes that another role runs, with args as in StartNodeGroup.
func (n *Nexusd) GrowWith(ctx context.Context, total int, role string, args ...string) error {
	group := NodeGroup{Name: "idle", Count: total - n.nodes, Transport: n.transport, Endpoint: n.Endpoint()}
	if _, err := n.StartNodeGroup(role, group, args...); err != nil {
		return err
	}
	n.nodes = total
	return n.awaitVerified(ctx)
}

// Memory reads the broker's resident memory.
func (n *Nexusd) Memory() (proc.Memory, error) { return proc.MemoryOf(n.Process.PID()) }

// Recovery is how the nodes came back to a restarted broker.
type Recovery struct {
	// Took runs from the start of the new process to the last node's link.
	Took time.Duration
	// PeakLinks is the most links made within any one second.
	PeakLinks int
	// FellBack counts the nodes that came back over another transport.
	FellBack int
}

// Crash kills the broker, starts it again after outage, and waits for every node.
func (n *Nexusd) Crash(ctx context.Context, outage time.Duration) (Recovery, error) {
	n.Env.Kill(n.Process)
	if err := proc.Sleep(ctx, outage); err != nil {
		return Recovery{}, err
	}
	started := time.Now()
	if err := n.Start(); err != nil {
		return Recovery{}, err
	}
	if err := n.awaitLoggedLinks(ctx); err != nil {
		return Recovery{}, err
	}
	_, last := n.links.nodesLinked()
	recovery := Recovery{Took: last.Sub(started), PeakLinks: n.links.peak(time.Second)}
	err := n.Env.Await(ctx, "the node list to agree with the log", linkTimeout, func() error {
		online, onTransport, err := n.countOnline(ctx)
		recovery.FellBack = online - onTransport
		if err == nil && online != n.nodes {
			err = fmt.Errorf("%d of %d nodes are online", online, n.nodes)
		}
		return err
	})
	return recovery, err
}
