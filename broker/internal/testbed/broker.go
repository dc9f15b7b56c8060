package testbed

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

const APIToken = "the-api-token-of-the-tests"

// Broker is a broker with a self-signed certificate, and its owner.
type Broker struct {
	Client // with a token for everything

	Config    broker.Config
	Log       *check.Transcript
	Transport string // of new nodes
	Stop      func()
}

func NewBroker(t *testing.T, changes ...func(*broker.Config)) *Broker {
	t.Helper()
	b := &Broker{Client: Client{T: t}, Config: broker.DefaultConfig(), Log: check.NewTranscript(t, "broker")}
	b.Config.DataDir, b.Config.Listen, b.Config.SelfSigned = t.TempDir(), "127.0.0.1:0", true
	b.Config.AuthToken = APIToken
	b.Config.Log, b.Config.Timing.Drain = zerolog.New(b.Log), time.Second
	for _, change := range changes {
		change(&b.Config)
	}
	b.Start()
	t.Cleanup(func() { b.Stop() })
	b.HTTP = b.NewHTTPClient()
	b.Token = b.NamedToken("everything").Token
	return b
}

// Start starts the broker from Config, at the address that it had before.
func (b *Broker) Start() {
	server := must.Get(broker.New(b.Config))
	b.Config.Listen = server.Addr().String()
	b.URL = "http://" + b.Config.Listen
	if b.Config.SelfSigned || b.Config.TLSCert != "" {
		b.URL = "https://" + b.Config.Listen
	}
	b.Stop = RunUntilStopped(b.T, server.Run)
}

// Restart stops the broker and starts it again.
func (b *Broker) Restart() {
	b.Stop()
	b.Start()
}

// NewHTTPClient returns a client that trusts the broker, and has connections of its own.
func (b *Broker) NewHTTPClient() *http.Client {
	ca, _ := os.ReadFile(filepath.Join(b.Config.DataDir, "tls", "ca.pem")) // plain HTTP has none
	return NewHTTPClient(b.T, ca)
}

func RunUntilStopped(t *testing.T, run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := Async(func() error { return run(ctx) })
	return sync.OnceFunc(func() {
		cancel()
		if err := check.Receive(t, done); err != nil {
			t.Errorf("Run: %v", err)
		}
	})
}

// OverEachTransport runs one test over both kinds of link.
func OverEachTransport(t *testing.T, test func(*testing.T, *Broker), changes ...func(*broker.Config)) {
	t.Parallel()
	for _, transport := range []string{"tcp", "quic"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			b := NewBroker(t, changes...)
			b.Transport = transport
			test(t, b)
		})
	}
}

func (b *Broker) TryManage(method, path string, body, answer any) error {
	return api.Client{DataDir: b.Config.DataDir}.Do(context.Background(), method, path, body,
		cmp.Or[any](answer, new(json.RawMessage)))
}

func (b *Broker) Manage(method, path string, body, answer any) {
	b.T.Helper()
	if err := b.TryManage(method, path, body, answer); err != nil {
		b.T.Fatalf("%s %s: %v", method, path, err)
	}
}

func (b *Broker) ChangeNode(node string, change fleet.Change) {
	b.T.Helper()
	b.Manage(http.MethodPatch, "/v1/nodes/"+url.PathEscape(node), change, nil)
}

func (b *Broker) NewToken(request admin.TokenRequest) Client {
	b.T.Helper()
	var token admin.NewToken
	b.Manage(http.MethodPost, "/v1/tokens", request, &token)
	return b.WithToken(token.Secret)
}

// NamedToken returns a client with a new token for everything.
func (b *Broker) NamedToken(name string) Client {
	b.T.Helper()
	return b.ScopedToken(name, authz.ScopeSpec{})
}

// ScopedToken returns a client with a new token for this scope.
func (b *Broker) ScopedToken(name string, scope authz.ScopeSpec) Client {
	b.T.Helper()
	return b.NewToken(admin.TokenRequest{Name: name, ScopeSpec: scope})
}

func (b *Broker) NewPairingCode() (pairing admin.Pairing) {
	b.Manage(http.MethodPost, "/v1/pairing-codes", nil, &pairing)
	return pairing
}

func (b *Broker) NodeInfo(node string) (info fleet.Info) {
	b.T.Helper()
	b.Manage(http.MethodGet, "/v1/nodes/"+url.PathEscape(node), nil, &info)
	return info
}

func (b *Broker) AwaitOnline(node string, online bool) {
	b.T.Helper()
	check.Eventually(b.T, node+" online: "+must.Encode(online), func() bool { return b.NodeInfo(node).Online == online })
}

// AuditRecords leaves out the records that a slow machine adds.
func (b *Broker) AuditRecords(query string) []audit.Record {
	var list audit.Page
	b.Manage(http.MethodGet, "/v1/audit?"+query, nil, &list)
	return slices.DeleteFunc(list.Records, func(r audit.Record) bool { return r.Outcome == audit.Running })
}

func (b *Broker) NewApprovalToken(name string) Client {
	return b.ScopedToken(name, authz.ScopeSpec{Approve: true})
}

func (b *Broker) AwaitApprovals(count int) []approval.Call {
	b.T.Helper()
	var list api.ApprovalList
	check.Eventually(b.T, fmt.Sprint(count, " calls that wait"), func() bool {
		b.Manage(http.MethodGet, "/v1/approvals", nil, &list)
		return len(list.Approvals) == count
	})
	return list.Approvals
}

func (b *Broker) Grants() []authn.Grant {
	var list api.GrantList
	b.Manage(http.MethodGet, "/v1/grants", nil, &list)
	return list.Grants
}

// FastHeartbeat shortens the heartbeat, and waits for ever for a node's return.
func FastHeartbeat(c *broker.Config) {
	c.Timing.Heartbeat, c.Timing.Silence = 200*time.Millisecond, 1500*time.Millisecond
	c.Timing.Grace, c.Timing.ReconnectWait = time.Hour, time.Hour
}
