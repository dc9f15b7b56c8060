// Package pluginhost starts and supervises plugin processes, and connects them
// to the rest of the broker. What a plugin may do is in internal/hostcore.
package pluginhost

import (
	"context"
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
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/clock"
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
	Cluster            *cluster.Cluster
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
	// PeerSilence is how long it takes for a broker to be given up.
	PeerSilence time.Duration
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

	// term is set while this broker leads, and ends with that.
	term atomic.Pointer[context.Context]
	// served is set once the bundled plugins have been able to take calls.
	served atomic.Bool
	// commands counts those that are running for this broker's callers.
	commands atomic.Int32
	membership
}

// record is the durable part of an installed plugin.
type record struct {
	// SHA256 is empty for a bundled plugin, which has a record only once an admin has changed it.
	SHA256  string `json:"sha256"`
	Enabled bool   `json:"enabled"`
	// Manifest lets the plugin keep its tools and routes while it is not running.
	Manifest []byte `json:"manifest"`
	// Deployment is new with each install, enable and restart in a cluster, so that every guard process is replaced.
	Deployment string `json:"deployment,omitempty"`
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
	h.bulletin.Store(&bulletin{})
	if err := h.load(); err != nil {
		h.Close()
		return nil, fmt.Errorf("cannot load the installed plugins: %w", err)
	}
	h.wasUnpacked = slices.DeleteFunc(h.wasUnpacked, func(sha256 string) bool {
		return !slices.ContainsFunc(h.versions(), func(v *version) bool { return v.enabled && v.sha256 == sha256 })
	})
	return h, h.tidyFiles()
}

func (h *Host) load() error {
	h.plugins.Store(&map[string]*plugin{})
	var records map[string]record
	var purging []string
	if err := h.opts.Store.View(h.ctx, func(tx store.Tx) (err error) {
		records, purging, err = readRecords(tx)
		return err
	}); err != nil {
		return err
	}
	h.leaveOutDisplaced(records)
	h.unpublished = true
	if h.opts.Cluster != nil {
		return h.join()
	}
	h.term.Store(&h.ctx)
	for _, name := range purging {
		if err := h.finishPurge(name); err != nil {
			return err
		}
	}
	_, err := h.mirror(h.ctx)
	return err
}

// versionOf returns the version that a record describes, which is known if it is the same.
func (h *Host) versionOf(r record, known *version) (*version, error) {
	manifest := &pb.Manifest{}
	if err := proto.Unmarshal(r.Manifest, manifest); err != nil {
		return nil, err
	}
	prog := h.programOf(manifest.GetName(), r.SHA256)
	if known != nil && known.program == prog && known.enabled == r.Enabled && known.deployment == r.Deployment &&
		proto.Equal(known.Manifest, manifest) {
		return known, nil
	}
	declaration, err := hostcore.Declare(manifest)
	return &version{declaration, prog, r.Enabled, r.Deployment}, err
}

func (h *Host) newPlugin(name string) (p *plugin, err error) {
	p = &plugin{host: h, name: name, log: h.opts.Log.With().Str("plugin", name).Logger(), changed: make(chan struct{})}
	p.guarding.changed = make(chan struct{}, 1)
	p.guarding.untilNext, p.guarding.nextReady = context.WithCancel(context.Background())
	p.installed, p.uninstall = context.WithCancel(h.ctx)
	p.self = authn.NewPrincipal(p.installed, protocol.Plugin, "plugin_"+name, name, authz.FullScope())
	h.opts.Credentials.Register(p.self)
	p.state, err = hostcore.OpenState(hostcore.StateOptions{
		Name: name, KV: storageOf(h.opts.Store, name), Broker: brokerView{p}, Shared: h.sharing(p),
		Key: h.keyOf(name), Quota: h.opts.Quota,
		Self:     hostcore.Caller{Kind: protocol.Plugin, ID: p.self.ID, Name: name, Principal: p.self},
		CacheDir: h.cacheDir(name), PublicURL: h.opts.PublicURL, OwnCA: h.opts.OwnCA,
	})
	return p, err
}

func (h *Host) sharing(p *plugin) hostcore.Sharing {
	if h.opts.Cluster == nil {
		return nil
	}
	return brokerView{p}
}

func (h *Host) keyOf(name string) []byte { return h.opts.Store.Keyring().Key("plugin " + name) }

func (h *Host) cacheDir(name string) string { return filepath.Join(h.cachesDir(), name) }

func (h *Host) cachesDir() string { return filepath.Join(h.opts.DataDir, "cache") }

// Start runs the enabled plugins, and does not wait for them: their calls do.
func (h *Host) Start() {
	if h.opts.Cluster == nil {
		h.superviseEnabled()
		return
	}
	for _, p := range h.sorted() {
		p.guarding.awaited.Store(true)
	}
	h.started.Store(true)
	var leading context.Context
	leading, h.resign = context.WithCancel(h.ctx)
	h.workers.Go(func() {
		h.opts.Cluster.Lead(leading, leaseName, h.lead)
		h.retired.Store(true)
	})
	h.publishGuardTargets()
}

func (h *Host) superviseEnabled() {
	for _, p := range h.sorted() {
		if p.version.Load().enabled {
			p.supervise()
		}
	}
}

// EndLongRequests ends plugins' background work, and gives requests to their routes
// a moment more, so that a long-poll does not use up a stopping broker's drain time.
// In a cluster, another broker takes over the plugins.
func (h *Host) EndLongRequests() {
	h.handOver()
	h.endLongRequests()
}

// AwaitRequests waits that moment out, or for timeout if that is less. An HTTP server's own drain
// does not wait for commands, whose connections are WebSockets. Nor does it know of other brokers' calls, which get
// all of timeout.
func (h *Host) AwaitRequests(timeout time.Duration) {
	ctx, cancel := context.WithTimeout(h.ctx, timeout)
	defer cancel()
	// Until it has stepped down, a leader still lends new turns.
	lends := func() bool { return h.resigned.Load() && !h.retired.Load() || h.lending.Load() > 0 }
	for began := time.Now(); lends() || h.commands.Load() > 0 && time.Since(began) < requestTimeout; {
		if !clock.Sleep(ctx, idlePoll) {
			return
		}
	}
}

// Close stops every plugin, and waits for its process.
func (h *Host) Close() {
	h.stop()
	if h.peers != nil {
		h.peers.stop()
	}
	h.relaying.Wait()
	h.workers.Wait()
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
