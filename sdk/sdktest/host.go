// Package sdktest runs plugins against a host in memory, by the broker's own rules.
//
//	host := sdktest.New(t, newPlugin())
//	result, err := host.Call(sdktest.Owner, "hello", map[string]any{"name": "Ada"})
package sdktest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	"github.com/nexusd/nexusd/sdk"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// The broker's defaults.
const (
	maxRequest   = 16 << 20
	maxResult    = 32 << 20
	defaultQuota = 1 << 30
)

// Host is a broker with no processes, disk or nodes. It stops with its test.
type Host struct {
	// URL is where the plugins' routes are served. OwnerToken opens those of admins.
	URL string
	// Quota is each plugin's, from its first Install on. Zero means the broker's default.
	Quota int64

	*world
	as Caller // see As
}

// world is what a Host shares with those that As returns.
type world struct {
	t testing.TB

	mu      sync.Mutex
	users   map[string]*user
	plugins map[string]*installed
	nodes   []Node
	audit   []string

	published []sdk.Event
}

type installed struct {
	state *hostcore.State
	*hostcore.Instance
	stop func()
}

// New returns a host with these plugins installed.
func New(t testing.TB, plugins ...*sdk.Plugin) *Host {
	t.Helper()
	h := &Host{world: &world{t: t, plugins: map[string]*installed{}, users: map[string]*user{}}}
	h.SetUser(sdk.User{ID: sdk.FirstUser, Name: "admin", Role: sdk.Admin})
	server := httptest.NewServer(http.HandlerFunc(h.serveHTTP))
	h.URL = server.URL
	t.TempDir() // the first call sets when all are removed, which must be after the plugins have stopped
	t.Cleanup(func() {
		for _, p := range h.all() {
			p.stop()
		}
		server.Close()
	})
	for _, plugin := range plugins {
		h.must(h.Install(plugin))
	}
	return h
}

func (h *Host) must(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}

// pipe returns a connection, and the listener at its other end.
func pipe(maxMessage int) (*grpc.ClientConn, net.Listener) {
	listener := bufconn.Listen(1 << 20)
	dial := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
		return listener.DialContext(ctx)
	})
	conn, err := grpc.NewClient("passthrough:memory", append(protocol.DialOptions(maxMessage), dial)...)
	if err != nil {
		panic(err) // the options are fixed
	}
	return conn, listener
}

// intercept fails the test for a failure that the broker would log.
func (h *Host) intercept(ctx context.Context, serve func(context.Context) error) error {
	err := serve(ctx)
	if _, coded := errors.AsType[*fault.Error](err); err == nil || coded {
		return err
	}
	h.t.Error(err)
	return fault.New(fault.Internal, "Something failed unexpectedly in the host.")
}

// Install starts a plugin. If one of that name is installed, this is its next
// version: it gets the same storage and migrates it, or fails and changes nothing.
func (h *Host) Install(plugin *sdk.Plugin) (err error) {
	toPlugin, pluginEnd := pipe(maxResult)
	toHost, hostEnd := pipe(math.MaxInt32)
	server := grpc.NewServer(protocol.ServerOptions(math.MaxInt32)...)
	pb.RegisterPluginServer(server, plugin.Service(toHost, slog.New(slog.NewTextHandler(h.t.Output(), nil))))
	ctx, cancel := context.WithCancel(context.Background())
	servers := []*grpc.Server{server}
	var workers sync.WaitGroup
	workers.Go(func() { _ = server.Serve(pluginEnd) })
	p := &installed{stop: func() {
		cancel()
		for _, server := range servers {
			server.Stop()
		}
		_ = toPlugin.Close()
		_ = toHost.Close()
		workers.Wait()
	}}
	defer func() {
		if err != nil {
			p.stop()
		}
	}()

	declaration, err := hostcore.Describe(ctx, toPlugin)
	if err != nil {
		return err
	}
	old := h.find(declaration.GetName())
	if old != nil {
		p.state = old.state
	} else if p.state, err = h.newState(declaration.GetName()); err != nil {
		return err
	}
	p.Instance = hostcore.NewInstance(p.state, declaration, toPlugin)
	host := p.NewHostServer(maxRequest, h.intercept)
	servers = append(servers, host)
	workers.Go(func() { _ = host.Serve(hostEnd) })
	if err := p.Start(ctx, p.state.KV.Update); err != nil {
		return err
	}
	if old != nil {
		old.stop()
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.plugins[declaration.GetName()] = p
	workers.Go(func() {
		if err := p.Run(ctx); err != nil && ctx.Err() == nil {
			h.t.Errorf("Run of %s: %v", p.GetName(), err)
		}
	})
	workers.Go(func() { p.DeliverEvents(ctx, func(err error) { h.t.Logf("OnEvent of %s: %v", p.GetName(), err) }) })
	return nil
}

func (h *Host) newState(name string) (*hostcore.State, error) {
	kv := &memory{values: map[string][]byte{}}
	return hostcore.OpenState(hostcore.StateOptions{
		Name: name, KV: kv, Broker: fakeBroker{h, name, kv}, Key: make([]byte, 32),
		Quota: cmp.Or(h.Quota, defaultQuota), CacheDir: h.t.TempDir(), PublicURL: h.URL,
		Self: hostcore.Caller{Kind: protocol.Plugin, ID: "plugin_" + name, Name: name},
	})
}

func (h *Host) find(name string) *installed {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.plugins[name]
}

func (h *Host) all() []*installed {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Collect(maps.Values(h.plugins))
}

// Caller is who makes a call.
type Caller struct {
	// UserID says for whom the caller acts. Empty means sdk.FirstUser.
	UserID string
	// Delegated is set if someone else made the credential for that user.
	Delegated bool
	// Token is the name of an MCP token. Empty means the user in person.
	Token string
	// Credential is instead the secret of one that the tool's plugin has issued.
	Credential string
	ReadOnly   bool
	// Permissions holds PLUGIN.NAME.
	Permissions []string
	// Progress, if set, receives a tool's progress.
	Progress func(done, total float64, message string)
}

// Owner is the first user, an admin, in person.
var Owner = Caller{}

// Call calls a tool of any plugin and endpoint. sdk.Code gives an error's code.
func (h *Host) Call(caller Caller, tool string, arguments any) (sdk.Result, error) {
	return h.CallContext(h.t.Context(), caller, tool, arguments)
}

// CallContext is Call with a context that can cancel it.
func (h *Host) CallContext(ctx context.Context, caller Caller, tool string, arguments any) (sdk.Result, error) {
	var result sdk.Result
	encoded, err := json.Marshal(arguments)
	if err != nil {
		return result, err
	}
	var progress func([]byte)
	if caller.Progress != nil {
		progress = func(params []byte) {
			var report struct {
				Progress, Total float64
				Message         string
			}
			if json.Unmarshal(params, &report) == nil {
				caller.Progress(report.Progress, report.Total, report.Message)
			}
		}
	}
	known := func(p *installed) hostcore.Caller { return h.known(caller, p) }
	if caller.Credential != "" {
		holder, err := h.credentialCaller(caller.Credential)
		if err != nil {
			return result, err
		}
		known = func(p *installed) hostcore.Caller { return h.within(holder, p.Declaration) }
	}
	raw, err := h.callPlugin(ctx, known, func(t *pb.Tool) bool { return t.GetName() == tool }, encoded, progress)
	if err == nil {
		err = json.Unmarshal(raw, &result)
	}
	return result, err
}

func (h *Host) credentialCaller(secret string) (hostcore.Caller, error) {
	for _, p := range h.all() {
		for _, kind := range p.GetCredentialKinds() {
			if holder, _, err := p.state.Authenticate(kind, secret); err == nil {
				return holder, nil
			}
		}
	}
	return hostcore.Caller{}, fault.New(fault.Unauthorized, "No plugin has issued this credential.")
}

func (h *Host) callPlugin(
	ctx context.Context, caller func(*installed) hostcore.Caller, wanted func(*pb.Tool) bool, arguments []byte,
	progress func([]byte),
) ([]byte, error) {
	if string(arguments) == "null" {
		arguments = []byte("{}")
	}
	for _, p := range h.all() {
		if i := slices.IndexFunc(p.GetTools(), wanted); i >= 0 {
			return p.CallTool(ctx, caller(p), p.GetTools()[i].GetName(), arguments, progress)
		}
	}
	return nil, fault.New(fault.UnknownTool, "There is no tool of that name.")
}

func (h *Host) mustFind(plugin string) *installed {
	h.t.Helper()
	p := h.find(plugin)
	if p == nil {
		h.t.Fatalf("no plugin named %q is installed", plugin)
	}
	return p
}

// SharedContext returns a plugin's part of agentdock_context's "shared".
func (h *Host) SharedContext(caller Caller, plugin string) (json.RawMessage, error) {
	p := h.mustFind(plugin)
	return p.SharedContext(h.t.Context(), h.known(caller, p))
}

// Configure changes settings as an admin would; nil resets one. It returns what
// they then see, in which a secret shows only whether it is set.
func (h *Host) Configure(plugin string, changes map[string]any) (map[string]json.RawMessage, error) {
	p := h.mustFind(plugin)
	encoded, err := encodeEach(changes)
	if err != nil {
		return nil, err
	}
	apply := func(all []byte) error { return p.Configure(h.t.Context(), all) }
	if err := p.state.Configure(p.Declaration, encoded, apply, p.state.KV.Update); err != nil {
		return nil, err
	}
	settings, err := p.state.Settings(p.Declaration)
	shown := maps.Clone(settings.Values)
	for name, set := range settings.Secrets {
		shown[name], _ = json.Marshal(set) // a bool always encodes
	}
	return shown, err
}

// TestSettings does what "Test the connection" does in the settings' form, with these changes typed but not saved.
func (h *Host) TestSettings(plugin string, changes map[string]any) (report string, err error) {
	p := h.mustFind(plugin)
	encoded, err := encodeEach(changes)
	if err != nil {
		return "", err
	}
	err = p.state.Configure(p.Declaration, encoded, func(all []byte) error {
		answer, err := p.Invoke(h.t.Context(), p.state.Self, protocol.SettingsTestMethod, all)
		return cmp.Or(err, json.Unmarshal(answer, &report))
	}, func(func(hostcore.Tx) error) error { return nil })
	return report, err
}

func encodeEach(values map[string]any) (encoded map[string]json.RawMessage, err error) {
	encoded = map[string]json.RawMessage{}
	for name, value := range values {
		if encoded[name], err = json.Marshal(value); err != nil {
			return nil, err
		}
	}
	return encoded, nil
}

// Audited returns what plugins have audited, each as "PLUGIN.ACTION SUBJECT".
func (h *Host) Audited() []string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Clone(h.audit)
}

// StorageUses counts the reads and writes that have reached a plugin's storage.
func (h *Host) StorageUses(plugin string) int64 {
	return h.mustFind(plugin).state.KV.(*memory).uses.Load()
}
