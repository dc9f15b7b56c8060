// Package registry decides which MCP servers a node runs: its user's own, as far as
// the broker has left them enabled, and those that the broker has added.
package registry

import (
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nexusd/nexusd/agentlink/internal/oauth"
	"github.com/nexusd/nexusd/agentlink/internal/upstream"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// startTimeout is how long starting servers may delay the first link, or the answer
// to a change, so that either usually comes together with the tools.
const startTimeout = 3 * time.Second

// Options configures a Registry.
type Options struct {
	// Dir holds the records. It is made at the first change.
	Dir string
	// OAuthDir holds the tokens of servers that the owner has signed in to.
	OAuthDir string
	// Local are the servers that the node's user attached.
	Local []mcpconfig.Server
	// AllowManage lets the broker choose what runs, and with which variables.
	AllowManage bool
	// Interrupt cancels the running calls to a server.
	Interrupt func(server string)
	Upstream  upstream.Options
}

// Registry holds the servers of one node.
type Registry struct {
	opts    Options
	current atomic.Pointer[snapshot] // calls read it without a lock

	changeMu sync.Mutex // held across a whole change: the disk, the stop and the start
}

// snapshot never changes once it is published, and neither do its entries.
type snapshot struct {
	entries []*entry
	byName  map[string]*entry
}

type entry struct {
	record
	local  *mcpconfig.Server // nil for an added server
	server *upstream.Server  // nil unless it runs
	stop   func()            // returns when the server has ended
	// history is nil unless it runs, or ran until it was disabled.
	history *upstream.History
	oauth   *oauth.Client // nil without a URL
}

// Open reads what the broker has changed, and starts nothing.
func Open(opts Options) (*Registry, error) {
	r := &Registry{opts: opts}
	entries, err := r.arrange(opts.Local)
	if err != nil {
		return nil, err
	}
	r.publish(entries)
	return r, nil
}

// Start runs the servers until Close. ctx bounds only its wait for them.
func (r *Registry) Start(ctx context.Context) {
	log := r.opts.Upstream.Log
	var entries []*entry
	for _, e := range r.current.Load().entries {
		entries = append(entries, r.launch(e.record, e.local))
		if e.Disabled {
			log.Info().Str("server", e.Name).Msg(`MCP server is disabled; "nexusd mcp enable" starts it`)
		} else if !r.opts.AllowManage && (e.Added != nil || len(e.Variables) > 0) {
			log.Warn().Str("server", e.Name).
				Msg("without --allow-remote-manage, a server or variables that the broker added are not used")
		}
	}
	r.publish(entries)
	awaitStart(ctx, entries...)
}

// Close stops every server, and waits for them. No call or change may be under way.
func (r *Registry) Close() {
	var stopping sync.WaitGroup
	for _, e := range r.current.Load().entries {
		if e.server != nil {
			stopping.Go(e.stop)
		}
	}
	stopping.Wait()
}

func (r *Registry) publish(entries []*entry) {
	next := &snapshot{entries, make(map[string]*entry, len(entries))}
	for _, e := range entries {
		next.byName[e.Name] = e
	}
	r.current.Store(next)
	r.opts.Upstream.Changed()
}

// launch starts the server of rec, if it is to run.
func (r *Registry) launch(rec record, local *mcpconfig.Server) *entry {
	e := &entry{record: rec, local: local}
	config := r.resolve(e)
	if old := r.current.Load().byName[rec.Name]; old != nil {
		e.history = old.history
		if r.resolve(old).URL == config.URL { // it may be in the middle of a refresh or a sign-in
			e.oauth = old.oauth
		}
	}
	if e.oauth != nil {
		e.oauth.SetEntry(config)
	} else if config.URL != "" {
		e.oauth = oauth.Open(r.opts.OAuthDir, config, r.opts.Upstream.Log)
	}
	if rec.Disabled || local == nil && !r.opts.AllowManage {
		return e
	}
	opts := r.opts.Upstream
	if oauth.Applies(config) {
		opts.OAuth = e.oauth
	}
	e.server = upstream.New(config, opts)
	e.history = e.server.History()
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { e.server.Run(ctx) })
	e.stop = func() {
		cancel()
		running.Wait()
	}
	return e
}

func (r *Registry) resolve(e *entry) mcpconfig.Server {
	if e.local == nil {
		return e.Added.Resolve(e.Variables)
	}
	config := *e.local
	if r.opts.AllowManage { // a variable such as NODE_OPTIONS runs code
		config.Env = map[string]string{}
		maps.Copy(config.Env, e.local.Env)
		maps.Copy(config.Env, e.Variables)
	}
	return config
}

func awaitStart(ctx context.Context, entries ...*entry) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for _, e := range entries {
		if e.server != nil {
			e.server.AwaitStart(ctx)
		}
	}
}

// Offered describes the servers that run.
func (r *Registry) Offered() (servers []wire.Server) {
	for _, e := range r.current.Load().entries {
		if e.server != nil {
			servers = append(servers, e.server.State())
		}
	}
	return servers
}

var errTimedOut = fault.New(fault.OutcomeUnknown,
	`The MCP server did not answer within its "timeout_ms". The call may have run: check before repeating it.`)

// Call passes a call to the server that it names.
func (r *Registry) Call(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	e := r.current.Load().byName[call.Server]
	if e == nil || e.server == nil {
		return nil, fault.New(fault.UnknownTool,
			"The node no longer has the server %q. List the tools again.", call.Server)
	}
	if e.Added == nil || e.Added.TimeoutMS == 0 || call.Method == mcp.Listen {
		return e.server.Call(ctx, call, notify)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Duration(e.Added.TimeoutMS)*time.Millisecond)
	defer cancel()
	result, err := e.server.Call(ctx, call, notify)
	if errors.Is(err, context.DeadlineExceeded) {
		err = errTimedOut
	}
	return result, err
}
