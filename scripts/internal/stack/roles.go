//go:build linux

package stack

import (
	"context"
	"encoding/json"
	"net/http"
	"os"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/origin"
)

const (
	httpOriginRole  = "http-origin"
	stdioOriginRole = "stdio-origin"
	libraryNodeRole = "library-node"
	nodeGroupRole   = "idle-nodes"
	agentDockRole   = "agentdock-node"
)

// Role returns what this program must run when it was started again with name
// as its first argument, or nil. A role runs until it is killed.
func Role(name string) func(args []string) error {
	return map[string]func([]string) error{
		netem.RelayRole: func(args []string) error { return netem.Relay(args[0]) },
		httpOriginRole:  func(args []string) error { return http.ListenAndServe(args[0], origin.Handler(args[1])) },
		stdioOriginRole: func([]string) error { return origin.ServeLines(os.Stdin, os.Stdout) },
		libraryNodeRole: func(args []string) error {
			return agentlink.Run(context.Background(),
				agentlink.Config{StateDir: args[0], Transport: args[1], Tools: echoTools(nodeName)})
		},
		nodeGroupRole: func(args []string) error { return RunNodeGroup(args[0], echoTools) },
		agentDockRole: runAgentDock,
	}[name]
}

func echoTools(string) []agentlink.Tool {
	return []agentlink.Tool{{
		Name: origin.Tool, InputSchema: json.RawMessage(origin.Schema),
		Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
			return origin.Echo(call.Arguments)
		},
	}}
}
