// Package roster decides which MCP servers a node runs: its user's own, as far as
// the broker has left them enabled, and those that the broker has added.
package roster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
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

// Options configures a Roster.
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

// Roster is the servers of one node.
type Roster struct {
	opts    Options
	current atomic.Pointer[lineup] // calls read it without a lock

	changing sync.Mutex // held across a whole change: the disk, the stop and the start
}

// lineup never changes once it is published, and neither do its members.
type lineup struct {
	members []*member
	byName  map[string]*member
}

type member struct {
	record
	local  *mcpconfig.Server // nil for an added server
	server *upstream.Server  // nil unless it runs
	stop   func()            // returns when the server has ended
}

// Open reads what the broker has changed, and starts nothing.
func Open(opts Options) (*Roster, error) {
	records, err := readRecords(opts.Dir)
	if err != nil {
		return nil, err
	}
	r := &Roster{opts: opts}
	var members []*member
	taken := map[string]bool{"": true, wire.BuiltinServer: true}
	for _, local := range opts.Local {
		if taken[local.Name] {
			return nil, fmt.Errorf("the MCP server name %q is empty or taken; choose another", local.Name)
		}
		m := &member{record: record{Name: local.Name}, local: &local}
		if i := slices.IndexFunc(records, func(rec record) bool { return rec.Name == local.Name && rec.Added == nil }); i >= 0 {
			m.record = records[i]
		}
		members, taken[local.Name] = append(members, m), true
	}
	for _, rec := range records {
		switch {
		case rec.Added == nil:
		case taken[rec.Name]:
			opts.Upstream.Log.Warn().Str("server",
				rec.Name).Msg("an MCP server that the broker added is left out, because one of yours has its name")
		default:
			members = append(members, &member{record: rec})
		}
	}
	r.publish(members)
	return r, nil
}

// Start runs the servers until Close. ctx bounds only its wait for them.
func (r *Roster) Start(ctx context.Context) {
	var members []*member
	for _, m := range r.current.Load().members {
		members = append(members, r.launch(m.record, m.local))
		if log := r.opts.Upstream.Log; m.Disabled {
			log.Info().Str("server", m.Name).Msg(`MCP server is disabled; "nexusd mcp enable" starts it`)
		} else if !r.opts.AllowManage && (m.Added != nil || len(m.Variables) > 0) {
			log.Warn().Str("server",
				m.Name).Msg("without --allow-remote-manage, a server or variables that the broker added are not used")
		}
	}
	r.publish(members)
	awaitStart(ctx, members...)
}

// Close stops every server, and waits for them. No call or change may be under way.
func (r *Roster) Close() {
	var stopping sync.WaitGroup
	for _, m := range r.current.Load().members {
		if m.server != nil {
			stopping.Go(m.stop)
		}
	}
	stopping.Wait()
}

func (r *Roster) publish(members []*member) {
	next := &lineup{members, make(map[string]*member, len(members))}
	for _, m := range members {
		next.byName[m.Name] = m
	}
	r.current.Store(next)
	r.opts.Upstream.Changed()
}

// launch starts the server of rec, if it is to run.
func (r *Roster) launch(rec record, local *mcpconfig.Server) *member {
	m := &member{record: rec, local: local}
	if rec.Disabled || local == nil && !r.opts.AllowManage {
		return m
	}
	m.server = upstream.New(r.resolve(m), r.opts.Upstream)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { m.server.Run(ctx) })
	m.stop = func() {
		cancel()
		running.Wait()
	}
	return m
}

func (r *Roster) resolve(m *member) mcpconfig.Server {
	if m.local == nil {
		return m.Added.Resolve(m.Variables)
	}
	config := *m.local
	if r.opts.AllowManage { // a variable such as NODE_OPTIONS runs code
		config.Env = map[string]string{}
		maps.Copy(config.Env, m.local.Env)
		maps.Copy(config.Env, m.Variables)
	}
	return config
}

func awaitStart(ctx context.Context, members ...*member) {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for _, m := range members {
		if m.server != nil {
			m.server.AwaitStart(ctx)
		}
	}
}

// Offered describes the servers that run.
func (r *Roster) Offered() (servers []wire.Server) {
	for _, m := range r.current.Load().members {
		if m.server != nil {
			servers = append(servers, m.server.State())
		}
	}
	return servers
}

var errTimedOut = fault.New(fault.OutcomeUnknown,
	`The MCP server did not answer within its "timeout_ms". The call may have run: check before repeating it.`)

// Call passes a call to the server that it names.
func (r *Roster) Call(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	m := r.current.Load().byName[call.Server]
	if m == nil || m.server == nil {
		return nil, fault.New(fault.UnknownTool,
			"The node no longer has the server %q. List the tools again.", call.Server)
	}
	if m.Added == nil || m.Added.TimeoutMS == 0 || call.Method == mcp.Listen {
		return m.server.Call(ctx, call, notify)
	}
	ctx, cancel := context.WithTimeout(ctx, time.Duration(m.Added.TimeoutMS)*time.Millisecond)
	defer cancel()
	result, err := m.server.Call(ctx, call, notify)
	if errors.Is(err, context.DeadlineExceeded) {
		err = errTimedOut
	}
	return result, err
}
