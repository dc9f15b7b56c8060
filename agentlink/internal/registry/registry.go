// Package registry decides which MCP servers a node runs: its user's own, as far as
// the broker has left them enabled, and those that the broker has added.
package registry

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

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
}

// Open reads what the broker has changed, and starts nothing.
func Open(opts Options) (*Registry, error) {
	records, err := readRecords(opts.Dir)
	if err != nil {
		return nil, err
	}
	r := &Registry{opts: opts}
	var entries []*entry
	taken := map[string]bool{"": true, wire.BuiltinServer: true}
	for _, local := range opts.Local {
		if taken[local.Name] {
			return nil, fmt.Errorf("the MCP server name %q is empty or taken; choose another", local.Name)
		}
		e := &entry{record: record{Name: local.Name}, local: &local}
		isItsRecord := func(rec record) bool { return rec.Name == local.Name && rec.Added == nil }
		if i := slices.IndexFunc(records, isItsRecord); i >= 0 {
			e.record = records[i]
		}
		entries = append(entries, e)
		taken[local.Name] = true
	}
	for _, rec := range records {
		switch {
		case rec.Added == nil:
		case taken[rec.Name]:
			opts.Upstream.Log.Warn().Str("server", rec.Name).
				Msg("an MCP server that the broker added is left out, because one of yours has its name")
		default:
			entries = append(entries, &entry{record: rec})
		}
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
	if rec.Disabled || local == nil && !r.opts.AllowManage {
		return e
	}
	e.server = upstream.New(r.resolve(e), r.opts.Upstream)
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

// Summary is a server's state, as the runtime API shows it.
type Summary struct {
	Name        string `json:"name"`
	Description string `json:"description"`
	Transport   string `json:"transport"`
	// Source is "local" for a server of the node's user, and "standalone" for an added one.
	Source    string `json:"source_type"`
	Enabled   bool   `json:"enabled"`
	Status    string `json:"status"`
	ToolCount int    `json:"tool_count"`
	LastError string `json:"last_error,omitempty"`
}

// Variable is a name, and whether it has a value.
type Variable struct {
	Key        string `json:"key"`
	Configured bool   `json:"configured"`
}

// AllowsManage reports whether the broker may add servers and set variables.
func (r *Registry) AllowsManage() bool { return r.opts.AllowManage }

// List describes every server, also those that do not run.
func (r *Registry) List() []Summary {
	list := []Summary{}
	for _, e := range r.current.Load().entries {
		list = append(list, e.summary())
	}
	return list
}

// Inspect returns a server's state, and its definition less all that may be secret.
func (r *Registry) Inspect(name string) (Summary, mcpconfig.Dynamic, error) {
	e, err := r.current.Load().find(name)
	if err != nil {
		return Summary{}, mcpconfig.Dynamic{}, err
	}
	return e.summary(), e.definition(), nil
}

// Variables lists those that a server has, and those that it lacks.
func (r *Registry) Variables(name string) ([]Variable, error) {
	e, err := r.current.Load().find(name)
	if err != nil {
		return nil, err
	}
	configured := map[string]bool{}
	values := e.Variables
	if e.local != nil {
		values = r.resolve(e).Env
	} else {
		for _, key := range e.Added.Needs() {
			configured[key] = false
		}
	}
	for key := range values {
		configured[key] = true
	}
	list := []Variable{}
	for _, key := range slices.Sorted(maps.Keys(configured)) {
		list = append(list, Variable{key, configured[key]})
	}
	return list, nil
}

func (e *entry) summary() Summary {
	definition := e.definition()
	summary := Summary{
		Name: e.Name, Description: definition.Description, Transport: definition.Transport, Source: "standalone",
		Enabled: !e.Disabled, Status: "idle",
	}
	if e.local != nil {
		summary.Source = "local"
	}
	if e.server != nil {
		state := e.server.State()
		summary.Status = state.Status
		summary.ToolCount = len(state.Tools)
		summary.LastError = state.Error
	} else if !e.Disabled {
		summary.Status = wire.ServerFailed
		summary.LastError = "the broker added it, and agentlink now runs without --allow-remote-manage"
	}
	return summary
}

// definition leaves out a local server's arguments, into which its file may have expanded a key.
func (e *entry) definition() (d mcpconfig.Dynamic) {
	if e.local == nil {
		d = *e.Added
	} else {
		program, _, _ := strings.Cut(e.local.Command, " ")
		d = mcpconfig.Dynamic{
			Name: e.Name, Transport: mcpconfig.TransportOf(e.local.URL), URL: e.local.URL, Command: program,
		}
		d.Isolation = e.local.Isolation
	}
	d.URL = origin(d.URL)
	d.Enabled = new(!e.Disabled)
	return d
}

// origin drops the path too, where some services put the key.
func origin(address string) string {
	u, err := url.Parse(address)
	if err != nil || u.Host == "" {
		return ""
	}
	return u.Scheme + "://" + u.Host
}
