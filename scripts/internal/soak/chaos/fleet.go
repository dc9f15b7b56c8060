//go:build linux

package chaos

import (
	"cmp"
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"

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
	// Crowds have library nodes. Commands are agentlink itself, with a share and a stdio server.
	crowds, commands []*host
	// file is in the share.
	file []byte
}

func (f *fleet) hosts() []*host { return append(f.crowds[:len(f.crowds):len(f.crowds)], f.commands...) }

func (f *fleet) close() {
	for _, h := range f.hosts() {
		h.relay.close()
	}
}

func (s *soak) journalPath() string { return filepath.Join(s.Site.Dir, "journal") }

func (s *soak) startFleet(ctx context.Context) error {
	s.fleet.file = make([]byte, fileSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(s.fleet.file) // it never fails
	s.Site.Share = filepath.Join(s.Site.Dir, "share")
	if err := cmp.Or(os.Mkdir(s.Site.Share, 0o700), os.WriteFile(filepath.Join(s.Site.Share, stack.FileName), s.fleet.file, 0o600)); err != nil {
		return err
	}
	overQUIC := max(s.Nodes/10, 2)
	for i, count := range []int{s.Nodes - overQUIC, overQUIC} {
		transport := []string{wire.TransportTCP, wire.TransportQUIC}[i]
		if err := cmp.Or(s.startCommand(ctx, transport), s.startCrowd(transport, count-1)); err != nil {
			return err
		}
	}
	return s.awaitFleet(ctx)
}

func (s *soak) addHost(to *[]*host, kind, transport string) (*host, error) {
	r, err := openRelay(s.Broker.Target().Address)
	if err != nil {
		return nil, err
	}
	h := &host{name: kind + "-" + transport, transport: transport, relay: r}
	*to = append(*to, h)
	return h, nil
}

func (s *soak) startCrowd(transport string, count int) error {
	h, err := s.addHost(&s.fleet.crowds, "library", transport)
	if err != nil {
		return err
	}
	crowd := stack.Crowd{Name: h.name, Count: count, Transport: transport, Endpoint: h.relay.endpoint()}
	for i := range count {
		h.nodes = append(h.nodes, crowd.Node(i))
	}
	h.process, err = s.Broker.StartCrowd(crowdRole, crowd, s.journalPath())
	return err
}

func (s *soak) startCommand(ctx context.Context, transport string) error {
	h, err := s.addHost(&s.fleet.commands, "agentlink", transport)
	if err != nil {
		return err
	}
	h.nodes = []string{h.name}
	stateDir, programs := filepath.Join(s.Site.Dir, h.name), s.Site.Programs
	if err := s.Broker.Pair(ctx, h.name, stateDir, h.relay.endpoint()); err != nil {
		return err
	}
	h.process, err = s.Site.Start(proc.Spec{Name: h.name, Enter: s.Site.Network.Node.Enter, Argv: []string{
		programs.Agentlink, "run", "--state-dir", stateDir, "--transport", transport, "--share", s.Site.Share,
		"--", programs.Self, serverRole, h.name, s.journalPath(),
	}})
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
