// Package pluginhost starts and supervises plugin processes, and connects them
// to the rest of the broker. What a plugin may do is in internal/hostcore.
package pluginhost

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const keyPrefix = "plugin/"

// Options are a Host's parts and limits.
type Options struct {
	DataDir, PublicURL string
	OwnCA              string
	Store              store.Store
	Credentials        *authn.Registry
	Fleet              *fleet.Fleet
	Calls              *call.Pipeline
	Audit              *audit.Log
	Events             *event.Bus
	Log                zerolog.Logger
	// ServeMCP serves a plugin's own MCP endpoint.
	ServeMCP func(w http.ResponseWriter, r *http.Request, caller *authn.Principal, endpoint string)
	// BackUp runs before a migration that a management change triggers. outdated is as Outdated returns it.
	BackUp func(outdated string) error

	Bundled                      []Bundled
	ReservedTools, ReservedPaths []string
	ReservedCommands             []string
	Requests                     web.BodyLimits
	Quota, MaxResult             int64
	// Timeout is how long a plugin may take to start, or to answer a health check.
	Timeout time.Duration
}

// Host is all installed plugins.
type Host struct {
	opts Options
	ctx  context.Context // ends at Close
	stop context.CancelFunc
	// longRequests ends when the broker begins to stop.
	longRequests    context.Context
	endLongRequests context.CancelFunc
	// managing is a semaphore that admits one management change at a time.
	managing chan struct{}
	// changes is read-locked for the whole of each change, so that Close can wait for all.
	changes sync.RWMutex
	// deploying has the versions that are being started, by name. Guarded by managing.
	deploying map[string]*version
	leftOut   []leftOut // Open sets it
	processes sync.WaitGroup

	socketsMu       sync.Mutex
	fallbackSockets string // see socketDir
	unpackedMu      sync.Mutex
	wasUnpacked     []string // see removeUnpacked; not changed after Open

	plugins  atomic.Pointer[map[string]*plugin] // by name; replaced, never changed
	byPrefix atomic.Pointer[map[string]*plugin] // by route prefix; likewise

	guardPolicies atomic.Pointer[[]GuardPolicy]
	attached      attached
}

// record is the durable part of an installed plugin.
type record struct {
	// SHA256 is empty for a bundled plugin, which has a record only once an admin has changed it.
	SHA256  string `json:"sha256"`
	Enabled bool   `json:"enabled"`
	// Manifest lets the plugin keep its tools and routes while it is not running.
	Manifest []byte `json:"manifest"`
	// Purging is all that is left of a plugin whose data is still being deleted.
	Purging bool `json:"purging,omitempty"`
}

func readRecord(db store.Store, name string) (record, error) {
	return store.ReadJSON[record](context.Background(), db, keyPrefix+name)
}

// Open loads the installed plugins. Start runs them.
func Open(opts Options) (*Host, error) {
	var err error
	if opts.DataDir, err = filepath.Abs(opts.DataDir); err != nil {
		return nil, err
	}
	h := &Host{opts: opts, managing: make(chan struct{}, 1), deploying: map[string]*version{}}
	h.removeSockets()
	if err := h.removeUnpacked(); err != nil {
		return nil, err
	}
	h.ctx, h.stop = context.WithCancel(context.Background())
	h.longRequests, h.endLongRequests = context.WithCancel(h.ctx)
	stored, err := store.ReadAllJSON[record](h.ctx, opts.Store, keyPrefix)
	records := map[string]record{}
	for key, r := range stored {
		name := strings.TrimPrefix(key, keyPrefix)
		if r.Purging {
			err = errors.Join(err, h.finishPurge(name))
		} else {
			records[name] = r
		}
	}
	err = errors.Join(err, h.addBundled(records), h.loadGuardPolicies())
	plugins := map[string]*plugin{}
	for _, r := range records {
		err = errors.Join(err, h.load(r, plugins))
	}
	if err != nil {
		h.stop()
		return nil, fmt.Errorf("cannot load the installed plugins: %w", err)
	}
	h.publish(plugins)
	h.wasUnpacked = slices.DeleteFunc(h.wasUnpacked, func(sha256 string) bool {
		return !slices.ContainsFunc(h.versions(), func(v *version) bool { return v.enabled && v.sha256 == sha256 })
	})
	h.sweepFiles()
	return h, nil
}

func (h *Host) load(r record, into map[string]*plugin) error {
	manifest := &pb.Manifest{}
	if err := proto.Unmarshal(r.Manifest, manifest); err != nil {
		return err
	}
	declaration, err := hostcore.Declare(manifest)
	if err != nil {
		return err
	}
	p, err := h.newPlugin(manifest.GetName())
	p.version.Store(&version{declaration, h.programOf(p.name, r.SHA256), r.Enabled})
	into[p.name] = p
	return err
}

func (h *Host) newPlugin(name string) (p *plugin, err error) {
	p = &plugin{host: h, name: name, log: h.opts.Log.With().Str("plugin", name).Logger(), changed: make(chan struct{})}
	var installed context.Context
	installed, p.uninstall = context.WithCancel(h.ctx)
	p.self = authn.NewPrincipal(installed, protocol.Plugin, "plugin_"+name, name, authz.FullScope())
	h.opts.Credentials.Register(p.self)
	p.state, err = hostcore.OpenState(hostcore.StateOptions{
		Name: name, KV: storageOf(h.opts.Store, name), Broker: brokerView{p},
		Key: h.keyOf(name), Quota: h.opts.Quota,
		Self:     hostcore.Caller{Kind: protocol.Plugin, ID: p.self.ID, Name: name, Principal: p.self},
		CacheDir: h.cacheDir(name), PublicURL: h.opts.PublicURL, OwnCA: h.opts.OwnCA,
	})
	return p, err
}

func (h *Host) keyOf(name string) []byte { return h.opts.Store.Keyring().Key("plugin " + name) }

func (h *Host) cacheDir(name string) string { return filepath.Join(h.opts.DataDir, "cache", name) }

// Start runs the enabled plugins, and does not wait for them: their calls do.
func (h *Host) Start() {
	for _, p := range h.sorted() {
		if p.version.Load().enabled {
			p.supervise()
		}
	}
}

// EndLongRequests ends plugins' background work, and gives requests to their routes
// a moment more, so that a long-poll does not use up a stopping broker's drain time.
func (h *Host) EndLongRequests() { h.endLongRequests() }

// AwaitRequests waits that moment out, or for timeout if that is less. An HTTP server's own drain
// does not wait for commands, whose connections are WebSockets.
func (h *Host) AwaitRequests(timeout time.Duration) {
	ctx, cancel := context.WithTimeout(h.ctx, min(timeout, requestTimeout))
	defer cancel()
	for _, p := range h.sorted() {
		if process := p.running(); process != nil {
			process.awaitIdle(ctx, requestWork)
		}
	}
}

// Close stops every plugin, and waits for its process.
func (h *Host) Close() {
	h.stop()
	h.changes.Lock()
	defer h.changes.Unlock()
	for _, p := range h.sorted() {
		p.stopSupervising()
	}
	h.processes.Wait()
	h.removeSockets()
}

func (h *Host) sorted() []*plugin {
	byName := func(a, b *plugin) int { return strings.Compare(a.name, b.name) }
	return slices.SortedFunc(maps.Values(*h.plugins.Load()), byName)
}

// versions lists those that are installed or being deployed.
func (h *Host) versions() []*version {
	all := slices.Collect(maps.Values(h.deploying))
	for _, p := range h.sorted() {
		all = append(all, p.version.Load())
	}
	return all
}

func (h *Host) find(name string) (*plugin, error) {
	if p := (*h.plugins.Load())[name]; p != nil {
		return p, nil
	}
	return nil, fault.New(fault.NotFound, `No plugin is named %.64q. "nexusd plugin list" shows them.`, name)
}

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
	PID     int  `json:"pid"`
	Bundled bool `json:"bundled"`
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
	return p.details(), nil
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
	v := p.version.Load()
	info := v.info()
	info.Guards = p.guards()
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
