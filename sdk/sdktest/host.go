// Package sdktest runs plugins against a host in memory, by the broker's own rules.
//
//	host := sdktest.New(t, newPlugin())
//	result, err := host.Call(sdktest.Owner, "hello", map[string]any{"name": "Ada"})
package sdktest

import (
	"cmp"
	"context"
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
	// URL is where the plugins' routes are served. OwnerToken opens the owner's.
	URL string
	// Quota is each plugin's, from its first Install on. Zero means the broker's default.
	Quota int64

	t testing.TB

	mu      sync.Mutex
	plugins map[string]*installed
	nodes   []Node
	audit   []string
}

type installed struct {
	state *hostcore.State
	*hostcore.Instance
	stop func()
}

// New returns a host with these plugins installed.
func New(t testing.TB, plugins ...*sdk.Plugin) *Host {
	t.Helper()
	h := &Host{t: t, plugins: map[string]*installed{}}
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
		if err := h.Install(plugin); err != nil {
			t.Fatal(err)
		}
	}
	return h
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

// guard fails the test for a failure that the broker would log.
func (h *Host) guard(ctx context.Context, serve func(context.Context) error) error {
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
	host := p.NewHostServer(maxRequest, h.guard)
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
