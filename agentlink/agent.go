// Package agentlink is the node end of Nexusd. It dials out to a broker and
// serves tools from Go handlers, attached MCP servers and shared folders.
//
// Call Pair once, with a code from "nexusd pair", and Run from then on.
package agentlink

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/internal/publish"
	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/agentlink/internal/upstream"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/agentlink/wire"
)

const (
	// startPatience is how long attached servers may delay the first link, so
	// that a node usually appears together with its tools.
	startPatience = 3 * time.Second
	// drainPatience is how long running calls may delay a stop.
	drainPatience = 5 * time.Second
)

// Config says what a node serves. With no Tools, Servers or Shares it exposes nothing.
type Config struct {
	// StateDir holds the identity that Pair wrote, and published files.
	StateDir string
	Tools    []Tool
	Servers  []mcpconfig.Server
	// Shares are folders for list_dir, read_file and file_publish.
	Shares []string
	// Private are files and folders that Shares never reach, besides StateDir.
	Private []string
	// Transport is "tcp", the default, or "quic", which falls back to TCP.
	Transport string
	// Version is shown in the broker's node list.
	Version string
	// Log defaults to none.
	Log zerolog.Logger
	// ServerStderr, if set, receives all that attached processes write to stderr.
	// It must be safe for concurrent use.
	ServerStderr io.Writer
	// QuestionTurn is how long an unanswered question may keep a legacy stdio
	// server from asking other clients. It defaults to a minute.
	QuestionTurn time.Duration
}

type agent struct {
	log      zerolog.Logger
	version  string
	boot     string
	dialer   *dialer
	files    *publish.Store
	builtin  *builtinServer
	servers  []*upstream.Server
	byName   map[string]*upstream.Server
	calls    *callTable
	changed  chan struct{} // a server's state has
	redial   redial
	attempts uint64 // the link generation
}

// Run serves the node until ctx ends, through any number of lost links. It
// returns an error only if it cannot start.
func Run(ctx context.Context, config Config) error {
	a, err := newAgent(config)
	if err != nil {
		return err
	}
	if len(config.Shares) > 0 {
		private := append([]string{config.StateDir, identityPath(config.StateDir)}, config.Private...)
		for _, server := range config.Servers {
			private = append(private, server.EnvFile)
		}
		folders, err := share.Open(config.Shares, private)
		if err != nil {
			return err
		}
		defer folders.Close()
		a.builtin.description = describeShares(folders)
		if err := a.builtin.add(shareTools(folders)); err != nil {
			return err
		}
	}

	// Servers outlast ctx, so that running calls can finish.
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	var workers sync.WaitGroup
	workers.Go(func() { a.files.Run(background) })
	for _, server := range a.servers {
		workers.Go(func() { server.Run(background) })
	}
	a.awaitServers(ctx)
	a.keepLinked(ctx)
	a.calls.close()
	stop()
	workers.Wait()
	return nil
}

func newAgent(config Config) (*agent, error) {
	identity, err := LoadIdentity(config.StateDir)
	if err != nil {
		return nil, err
	}
	a := &agent{
		log: config.Log, version: cmp.Or(config.Version, "unknown"), boot: rand.Text(),
		byName: map[string]*upstream.Server{}, changed: make(chan struct{}, 1),
	}
	a.calls = newCallTable(a.execute)
	if a.dialer, err = newDialer(identity, config.Transport, a.log); err != nil {
		return nil, err
	}
	if a.files, err = publish.Open(filepath.Join(config.StateDir, "published")); err != nil {
		return nil, err
	}
	a.builtin = &builtinServer{files: a.files, log: a.log, handlers: map[string]Handler{}}
	return a, errors.Join(a.builtin.add(config.Tools), a.attach(config))
}

func (a *agent) attach(config Config) error {
	opts := upstream.Options{
		Log: a.log, Version: a.version, BrokerID: a.dialer.identity.BrokerID, Stderr: config.ServerStderr, QuestionTurn: config.QuestionTurn,
		MaxResult: a.calls.maxResult.Load, Changed: a.noteChange,
	}
	for _, server := range config.Servers {
		if server.Name == "" || server.Name == wire.BuiltinServer || a.byName[server.Name] != nil {
			return fmt.Errorf("the MCP server name %q is empty or taken; choose another", server.Name)
		}
		a.byName[server.Name] = upstream.New(server, opts)
		a.servers = append(a.servers, a.byName[server.Name])
	}
	return nil
}

func (a *agent) noteChange() {
	select {
	case a.changed <- struct{}{}:
	default:
	}
}

func (a *agent) awaitServers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, startPatience)
	defer cancel()
	for _, server := range a.servers {
		for ctx.Err() == nil && server.State().Status == wire.ServerStarting {
			select {
			case <-a.changed:
			case <-ctx.Done():
			}
		}
	}
}

func (a *agent) execute(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	if call.Server == wire.RuntimeServer {
		return a.serveRuntime(call.Tool)
	}
	if call.Server == wire.BuiltinServer {
		return a.builtin.call(ctx, call, notify)
	}
	if server := a.byName[call.Server]; server != nil {
		return server.Call(ctx, call, notify)
	}
	return nil, fault.New(fault.UnknownTool, "The node no longer has the server %q. List the tools again.", call.Server)
}
