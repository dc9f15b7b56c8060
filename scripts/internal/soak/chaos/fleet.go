//go:build linux

package chaos

import (
	"cmp"
	"context"
	"os"
	"slices"

	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// fileSize is large enough for lanes.
const fileSize = 6 << 20

// host is a process with nodes, and the relay through which they reach the broker.
type host struct {
	name, transport string
	nodes           []string
	process         *proc.Process
	relay           *relay
}

type fleet struct {
	// nodeGroups have library nodes. commands are agentlink itself, with a share and a stdio server.
	nodeGroups, commands []*host
	// file is in the share.
	file []byte
}

func (f *fleet) hosts() []*host {
	return slices.Concat(f.nodeGroups, f.commands)
}

func (f *fleet) close() {
	for _, h := range f.hosts() {
		h.relay.close()
	}
}

func (s *soak) journalPath() string { return s.Env.Path("journal") }

func (s *soak) startFleet(ctx context.Context) (err error) {
	s.Env.Share = s.Env.Path("share")
	if s.fleet.file, err = stack.CreateShare(s.Env.Share, fileSize); err != nil {
		return err
	}
	overQUIC := max(s.Nodes/10, 2)
	for i, count := range []int{s.Nodes - overQUIC, overQUIC} {
		transport := []string{wire.TransportTCP, wire.TransportQUIC}[i]
		if err := cmp.Or(s.startCommand(ctx, transport), s.startNodeGroup(transport, count-1)); err != nil {
			return err
		}
	}
	return s.awaitFleet(ctx)
}

func (s *soak) addHost(to *[]*host, kind, transport string) (*host, error) {
	r, err := openRelay(s.Target().Address)
	if err != nil {
		return nil, err
	}
	h := &host{name: kind + "-" + transport, transport: transport, relay: r}
	*to = append(*to, h)
	return h, nil
}

func (s *soak) startNodeGroup(transport string, count int) error {
	h, err := s.addHost(&s.fleet.nodeGroups, "library", transport)
	if err != nil {
		return err
	}
	group := stack.NodeGroup{Name: h.name, Count: count, Transport: transport, Endpoint: h.relay.endpoint()}
	for i := range count {
		h.nodes = append(h.nodes, group.Node(i))
	}
	h.process, err = s.StartNodeGroup(nodeGroupRole, group, s.journalPath())
	return err
}

func (s *soak) startCommand(ctx context.Context, transport string) error {
	h, err := s.addHost(&s.fleet.commands, "agentlink", transport)
	if err != nil {
		return err
	}
	h.nodes = []string{h.name}
	h.process, err = s.StartAgentlink(ctx, h.name, h.relay.endpoint(),
		"--transport", transport, "--share", s.Env.Share, "--", os.Args[0], serverRole, h.name, s.journalPath())
	return err
}

// awaitFleet waits until every node is online over the transport that it prefers.
func (s *soak) awaitFleet(ctx context.Context) error {
	// QUIC is first, since its nodes count for TCP while they fall back.
	for _, transport := range []string{wire.TransportQUIC, wire.TransportTCP} {
		count := 0
		for _, h := range s.fleet.hosts() {
			if h.transport == transport {
				count += len(h.nodes)
			}
		}
		if err := s.AwaitLinks(ctx, transport, count); err != nil {
			return err
		}
	}
	return nil
}
