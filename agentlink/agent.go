// Package agentlink is the node end of Nexusd. It dials out to a broker and
// serves tools from Go handlers, attached MCP servers and shared folders.
//
// Call Pair once, with a code from "nexusd pair", and Run from then on.
package agentlink

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/url"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/internal/publish"
	"github.com/nexusd/nexusd/agentlink/internal/registry"
	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/agentlink/internal/tunnel"
	"github.com/nexusd/nexusd/agentlink/internal/upstream"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Config says what a node serves. With no Tools, Servers or Shares it exposes nothing.
type Config struct {
	// StateDir holds the identity that Pair wrote, published files, and what the broker has changed about servers.
	StateDir string
	Tools    []Tool
	Servers  []mcpconfig.Server
	// AllowRemoteManage lets the broker add servers and set their variables, which
	// is to run any program as this user. Without it, neither takes effect.
	AllowRemoteManage bool
	// Shares are folders for list_dir, read_file and file_publish.
	Shares []string
	// ShareHidden also shares the hidden files and folders below Shares, such as .ssh and .env.
	ShareHidden bool
	// Private are files and folders that Shares never reach, besides StateDir.
	Private []string
	// Transport is "tcp", the default, or "quic", which falls back to TCP.
	Transport string
	// Version is shown in the broker's node list.
	Version string
	// Log defaults to none.
	Log zerolog.Logger
	// ServerStderr, if set, receives all that attached processes write to stderr. It must be safe for concurrent use.
	ServerStderr io.Writer
}

// agent joins the sources of a node's tools to its tunnel.
type agent struct {
	version string
	tunnel  *tunnel.Tunnel
	builtin *builtinServer
	servers *registry.Registry
}

// Run serves the node until ctx ends, through any number of lost links. It returns an error only if it cannot start.
func Run(ctx context.Context, config Config) error {
	a, err := newAgent(config)
	if err != nil {
		return err
	}
	if len(config.Shares) > 0 {
		folders, err := config.openShares()
		if err != nil {
			return err
		}
		defer folders.Close()
		a.builtin.state.Description = "Shared folders: " + strings.Join(folders.Paths(), ", ")
		if err := a.builtin.add(shareTools(folders)); err != nil {
			return err
		}
	}

	defer markRunning(config.StateDir, config.Log)()

	// Files and servers outlast ctx, so that running calls can finish.
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	var workers sync.WaitGroup
	workers.Go(func() { a.builtin.files.Run(background) })
	a.servers.Start(ctx)
	a.tunnel.Run(ctx)
	stop()
	a.servers.Close()
	workers.Wait()
	return nil
}

// Check says why Run would not start, and changes nothing.
func (c Config) Check() error {
	identity, err := LoadIdentity(c.StateDir)
	if err != nil {
		return err
	}
	if _, err := tunnel.New(c.tunnelOptions(identity)); err != nil {
		return err
	}
	folders, err := c.openShares()
	if err == nil {
		folders.Close()
	}
	return err
}

func (c Config) openShares() (*share.Folders, error) {
	private := append([]string{c.StateDir, identityPath(c.StateDir)}, c.Private...)
	for _, server := range c.Servers {
		private = append(private, server.EnvFile)
	}
	return share.Open(c.Shares, private, c.ShareHidden)
}

func (c Config) tunnelOptions(identity Identity) tunnel.Options {
	return tunnel.Options{
		Endpoint: identity.Endpoint, Token: identity.Token, CA: identity.CA, Transport: c.Transport, Log: c.Log,
	}
}

func newAgent(config Config) (*agent, error) {
	identity, err := LoadIdentity(config.StateDir)
	if err != nil {
		return nil, err
	}
	a := &agent{version: cmp.Or(config.Version, "unknown"), builtin: &builtinServer{handlers: map[string]Handler{}}}
	a.builtin.state = wire.Server{Name: wire.BuiltinServer, Status: wire.ServerReady}
	opts := config.tunnelOptions(identity)
	opts.Execute = a.execute
	opts.Manifest = a.manifest
	opts.ReadFile = func(read wire.FileRead, buffer []byte) error { return a.builtin.files.Read(read, buffer) }
	if a.tunnel, err = tunnel.New(opts); err != nil {
		return nil, err
	}
	if a.builtin.files, err = publish.Open(filepath.Join(config.StateDir, "published")); err != nil {
		return nil, err
	}
	a.servers, err = registry.Open(registry.Options{
		Dir: filepath.Join(config.StateDir, "servers"), Local: config.Servers, AllowManage: config.AllowRemoteManage,
		Interrupt: a.tunnel.Interrupt,
		Upstream: upstream.Options{
			Log: config.Log, Version: a.version, BrokerID: identity.BrokerID, Stderr: config.ServerStderr,
			MaxResult: a.tunnel.MaxResult, Changed: a.tunnel.ManifestChanged,
		},
	})
	return a, errors.Join(a.builtin.add(config.Tools), err)
}

func (a *agent) manifest() wire.Manifest {
	servers := a.servers.Offered()
	if len(a.builtin.state.Tools) > 0 {
		servers = append([]wire.Server{a.builtin.state}, servers...)
	}
	return wire.Manifest{Version: a.version, OS: runtime.GOOS, Arch: runtime.GOARCH, Servers: servers}
}

func (a *agent) execute(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	if call.Server == wire.RuntimeServer {
		return a.serveRuntime(ctx, call.Tool, call.Arguments)
	}
	if call.Server == wire.BuiltinServer {
		return a.builtin.call(ctx, call, notify)
	}
	return a.servers.Call(ctx, call, notify)
}

const maxRuntimeBody = 64 << 10

type answer = map[string]any

// serveRuntime answers the part of AgentDock's runtime API that applies to agentlink.
func (a *agent) serveRuntime(ctx context.Context, request string, body mcp.Raw) (mcp.Raw, error) {
	result, err := a.routeRuntime(ctx, request, body)
	if err != nil {
		return nil, err
	}
	result["ok"], result["source"] = true, "agentlink"
	return mcp.Encode(result), nil
}

func (a *agent) routeRuntime(ctx context.Context, request string, body mcp.Raw) (answer, error) {
	request, _, _ = strings.Cut(request, "?")
	method, path, _ := strings.Cut(request, " /internal/runtime/")
	area, escaped, hasName := strings.Cut(path, "/")
	switch route := method + " " + area; {
	case area == "tasks" || area == "skills":
		return nil, fault.New(fault.NotFound,
			"This node runs agentlink, which has no tasks or Skills. Only an AgentDock node has them.")
	case route == "GET status" && !hasName:
		return answer{
			"service": "agentlink", "version": a.version, "os": runtime.GOOS, "arch": runtime.GOARCH,
			"time": time.Now().UTC(),
		}, nil
	case route == "GET mcp" && !hasName:
		servers := a.servers.List()
		return answer{"servers": servers, "count": len(servers), "allow_remote_manage": a.servers.AllowsManage()}, nil
	case route == "GET mcp":
		name, _ := url.PathUnescape(escaped) // no server has the empty name
		server, config, err := a.servers.Inspect(name)
		return answer{"server": server, "config": config, "allow_remote_manage": a.servers.AllowsManage()}, err
	case route == "POST mcp" && !hasName:
		change, err := parseServerRequest(body)
		if err != nil {
			return nil, err
		}
		result, err := a.manageServer(ctx, change)
		if err == nil {
			a.tunnel.FlushManifest()
			result["action"], result["name"] = change.Action, change.Name
		}
		return result, err
	}
	return nil, fault.New(fault.NotFound,
		"Under /internal/runtime, agentlink answers only GET /status, GET /mcp, GET /mcp/NAME and POST /mcp.")
}

// serverRequest is the body of POST /internal/runtime/mcp.
type serverRequest struct {
	mcpconfig.Dynamic
	Action     string  `json:"action"`
	Key        string  `json:"key"`
	Value      *string `json:"value"`
	CallbackID string  `json:"callback_id"`
}

func parseServerRequest(body mcp.Raw) (request serverRequest, err error) {
	if len(body) > maxRuntimeBody {
		return request, fault.New(fault.InvalidArgument, "A runtime request has at most %d KiB.", maxRuntimeBody>>10)
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&request); err != nil {
		return request, fault.New(fault.InvalidArgument,
			"The request's JSON is not what this route takes: %.200s.", strings.TrimPrefix(err.Error(), "json: "))
	}
	return request, nil
}

func (a *agent) manageServer(ctx context.Context, request serverRequest) (answer, error) {
	switch name := request.Name; request.Action {
	case "add":
		server, err := a.servers.Add(ctx, request.Dynamic)
		return answer{"server": server}, err
	case "enable", "disable":
		server, err := a.servers.SetEnabled(ctx, name, request.Action == "enable")
		return answer{"server": server}, err
	case "refresh":
		server, tools, err := a.servers.Refresh(ctx, name)
		return answer{"server": server, "tools": mcp.Array(tools), "tool_count": len(tools)}, err
	case "remove":
		return answer{"removed": true}, a.servers.Remove(name)
	case "env_list":
		items, err := a.servers.Variables(name)
		return answer{"items": items, "count": len(items)}, err
	case "env_set":
		if request.Value == nil {
			return nil, fault.New(fault.InvalidArgument, `env_set needs a "value".`)
		}
		err := a.servers.SetVariable(ctx, name, request.Key, *request.Value)
		return answer{"key": request.Key, "configured": true}, err
	case "env_unset":
		removed, err := a.servers.UnsetVariable(ctx, name, request.Key)
		return answer{"key": request.Key, "removed": removed}, err
	case "authorize", "auth_clear":
		return nil, fault.New(fault.InvalidArgument,
			`agentlink does not sign in to MCP servers with OAuth. Give the server a token through "header_env".`)
	}
	return nil, fault.New(fault.InvalidArgument,
		"The action %.40q is unknown. "+
			"agentlink takes add, enable, disable, refresh, remove, env_list, env_set and env_unset.", request.Action)
}
