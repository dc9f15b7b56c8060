package testbed

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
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
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// APIToken opens a Broker's management API over the network.
const APIToken = "the-api-token-of-the-tests"

// Broker is a broker in this process, with a self-signed certificate and no bundled plugins.
type Broker struct {
	Client // with a token for everything

	Config    broker.Config
	Log       *check.Transcript
	Transport string // of new nodes: "tcp", which "" means too, or "quic"
	Stop      func()

	balancer *balancer // nil for one broker
}

// NewBroker starts a broker, which stops when the test ends. The changes apply to its configuration first.
func NewBroker(t *testing.T, changes ...func(*broker.Config)) *Broker {
	t.Helper()
	b := startBroker(t, Balanced(), changes...)
	b.Token = b.NamedToken("everything").Token
	return b
}

func startBroker(t *testing.T, balanced bool, changes ...func(*broker.Config)) *Broker {
	t.Helper()
	b := &Broker{Client: Client{T: t}, Config: broker.DefaultConfig(), Log: check.NewTranscript(t, "broker")}
	b.Config.DataDir = t.TempDir()
	b.Config.Listen = fmt.Sprint("127.0.0.1:", FreePort()) // so that no other test takes it during a Restart
	b.Config.SelfSigned = true
	b.Config.AuthToken = APIToken
	b.Config.Log = zerolog.New(b.Log)
	b.Config.Timing.Drain, b.Config.Timing.DrainDelay = time.Second, 0
	b.Config.PasswordKiB = passwordKiB
	for _, change := range changes {
		change(&b.Config)
	}
	if balanced {
		b.balancer = newBalancer(t, b.Config.DataDir)
	}
	b.Start()
	t.Cleanup(func() { b.Stop() })
	b.HTTP = b.NewHTTPClient()
	return b
}

// Start starts the broker from Config, at the address that it had before.
func (b *Broker) Start() {
	if b.balancer != nil {
		b.startBalanced()
	} else {
		server := must.Get(broker.New(b.Config))
		b.Config.Listen = server.Addr().String()
		b.Stop = RunUntilStopped(b.T, server.Run)
	}
	b.URL = b.address()
}

func (b *Broker) address() string {
	if b.Config.SelfSigned || b.Config.TLSCert != "" {
		return "https://" + b.Config.Listen
	}
	return "http://" + b.Config.Listen
}

// Restart stops the broker and starts it again.
func (b *Broker) Restart() {
	b.Stop()
	b.Start()
}

// RestartAfterWriting changes the stored data while the broker is stopped.
func (b *Broker) RestartAfterWriting(key, value string) {
	b.Stop()
	write := func(tx store.Tx) error { return tx.Set(key, []byte(value)) }
	if b.balancer != nil {
		b.balancer.transact(write)
	} else {
		db := must.Get(badger.Open(b.Config.DataDir, zerolog.Nop()))
		must.Do(errors.Join(db.Update(context.Background(), write), db.Close()))
	}
	b.Start()
}

// NewHTTPClient returns a client that trusts the broker, and has connections of its own.
func (b *Broker) NewHTTPClient() *http.Client {
	ca, _ := os.ReadFile(filepath.Join(b.Config.DataDir, "tls", "ca.pem")) // plain HTTP has none
	return NewHTTPClient(b.T, ca)
}

// RunUntilStopped calls run in a goroutine. stop cancels it, waits, and fails the test if run has failed.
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

// OverEachTransport runs a test in parallel, on one broker whose nodes use TCP and one whose nodes use QUIC.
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

// TryManage makes a management request on the local socket. answer may be nil.
func (b *Broker) TryManage(method, path string, body, answer any) error {
	local := api.Client{DataDir: b.Config.DataDir}
	if b.balancer != nil {
		local.DataDir = b.balancer.nextDataDir()
	}
	return local.Do(context.Background(), method, path, body,
		cmp.Or[any](answer, new(json.RawMessage)))
}

// Manage is TryManage for a request that must succeed.
func (b *Broker) Manage(method, path string, body, answer any) {
	b.T.Helper()
	if err := b.TryManage(method, path, body, answer); err != nil {
		b.T.Fatalf("%s %s: %v", method, path, err)
	}
}

// ChangeNode renames, tags, disables or enables a node.
func (b *Broker) ChangeNode(node string, change fleet.Change) {
	b.T.Helper()
	b.Manage(http.MethodPatch, "/v1/nodes/"+url.PathEscape(node), change, nil)
}

// NewToken returns a client with a new token.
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

// NewPairingCode makes a code for one node.
func (b *Broker) NewPairingCode() (pairing admin.Pairing) {
	b.Manage(http.MethodPost, "/v1/pairing-codes", nil, &pairing)
	return pairing
}

// NodeInfo describes the node with this name or id.
func (b *Broker) NodeInfo(node string) (info fleet.Info) {
	b.T.Helper()
	b.Manage(http.MethodGet, "/v1/nodes/"+url.PathEscape(node), nil, &info)
	return info
}

// AwaitOnline waits until a node is online, or offline.
func (b *Broker) AwaitOnline(node string, online bool) {
	b.T.Helper()
	if online { // once one broker says so, a call through any must work
		check.Eventually(b.T, node+" online", func() bool { return b.NodeInfo(node).Online })
	} else {
		b.AwaitEverywhere(node+" offline", func() bool { return !b.NodeInfo(node).Online })
	}
}

// AuditRecords lists the records that match a query. It leaves out those of running calls, which only a slow machine
// adds. AuditRecords lists the records that match a query. It leaves out those of running calls, which only a slow
// machine adds.
func (b *Broker) AuditRecords(query string) []audit.Record {
	var list audit.Page
	b.Manage(http.MethodGet, "/v1/audit?"+query, nil, &list)
	return slices.DeleteFunc(list.Records, func(r audit.Record) bool { return r.Outcome == audit.Running })
}

// NewApprovalToken returns a client whose destructive calls wait for the owner.
func (b *Broker) NewApprovalToken(name string) Client {
	return b.ScopedToken(name, authz.ScopeSpec{Approve: true})
}

// AwaitApprovals waits until exactly count calls wait for the owner, and returns them.
func (b *Broker) AwaitApprovals(count int) []approval.Call {
	b.T.Helper()
	var list api.ApprovalList
	check.Eventually(b.T, fmt.Sprint(count, " calls that wait"), func() bool {
		b.Manage(http.MethodGet, "/v1/approvals", nil, &list)
		return len(list.Approvals) == count
	})
	return list.Approvals
}

// Grants lists the OAuth grants.
func (b *Broker) Grants() []authn.Grant {
	var list api.GrantList
	b.Manage(http.MethodGet, "/v1/grants", nil, &list)
	return list.Grants
}

// FastHeartbeat is a change for NewBroker: it notices a lost link quickly, and waits an hour for the node's return.
func FastHeartbeat(c *broker.Config) {
	c.Timing.Heartbeat = 200 * time.Millisecond
	c.Timing.Silence = 1500 * time.Millisecond
	c.Timing.Grace = time.Hour
	c.Timing.ReconnectWait = time.Hour
}

var passwordKiB uint32

// CheapenPasswords makes each Broker hash passwords in almost no time. It is for the TestMain of a package whose tests
// sign in often, and test no sign-in's limits or races.
func CheapenPasswords() { passwordKiB = 64 }
