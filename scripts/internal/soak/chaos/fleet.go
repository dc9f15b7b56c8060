//go:build linux

package chaos

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/script"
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

func (f *fleet) hosts() []*host { return slices.Concat(f.nodeGroups, f.commands) }

func (f *fleet) close() {
	for _, h := range f.hosts() {
		h.relay.close()
	}
}

func (s *soak) journalPath() string { return s.Env.Path("journal") }

func (s *soak) startFleet(ctx context.Context, overQUIC int) error {
	if err := s.startHosts(ctx, overQUIC); err != nil {
		return err
	}
	return s.awaitFleet(ctx)
}

func (s *soak) startHosts(ctx context.Context, overQUIC int) (err error) {
	s.Env.Share = s.Env.Path("share")
	if s.fleet.file, err = stack.CreateShare(s.Env.Share, fileSize); err != nil {
		return err
	}
	for i, count := range []int{s.Nodes - overQUIC, overQUIC} {
		transport := []string{wire.TransportTCP, wire.TransportQUIC}[i]
		if err := cmp.Or(s.startCommand(ctx, transport), s.startNodeGroup(transport, count-1)); err != nil {
			return err
		}
	}
	return nil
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

const (
	nodeGroupRole = "soak-nodes"
	serverRole    = "soak-server"
)

// Roles returns the soak test's helper processes. The second argument of each is the journal's path.
func Roles() script.Roles {
	return script.Roles{
		nodeGroupRole: func(args []string) error {
			return withJournal(args[1], func(j journal) error { return stack.RunNodeGroup(args[0], j.tools) })
		},
		serverRole: func(args []string) error {
			return withJournal(args[1], func(j journal) error { return origin.ServeStdioInParallel(j.echo(args[0])) })
		},
	}
}

// journal has a line for each run of the tool: the call's mark, and the node.
type journal struct{ *os.File }

func withJournal(path string, use func(journal) error) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	return use(journal{file})
}

func (j journal) tools(node string) []agentlink.Tool { return stack.EchoTools(j.echo(node)) }

// echo returns the echo tool of a node, which first records the call and sleeps as long as it is asked to.
func (j journal) echo(node string) origin.ToolFunc {
	return func(arguments json.RawMessage) (json.RawMessage, error) {
		var call struct {
			Mark  string
			Sleep time.Duration
			// Padding asks for paddedText in place of the echo.
			Padding int
		}
		if err := json.Unmarshal(arguments, &call); err != nil {
			return nil, err
		}
		if _, err := fmt.Fprintln(j, call.Mark, node); err != nil {
			return nil, err
		}
		time.Sleep(call.Sleep)
		if call.Padding > 0 {
			return mcp.TextResult(paddedText(call.Mark, node, call.Padding)), nil
		}
		return origin.Echo(arguments)
	}
}

// paddedText is a result that only one call on one node has.
func paddedText(mark, node string, padding int) string {
	return mark + " " + node + strings.Repeat(".", padding)
}

// collectMarks returns where each mark has been left: on nodes, and in Recall's documents.
func (s *soak) collectMarks(ctx context.Context) (map[string][]string, error) {
	marks := map[string][]string{}
	journal, err := os.ReadFile(s.journalPath())
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(journal)) {
		mark, node, _ := strings.Cut(strings.TrimSpace(line), " ")
		marks[mark] = append(marks[mark], node)
	}
	for _, path := range s.ledger.targets(recallWrite) {
		result := s.Client(0).Call(ctx, "recall_read", fmt.Sprintf(`{"path":%q}`, path))
		if result.Code == fault.NotFound {
			continue
		}
		var read struct{ Recall struct{ Body string } }
		if err := cmp.Or(result.Err(), json.Unmarshal(result.Structured, &read)); err != nil {
			return nil, fmt.Errorf("cannot read %s back: %w", path, err)
		}
		for word := range strings.FieldsSeq(read.Recall.Body) {
			marks[word] = append(marks[word], path)
		}
	}
	return marks, nil
}
