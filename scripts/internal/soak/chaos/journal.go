//go:build linux

package chaos

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/script"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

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
			return withJournal(args[1], func(j journal) error { return origin.ServeStdio(j.echo(args[0])) })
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
		}
		if err := json.Unmarshal(arguments, &call); err != nil {
			return nil, err
		}
		if _, err := fmt.Fprintln(j, call.Mark, node); err != nil {
			return nil, err
		}
		time.Sleep(call.Sleep)
		return origin.Echo(arguments)
	}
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
