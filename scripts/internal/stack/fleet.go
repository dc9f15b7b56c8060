//go:build linux

package stack

import (
	"context"
	"fmt"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// Grow pairs and links idle nodes, all in one process, until the broker has total. Call it once.
func (n *Nexusd) Grow(ctx context.Context, total int) error {
	_, err := n.StartNodeGroup(nodeGroupRole,
		NodeGroup{Name: "idle", Count: total - n.nodes, Transport: n.transport, Endpoint: n.Endpoint()})
	if err != nil {
		return err
	}
	n.nodes = total
	return n.awaitVerified(ctx)
}

// Memory reads the broker's resident memory.
func (n *Nexusd) Memory() (proc.Memory, error) { return n.Process.Memory() }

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
	n.env.Kill(n.Process)
	if err := proc.Sleep(ctx, outage); err != nil {
		return Recovery{}, err
	}
	started := time.Now()
	if err := n.Start(); err != nil {
		return Recovery{}, err
	}
	if err := n.awaitLinks(ctx); err != nil {
		return Recovery{}, err
	}
	_, last := n.links.nodesLinked()
	recovery := Recovery{Took: last.Sub(started), PeakLinks: n.links.peak(time.Second)}
	err := n.env.Await(ctx, "the node list to agree with the log", linkTimeout, func() error {
		online, onTransport, err := n.countOnline(ctx)
		recovery.FellBack = online - onTransport
		if err == nil && online != n.nodes {
			err = fmt.Errorf("%d of %d nodes are online", online, n.nodes)
		}
		return err
	})
	return recovery, err
}
