// Package agentlink is the node end of Nexusd. It dials out to a broker and
// serves tools from Go handlers, attached MCP servers and shared folders.
//
// Call Pair once, with a code from "nexusd pair", and Run from then on.
package agentlink

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/internal/publish"
	"github.com/nexusd/nexusd/agentlink/internal/registry"
	"github.com/nexusd/nexusd/agentlink/internal/service"
	"github.com/nexusd/nexusd/agentlink/internal/share"
	"github.com/nexusd/nexusd/agentlink/internal/tunnel"
	"github.com/nexusd/nexusd/agentlink/internal/upload"
	"github.com/nexusd/nexusd/agentlink/internal/upstream"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Config says what a node serves. With no tools, servers, config files or shares it exposes nothing.
type Config struct {
	// StateDir holds the identity that Pair wrote, published files, and what the broker has changed about servers.
	StateDir string
	Tools    []Tool
	Servers  []mcpconfig.Server
	// ConfigFiles list further servers. Run applies each change that is saved to them.
	ConfigFiles []string
	// Reload, if set, has Run read ConfigFiles again at each signal.
	Reload <-chan os.Signal
	// AllowRemoteManage lets the broker add servers and set their variables, which
	// is to run any program as this user. Without it, neither takes effect.
	AllowRemoteManage bool
	// Shares are folders for list_dir, read_file, file_find and file_publish.
	Shares []string
	// WriteShares are shares that file_write and file_upload can also write to.
	WriteShares []string
	// ShareHidden lets the hidden files and folders below a share be read, such as .ssh. They are never written.
	ShareHidden bool
	// Private are files and folders that no share reaches, besides StateDir.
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
	nodeID  string
	files   *configFiles
	tunnel  *tunnel.Tunnel
	builtin *builtinServer
	servers *registry.Registry
	uploads *upload.Store // nil without a writable share
}

// Run serves the node until ctx ends, through any number of lost links. It returns an error only if it cannot start.
func Run(ctx context.Context, config Config) error {
	a, err := newAgent(config)
	if err != nil {
		return err
	}
	var shares []share.Share
	if len(config.Shares)+len(config.WriteShares) > 0 {
		folders, err := config.openShares(a.files)
		if err != nil {
			return err
		}
		defer folders.Close()
		folders.RemoveUnsaved()
		shares = folders.Shares()
		a.builtin.state.Description = describeShares(shares)
		if err := a.addShares(config, folders); err != nil {
			return err
		}
	}

	defer recordShares(config, shares)()
	defer markRunning(config.StateDir, config.Log)()

	// Files and servers outlast ctx, so that running calls can finish.
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	var workers sync.WaitGroup
	workers.Go(func() { a.builtin.files.Run(background) })
	if a.uploads != nil {
		workers.Go(func() { a.uploads.Run(background) })
	}
	a.servers.Start(ctx)
	var watching sync.WaitGroup
	watching.Go(func() { a.files.watch(ctx, config.Reload, a.servers.SetLocal, a.tunnel.ManifestChanged) })
	a.tunnel.Run(ctx)
	watching.Wait()
	stop()
	a.servers.Close()
	workers.Wait()
	return nil
}

func (a *agent) addShares(config Config, folders *share.Folders) (err error) {
	a.builtin.files.OpenOrigin = func(path string) (publish.Origin, error) { return folders.Open(path) }
	tools := shareTools(folders)
	if folders.Writable() {
		if a.uploads, err = upload.Open(filepath.Join(config.StateDir, "uploads"), folders, config.Log); err != nil {
			return err
		}
		tools = append(tools, a.uploadTool())
	}
	return a.builtin.add(tools)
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
	files, err := loadConfigFiles(c)
	if err != nil {
		return err
	}
	folders, err := c.openShares(files)
	if err == nil {
		folders.Close()
	}
	return err
}

func (c Config) openShares(files *configFiles) (*share.Folders, error) {
	private := func() []string {
		return slices.Concat([]string{c.StateDir, identityPath(c.StateDir)}, c.Private, files.files())
	}
	// Whoever could replace these would choose what runs at the next start.
	protected := service.Definitions()
	if program, err := os.Executable(); err == nil {
		protected = append(protected, program)
	}
	return share.Open(share.Options{
		Read: c.Shares, Write: c.WriteShares, Hidden: c.ShareHidden, Private: private, Protected: protected,
		SaveDir: filepath.Join(c.StateDir, "saving"),
	})
}

func describeShares(shares []share.Share) string {
	var paths []string
	for _, folder := range shares {
		if folder.Writable {
			folder.Path += " (writable)"
		}
		paths = append(paths, folder.Path)
	}
	return "Shared folders: " + strings.Join(paths, ", ")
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
	a.nodeID = identity.NodeID
	if a.files, err = loadConfigFiles(config); err != nil {
		return nil, err
	}
	a.builtin.state = wire.Server{Name: wire.BuiltinServer, Status: wire.ServerReady}
	opts := config.tunnelOptions(identity)
	opts.Execute = a.execute
	opts.Manifest = a.manifest
	opts.ReadFile = func(read wire.FileRead, buffer []byte) error { return a.builtin.files.Read(read, buffer) }
	opts.WriteFile = a.writeFile
	if a.tunnel, err = tunnel.New(opts); err != nil {
		return nil, err
	}
	if a.builtin.files, err = publish.Open(filepath.Join(config.StateDir, "published")); err != nil {
		return nil, err
	}
	a.servers, err = registry.Open(registry.Options{
		Dir: filepath.Join(config.StateDir, "servers"), OAuthDir: filepath.Join(config.StateDir, "oauth"),
		Local: a.files.servers(), AllowManage: config.AllowRemoteManage, Interrupt: a.tunnel.Interrupt,
		Upstream: upstream.Options{
			Log: config.Log, Version: a.version, BrokerID: identity.BrokerID, Stderr: config.ServerStderr,
			MaxResult: a.tunnel.MaxResult, Changed: a.tunnel.ManifestChanged, Files: a.builtin.files,
		},
	})
	return a, errors.Join(a.builtin.add(config.Tools), err)
}

func (a *agent) manifest() wire.Manifest {
	servers := a.servers.Offered()
	if len(a.builtin.state.Tools) > 0 {
		servers = append([]wire.Server{a.builtin.state}, servers...)
	}
	return wire.Manifest{
		Version: a.version, OS: runtime.GOOS, Arch: runtime.GOARCH, Servers: servers, Warning: a.files.lastProblem(),
	}
}

func (a *agent) execute(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	if call.Server == wire.RuntimeServer {
		if strings.HasPrefix(call.Tool, "POST "+wire.FilesPath) {
			return a.serveFiles(ctx, strings.TrimPrefix(call.Tool, "POST "), call)
		}
		return a.serveRuntime(ctx, call.Tool, call.Arguments)
	}
	if call.Server == wire.BuiltinServer {
		return a.builtin.call(ctx, call, notify)
	}
	return a.servers.Call(ctx, call, notify)
}
