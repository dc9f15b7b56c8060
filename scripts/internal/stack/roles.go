//go:build linux

package stack

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"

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
	tlsOriginRole   = "tls-origin"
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
		tlsOriginRole: func(args []string) error {
			return http.ListenAndServeTLS(args[0], args[1], args[1], origin.Handler(""))
		},
		libraryNodeRole: func(args []string) error {
			node := agentlink.Config{StateDir: args[0], Transport: args[1], Tools: tools(nodeName)}
			return agentlink.Run(context.Background(), node)
		},
		nodeGroupRole: func(args []string) error { return RunNodeGroup(args[0], tools) },
		agentDockRole: runAgentDock,
		guardRole:     serveGuards,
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
func (g NodeGroup) Node(i int) string { return fmt.Sprintf("%s-%d", g.Name, i) }

type nodeGroupConfig struct {
	NodeGroup
	Dir, CAFile string
}

// StartNodeGroup starts this program again with role, the argument for RunNodeGroup, and args.
func (b *Broker) StartNodeGroup(role string, group NodeGroup, args ...string) (*proc.Process, error) {
	e := b.Env
	config := mcp.Encode(nodeGroupConfig{group, e.Path(group.Name), b.caFile})
	return e.Start(proc.Spec{
		Name: "the " + group.Name + " nodes", Enter: e.Network.Node.Enter,
		Env:  []string{apiTokenVariable + "=" + b.APIToken},
		Argv: append([]string{os.Args[0], role, string(config)}, args...),
	})
}

// RunNodeGroup pairs and runs the nodes of a StartNodeGroup, and returns at the first failure.
func RunNodeGroup(argument string, toolsOf func(node string) []agentlink.Tool) error {
	return RunNodes(argument, func(node string) agentlink.Config { return agentlink.Config{Tools: toolsOf(node)} })
}

// RunNodes is RunNodeGroup for nodes that have more than tools.
func RunNodes(argument string, configOf func(node string) agentlink.Config) error {
	var config nodeGroupConfig
	if err := json.Unmarshal([]byte(argument), &config); err != nil {
		return err
	}
	trust, err := tlsTrusting(config.CAFile)
	pin, pinErr := pinOf(config.CAFile)
	if err := cmp.Or(err, pinErr); err != nil {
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
				StateDir: stateDir, Name: name, Endpoint: config.Endpoint, Code: pairing.Code, CAPin: pin,
			})
		}
		if err != nil {
			fail(err)
			break
		}
		node := configOf(name)
		node.StateDir, node.Transport = stateDir, config.Transport
		nodes.Go(func() { fail(agentlink.Run(ctx, node)) })
	}
	api.HTTP.CloseIdleConnections()
	<-ctx.Done()
	return context.Cause(ctx)
}

// AgentDockTransport is that of a node which speaks AgentDock's protocol.
const AgentDockTransport = "agentdock"

type object = map[string]any

// agentDock simulates as much of an AgentDock as calls and the download of one file need.
type agentDock struct{ data []byte }

type invoke struct {
	Type      string
	RequestID string `json:"request_id"`
	Arguments struct {
		Tool      string
		Arguments json.RawMessage
		ID        string `json:"artifact_id"`
		Offset    int
		MaxBytes  int `json:"max_bytes"`
	}
}

func runAgentDock(args []string) error {
	endpoint, caFile, code, path := args[0], args[1], args[2], args[3]
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	ctx := context.Background()
	d := agentDock{data}
	socket, err := connectAgentDock(ctx, endpoint, caFile, code)
	var answering sync.WaitGroup
	defer answering.Wait()
	for err == nil {
		var call invoke
		err = wsjson.Read(ctx, socket, &call)
		if call.Type == "tool.invoke" {
			answering.Go(func() {
				reply := object{"type": "tool.result", "request_id": call.RequestID, "result": d.answer(call)}
				_ = wsjson.Write(ctx, socket, reply) // Read reports it
			})
		}
	}
	return err
}

func connectAgentDock(ctx context.Context, endpoint, caFile, code string) (*websocket.Conn, error) {
	const device = "device_of_the_benchmark"
	trust, err := tlsTrusting(caFile)
	if err != nil {
		return nil, err
	}
	api := client.New(client.Options{Endpoint: endpoint, TLS: trust})
	request := fmt.Sprintf(`{"code":%q,"device_id":%q,"name":%q}`, code, device, nodeName)
	var paired struct {
		Token string `json:"device_token"`
	}
	if err := api.Do(ctx, http.MethodPost, "/v1/nodes/pair", request).Decode(&paired); err != nil {
		return nil, err
	}
	header := http.Header{"Authorization": {"Bearer " + paired.Token}}
	opts := &websocket.DialOptions{HTTPClient: api.HTTP, HTTPHeader: header}
	socket, _, err := websocket.Dial(ctx, endpoint+"/v1/nodes/connect", opts) //nolint:bodyclose // the library does
	if err != nil {
		return nil, err
	}
	schema := json.RawMessage(origin.Schema)
	return socket, wsjson.Write(ctx, socket, object{"type": "node.hello", "protocol_version": "2", "hello": object{
		"device_id": device, "protocol_version": "2", "bridge_capabilities": []string{"bridge.artifact.read.v1"},
		"tools": []object{
			{"name": origin.Tool, "inputSchema": schema}, {"name": "file_publish", "inputSchema": schema},
		},
	}})
}

func (d agentDock) answer(call invoke) any {
	switch asked := call.Arguments; asked.Tool {
	case origin.Tool:
		result, _ := origin.Echo(asked.Arguments) // the caller checks it
		return result
	case "file_publish":
		var arguments struct{ Path string }
		_ = json.Unmarshal(asked.Arguments, &arguments) // the caller checks what it gets
		return object{"structuredContent": d.describe(arguments.Path, true), "content": []any{}}
	default:
		file := d.describe(asked.ID, asked.Offset == 0 && asked.MaxBytes > 0) // as an AgentDock does
		file["offset"] = asked.Offset
		file["data_base64"] = d.data[asked.Offset:min(asked.Offset+asked.MaxBytes, len(d.data))]
		return file
	}
}

// describe takes a name that is a number for so many bytes of the file, and any other for all of it.
func (d agentDock) describe(name string, hashed bool) object {
	size, err := strconv.Atoi(name)
	if err != nil {
		size = len(d.data)
	}
	file := object{
		"artifact_id": strconv.Itoa(size), "filename": FileName, "size_bytes": size,
		"expires_at": time.Now().Add(time.Hour),
	}
	if hashed {
		sum := sha256.Sum256(d.data[:size])
		file["sha256"] = hex.EncodeToString(sum[:])
	}
	return file
}
