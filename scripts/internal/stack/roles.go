//go:build linux

package stack

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"sync"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

const (
	httpOriginRole  = "http-origin"
	stdioOriginRole = "stdio-origin"
	libraryNodeRole = "library-node"
	nodeGroupRole   = "idle-nodes"
	agentDockRole   = "agentdock-node"
)

// Roles returns the helper processes of the stacks.
func Roles() script.Roles {
	tools := func(string) []agentlink.Tool { return EchoTools(origin.Echo) }
	return script.Roles{
		netem.RelayRole: func(args []string) error { return netem.Relay(args[0]) },
		httpOriginRole:  func(args []string) error { return http.ListenAndServe(args[0], origin.Handler(args[1])) },
		stdioOriginRole: func([]string) error { return origin.ServeStdio(origin.Echo) },
		libraryNodeRole: func(args []string) error {
			node := agentlink.Config{StateDir: args[0], Transport: args[1], Tools: tools(nodeName)}
			return agentlink.Run(context.Background(), node)
		},
		nodeGroupRole: func(args []string) error { return RunNodeGroup(args[0], tools) },
		agentDockRole: runAgentDock,
	}
}

// EchoTools returns the origin's one tool for a library node.
func EchoTools(echo origin.ToolFunc) []agentlink.Tool {
	return []agentlink.Tool{{
		Name: origin.Tool, InputSchema: json.RawMessage(origin.Schema),
		Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
			return echo(call.Arguments)
		},
	}}
}

// NodeGroup is many library nodes in one process.
type NodeGroup struct {
	Name                string
	Count               int
	Transport, Endpoint string
}

// Node is the name of the group's node i.
func (c NodeGroup) Node(i int) string { return fmt.Sprintf("%s-%d", c.Name, i) }

type nodeGroupConfig struct {
	NodeGroup
	Dir, CAFile string
}

// StartNodeGroup starts this program again with role, the argument for RunNodeGroup, and args.
func (b *Broker) StartNodeGroup(role string, group NodeGroup, args ...string) (*proc.Process, error) {
	e := b.Env
	config := mcp.Encode(nodeGroupConfig{group, e.Path(group.Name), b.caFile()})
	return e.Start(proc.Spec{
		Name: "the " + group.Name + " nodes", Enter: e.Network.Node.Enter,
		Env:  []string{apiTokenVariable + "=" + b.APIToken},
		Argv: append([]string{os.Args[0], role, string(config)}, args...),
	})
}

// RunNodeGroup pairs and runs the nodes of a StartNodeGroup, and returns at the first failure.
func RunNodeGroup(argument string, toolsOf func(node string) []agentlink.Tool) error {
	var config nodeGroupConfig
	if err := json.Unmarshal([]byte(argument), &config); err != nil {
		return err
	}
	trust, err := tlsTrusting(config.CAFile)
	if err != nil {
		return err
	}
	api := client.New(client.Options{Endpoint: config.Endpoint, APIToken: os.Getenv(apiTokenVariable), TLS: trust})
	ctx, fail := context.WithCancelCause(context.Background())
	var nodes sync.WaitGroup
	defer nodes.Wait()
	defer fail(nil)
	for i := range config.Count {
		name := config.Node(i)
		stateDir := filepath.Join(config.Dir, name)
		var pairing pairingCode
		err := api.Do(ctx, http.MethodPost, "/v1/pairing-codes", "").Decode(&pairing)
		if err == nil {
			_, err = agentlink.Pair(ctx, agentlink.PairOptions{
				StateDir: stateDir, Name: name, Endpoint: config.Endpoint, Code: pairing.Code, CAPin: pairing.CAPin,
			})
		}
		if err != nil {
			fail(err)
			break
		}
		node := agentlink.Config{StateDir: stateDir, Transport: config.Transport, Tools: toolsOf(name)}
		nodes.Go(func() { fail(agentlink.Run(ctx, node)) })
	}
	api.HTTP.CloseIdleConnections()
	<-ctx.Done()
	return context.Cause(ctx)
}
