package pluginhost

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// The states of a plugin.
const (
	Starting   = "starting"
	Running    = "running"
	Migrating  = "migrating"
	Restarting = "restarting"
	CrashLoop  = "crash_loop"
	Disabled   = "disabled"
	// NotInstalled is that of a program which has only been inspected.
	NotInstalled = "not_installed"
)

// Info is what an admin sees of a plugin.
type Info struct {
	Name        string `json:"name"`
	Version     string `json:"version"`
	Description string `json:"description"`
	// State is starting, running, migrating, restarting, crash_loop, disabled or not_installed.
	State string `json:"state"`
	// PID is zero unless a process takes calls.
	PID int `json:"pid"`
	// Broker is the member of a cluster that runs the plugin, and that PID, Restarts, LastError and Log are from.
	Broker  cluster.ID `json:"broker,omitzero"`
	Bundled bool       `json:"bundled"`
	// PerUser is set if each user has data of their own in it.
	PerUser   bool   `json:"per_user"`
	SHA256    string `json:"sha256,omitempty"`
	Restarts  int    `json:"restarts"`
	LastError string `json:"last_error,omitempty"`
	// Log holds the last lines of the running process, or else of the one that failed.
	Log         []string         `json:"log"`
	StoredBytes int64            `json:"stored_bytes"`
	Tools       []string         `json:"tools"`
	Routes      []*pb.Route      `json:"routes"`
	Endpoints   []*pb.Endpoint   `json:"endpoints"`
	Pages       []*pb.Page       `json:"pages"`
	Permissions []*pb.Permission `json:"permissions"`
	Uses        *pb.Uses         `json:"uses"`
	// Events are those that it publishes.
	Events []*pb.EventType `json:"events"`
	// Shadows is left out of a list of plugins.
	Shadows []Shadow `json:"shadows,omitempty"`
	// Commands are the words that it adds after "nexusd".
	Commands []string    `json:"commands"`
	Guards   []GuardInfo `json:"guards"`
}

// List describes the plugins, by name.
func (h *Host) List() []Info {
	list, _ := status[[]Info](h, "list", order{}) // listing never fails
	return orEmpty(list)
}

func (h *Host) list(ctx context.Context, _ order) (any, error) {
	h.gatherGuardFailures(ctx)
	list := []Info{}
	for _, p := range h.sorted() {
		list = append(list, p.info())
	}
	return list, nil
}

// Info describes one plugin.
func (h *Host) Info(name string) (Info, error) { return status[Info](h, "info", order{Name: name}) }

func (h *Host) info(ctx context.Context, o order) (any, error) {
	h.gatherGuardFailures(ctx)
	p, err := h.find(o.Name)
	if err != nil {
		return nil, err
	}
	return p.details(), nil
}

// ToolsOf names a plugin's tools. One that is gone has none.
func (h *Host) ToolsOf(name string) []string {
	p, err := h.find(name)
	if err != nil {
		return nil
	}
	return p.version.Load().info().Tools
}

// runState is what a page needs to know of its plugin's process.
type runState struct {
	Ready bool   `json:"ready"`
	State string `json:"state"`
	// StartedAt tells the process from any other.
	StartedAt int64 `json:"started_at"`
}

func (h *Host) state(_ context.Context, o order) (any, error) {
	p, err := h.find(o.Name)
	if err != nil {
		return nil, err
	}
	var info Info
	run := runState{Ready: p.describeProcess(&info)}
	run.State = info.State
	if process := p.running(); process != nil {
		run.StartedAt = process.startedAt.UnixNano()
	}
	return run, nil
}

func (p *plugin) details() Info {
	info := p.info()
	info.Shadows = p.host.shadowsOf(p.version.Load().Declaration)
	return info
}

func orEmpty[T any](list []T) []T { return append([]T{}, list...) }

// info has what the declaration tells.
func (v *version) info() Info {
	info := Info{
		Name: v.GetName(), Version: v.GetVersion(), Description: v.GetDescription(), Bundled: v.bundled != nil,
		PerUser: v.GetPerUser(), SHA256: v.sha256, Tools: []string{}, Log: []string{}, Uses: v.GetUses(),
		Routes: orEmpty(v.GetRoutes()), Endpoints: orEmpty(v.GetEndpoints()), Pages: orEmpty(v.GetPages()),
		Permissions: v.allPermissions(), Events: orEmpty(v.PublishedTypes()),
		Commands: orEmpty(hostcore.TopLevelNames(v.GetCommands())),
		Guards:   v.guards(),
	}
	for _, tool := range v.GetTools() {
		info.Tools = append(info.Tools, tool.GetName())
	}
	return info
}

func (p *plugin) info() Info {
	info := p.version.Load().info()
	info.Guards = p.guards()
	info.StoredBytes, _ = p.state.Used() // a list must not fail for one plugin
	if p.host.leads() {
		info.Broker = p.host.opts.Cluster.Self()
	}
	p.describeProcess(&info)
	return info
}

func (p *plugin) describeProcess(info *Info) (ready bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	info.Restarts = p.restarts
	info.LastError = p.lastError
	info.Log = orEmpty(p.lastLines)
	running := p.current != nil && p.current.ctx.Err() == nil
	// One that keeps failing soon after its start is in a loop even while it runs.
	looping := p.failures >= crashLoopFailures && (!running || time.Since(p.current.startedAt) < stableAfter)
	if running {
		info.PID = p.current.child.pid()
	}
	switch {
	case p.migrating:
		info.State = Migrating
	case !p.version.Load().enabled:
		info.State = Disabled
	case looping:
		info.State = CrashLoop
	case running:
		info.State = Running
		info.Log = orEmpty(p.current.lastLines())
	case p.failures > 0 || p.current != nil:
		info.State = Restarting
	default:
		info.State = Starting
	}
	return p.ready()
}
