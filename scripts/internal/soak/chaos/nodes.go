//go:build linux

package chaos

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const nodeGroupRole, serverRole = "soak-nodes", "soak-server"

// Roles are what this program runs, until it is killed, when it is started again with one's name.
func Roles() map[string]func(args []string) error {
	return map[string]func([]string) error{
		nodeGroupRole: func(args []string) error {
			return withJournal(args[1], func(j journal) error { return stack.RunNodeGroup(args[0], j.tools) })
		},
		serverRole: func(args []string) error {
			return withJournal(args[1], func(j journal) error { return j.serveLines(args[0]) })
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

// order is what a call brings besides the text to echo.
type callArguments struct {
	Mark  string
	Sleep time.Duration
}

func (j journal) run(node string, o callArguments) error {
	_, err := fmt.Fprintln(j, o.Mark, node)
	time.Sleep(o.Sleep)
	return err
}

func (j journal) tools(node string) []agentlink.Tool {
	return []agentlink.Tool{{
		Name: origin.Tool, InputSchema: json.RawMessage(origin.Schema),
		Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
			var o callArguments
			if err := json.Unmarshal(call.Arguments, &o); err != nil {
				return nil, err
			}
			if err := j.run(node, o); err != nil {
				return nil, err
			}
			return origin.Echo(call.Arguments)
		},
	}}
}

func (j journal) serveLines(node string) error {
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		var message struct {
			Params struct{ Arguments *callArguments }
		}
		if json.Unmarshal(lines.Bytes(), &message) == nil && message.Params.Arguments != nil {
			if err := j.run(node, *message.Params.Arguments); err != nil {
				return err
			}
		}
		if err := origin.ServeLines(bytes.NewReader(lines.Bytes()), os.Stdout); err != nil {
			return err
		}
	}
	return lines.Err()
}
