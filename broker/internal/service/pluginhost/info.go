package pluginhost

import (
	"time"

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
)

// Info is what the owner sees of a plugin.
type Info struct {
	Name        string `json:"name"`
	Version     string `json:"version"`
	Description string `json:"description"`
	// State is starting, running, migrating, restarting, crash_loop or disabled.
	State string `json:"state"`
	// PID is zero unless a process takes calls.
	PID       int    `json:"pid"`
	Bundled   bool   `json:"bundled"`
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
}

// List describes the plugins, by name.
func (h *Host) List() []Info {
	list := []Info{}
	for _, p := range h.sorted() {
		list = append(list, p.info())
	}
	return list
}

// Info describes one plugin.
func (h *Host) Info(name string) (Info, error) {
	p, err := h.find(name)
	if err != nil {
		return Info{}, err
	}
	return p.info(), nil
}

func orEmpty[T any](list []T) []T { return append([]T{}, list...) }

func (p *plugin) info() Info {
	v := p.version.Load()
	info := Info{
		Name: p.name, Version: v.GetVersion(), Description: v.GetDescription(), Bundled: v.bundled != nil,
		SHA256: v.sha256, Tools: []string{}, Uses: v.GetUses(),
		Routes: orEmpty(v.GetRoutes()), Endpoints: orEmpty(v.GetEndpoints()), Pages: orEmpty(v.GetPages()),
		Permissions: v.allPermissions(),
	}
	for _, tool := range v.GetTools() {
		info.Tools = append(info.Tools, tool.GetName())
	}
	info.StoredBytes, _ = p.state.Used() // a list must not fail for one plugin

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
	case !v.enabled:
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
	return info
}
