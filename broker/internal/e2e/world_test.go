package e2e

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

const apiToken = "the-api-token-of-the-tests"

// world is a broker with a self-signed certificate, and its owner.
type world struct {
	client // with a token for everything

	config    broker.Config
	log       *transcript
	transport string // of new nodes
	stop      func()
}

func newWorld(t *testing.T, changes ...func(*broker.Config)) *world {
	t.Helper()
	w := &world{client: client{t: t}, config: broker.DefaultConfig(), log: newTranscript(t, "broker")}
	w.config.DataDir, w.config.Listen, w.config.SelfSigned = t.TempDir(), "127.0.0.1:0", true
	w.config.AuthToken = apiToken
	w.config.Log, w.config.Timing.Drain = zerolog.New(w.log), time.Second
	for _, change := range changes {
		change(&w.config)
	}
	w.start()
	t.Cleanup(func() { w.stop() })
	w.connect()
	return w
}

func (w *world) start() {
	b := value(broker.New(w.config))
	w.config.Listen, w.url = b.Addr().String(), "http://"+b.Addr().String()
	if w.config.SelfSigned || w.config.TLSCert != "" {
		w.url = "https://" + b.Addr().String()
	}
	w.stop = runUntilStopped(w.t, b.Run)
}

// connect gives the world its client.
func (w *world) connect() {
	ca, _ := os.ReadFile(filepath.Join(w.config.DataDir, "tls", "ca.pem")) // plain HTTP has none
	w.http = newHTTPClient(w.t, ca)
	w.token = w.newToken(api.TokenRequest{Name: "everything"}).token
}

func newHTTPClient(t *testing.T, rootPEM []byte) *http.Client {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(rootPEM)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{
		Transport:     transport,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

func runUntilStopped(t *testing.T, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := async(func() error { return run(ctx) })
	return sync.OnceFunc(func() {
		cancel()
		if err := receive(t, done); err != nil {
			t.Errorf("Run: %v", err)
		}
	})
}

// overEachTransport runs one test over both kinds of link.
func overEachTransport(t *testing.T, test func(*testing.T, *world), changes ...func(*broker.Config)) {
	t.Parallel()
	for _, transport := range []string{"tcp", "quic"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, changes...)
			w.transport = transport
			test(t, w)
		})
	}
}

func (w *world) tryManage(method, path string, body, answer any) error {
	return api.Client{DataDir: w.config.DataDir}.Do(context.Background(), method, path, body,
		cmp.Or[any](answer, new(json.RawMessage)))
}

func (w *world) manage(method, path string, body, answer any) {
	w.t.Helper()
	if err := w.tryManage(method, path, body, answer); err != nil {
		w.t.Fatalf("%s %s: %v", method, path, err)
	}
}

func (w *world) change(node string, change fleet.Change) {
	w.t.Helper()
	w.manage(http.MethodPatch, "/v1/nodes/"+url.PathEscape(node), change, nil)
}

func (w *world) newToken(request api.TokenRequest) client {
	w.t.Helper()
	var token api.NewToken
	w.manage(http.MethodPost, "/v1/tokens", request, &token)
	return w.as(token.Secret)
}

func (w *world) newCode() (pairing api.Pairing) {
	w.manage(http.MethodPost, "/v1/pairing-codes", nil, &pairing)
	return pairing
}

func (w *world) info(node string) (info fleet.Info) {
	w.t.Helper()
	w.manage(http.MethodGet, "/v1/nodes/"+url.PathEscape(node), nil, &info)
	return info
}

func (w *world) awaitOnline(node string, online bool) {
	w.t.Helper()
	eventually(w.t, node+" online: "+encode(online), func() bool { return w.info(node).Online == online })
}

// audited leaves out the records that a slow machine adds.
func (w *world) audited(query string) []audit.Record {
	var list api.AuditList
	w.manage(http.MethodGet, "/v1/audit?"+query, nil, &list)
	return slices.DeleteFunc(list.Records, func(r audit.Record) bool { return r.Outcome == audit.Running })
}

// node is an agentlink in this process.
type node struct {
	agentlink.Identity
	world  *world
	config agentlink.Config
	log    *transcript
	stop   func()
}

func (w *world) pair(name, endpoint string) *node {
	w.t.Helper()
	pairing := w.newCode()
	n := &node{world: w, log: newTranscript(w.t, "node "+name), config: agentlink.Config{StateDir: w.t.TempDir()}}
	n.Identity = value(agentlink.Pair(context.Background(), agentlink.PairOptions{
		StateDir: n.config.StateDir, Endpoint: endpoint, Code: pairing.Code, CAPin: pairing.CAPin, Name: name,
	}))
	return n
}

// newNode pairs a node and returns when it is online.
func (w *world) newNode(name string, config agentlink.Config) *node {
	w.t.Helper()
	return w.pair(name, w.url).serve(config)
}

func (n *node) launch(config agentlink.Config) *node {
	config.StateDir = cmp.Or(config.StateDir, n.config.StateDir)
	config.Transport, config.Log = n.world.transport, zerolog.New(n.log)
	n.config = config
	n.stop = runUntilStopped(n.world.t, func(ctx context.Context) error { return agentlink.Run(ctx, config) })
	n.world.t.Cleanup(n.stop)
	return n
}

func (n *node) serve(config agentlink.Config) *node {
	n.world.t.Helper()
	n.launch(config)
	n.awaitLink(cmp.Or(n.world.transport, "tcp"))
	return n
}

func (n *node) awaitLink(transport string) {
	n.world.t.Helper()
	eventually(n.world.t, n.Name+" online over "+transport, func() bool {
		info := n.world.info(n.NodeID)
		return info.Online && info.Transport == transport
	})
}

func serving(tools ...agentlink.Tool) agentlink.Config { return agentlink.Config{Tools: tools} }

// echo answers with its arguments as it received them.
var echo = agentlink.Tool{Name: "echo", ReadOnly: true,
	Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
		return agentlink.Text(string(call.Arguments)), nil
	}}

// mirror answers with the JSON in its argument "result".
var mirror = agentlink.Tool{Name: "mirror",
	Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
		return json.RawMessage(decode[struct{ Result string }](string(call.Arguments)).Result), nil
	}}

func renamed(tool agentlink.Tool, name string, readOnly bool) agentlink.Tool {
	tool.Name, tool.ReadOnly = name, readOnly
	return tool
}

// gate is a tool whose calls wait to be released, and then echo.
type gate struct {
	started, finished, cancelled chan struct{}
	open                         chan struct{}
}

func newGate() *gate {
	const room = 1000
	return &gate{make(chan struct{}, room), make(chan struct{}, room), make(chan struct{}, room), make(chan struct{})}
}

func (g *gate) release() { close(g.open) }

func (g *gate) tool() agentlink.Tool {
	return agentlink.Tool{Name: "wait",
		Handler: func(ctx context.Context, call *agentlink.Call) (json.RawMessage, error) {
			g.started <- struct{}{}
			select {
			case <-g.open:
				g.finished <- struct{}{}
				return echo.Handler(ctx, call)
			case <-ctx.Done():
				g.cancelled <- struct{}{}
				return nil, ctx.Err()
			}
		}}
}
