package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed/fleettest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

func errorOf[T any](_ T, err error) error { return err }

func wantCode(t *testing.T, what string, err error, code fault.Code) {
	t.Helper()
	if !fault.Is(err, code) {
		t.Errorf("%s: got %v, want %s", what, err, code)
	}
}

// fakeLink records the requests to a node's runtime.
type fakeLink struct {
	fleet.Link
	offline  bool
	failure  error
	requests []string
}

func (l *fakeLink) Status() fleet.Status { return fleet.Status{Online: !l.offline} }

func (l *fakeLink) Drop(*fault.Error) {}

func (l *fakeLink) Request(_ context.Context, _, method, target string, body mcp.Raw) (mcp.Raw, error) {
	l.requests = append(l.requests, strings.TrimSpace(method+" "+target+" "+string(body)))
	return mcp.Raw(`{}`), l.failure
}

// failingStore fails each Update after its change has run, once fail is set.
type failingStore struct {
	store.Store
	fail atomic.Bool
}

func (s *failingStore) Update(ctx context.Context, change func(store.Tx) error) error {
	return s.Store.Update(ctx, func(tx store.Tx) error {
		if err := change(tx); err != nil || !s.fail.Load() {
			return err
		}
		return errors.New("the commit failed")
	})
}

// fixture is a session of the local owner, on a broker with the node "laptop" and a plugin that is not running.
type fixture struct {
	*Session
	service *Service
	db      *failingStore
	link    *fakeLink
	laptop  *fleet.Node
}

func newFixture(t *testing.T) fixture {
	f := fixture{db: &failingStore{Store: storetest.New(t)}, link: &fakeLink{}}
	opened := fleettest.Open(t, f.db, func(*fleet.Node) fleet.Link { return f.link })
	nodes, credentials, log := opened.Fleet, opened.Credentials, opened.Options.Audit
	jobs := job.Open(job.Options{Store: f.db, Credentials: credentials, Fleet: nodes})
	t.Cleanup(jobs.Close)
	calls := call.New(call.Options{
		Fleet: nodes, Tools: toolset.New(toolset.Options{Fleet: nodes}), Audit: log, MaxResult: 1 << 10, MaxDepth: 8,
		Jobs: jobs,
	})
	t.Cleanup(calls.Close)
	plugin := &pb.Manifest{Name: "p", Permissions: []*pb.Permission{
		{Name: "sync", Holders: []string{protocol.Node}}, {Name: "usual", Standard: true},
	}}
	plugins := must.Get(pluginhost.Open(pluginhost.Options{
		DataDir: t.TempDir(), Store: f.db, Credentials: credentials, Fleet: nodes, Calls: calls, Audit: log,
		Bundled: []pluginhost.Bundled{{Manifest: plugin}},
	}))
	t.Cleanup(plugins.Close)
	f.service = &Service{
		Fleet: nodes, Credentials: credentials, Calls: calls, Plugins: plugins, Audit: log,
		PublicURL: "https://[::1]", CAPin: "PIN",
	}
	f.Session = must.Get(f.service.As(credentials.Local()))
	code := must.Get(f.CreatePairing("", false)).Code
	var err error
	f.laptop, _, err = nodes.Pair(wire.PairRequest{Code: code, DeviceID: "device-of-laptop", Name: "laptop"})
	if err != nil {
		t.Fatal(err)
	}
	return f
}

// audited lists the records of an action, each as "WHO ACTION".
func (f fixture) audited(action string) (lines []string) {
	for _, record := range must.Get(f.RecentAudit(audit.Query{Action: action, Limit: 100})).Records {
		lines = append(lines, record.Who+" "+record.Action)
	}
	return lines
}

func TestOnlyTheOwnerGetsASession(t *testing.T) {
	f := newFixture(t)
	secret := must.Get(f.CreateToken(TokenRequest{Name: "all"})).Secret
	others := []*authn.Principal{must.Get(f.service.Credentials.AuthenticateMCP(secret))}
	for _, kind := range []authn.Kind{protocol.Plugin, protocol.Node, protocol.Public, ""} {
		others = append(others, authn.NewPrincipal(t.Context(), kind, "id", "name", authz.FullScope()))
	}
	for _, other := range others {
		wantCode(t, "a "+string(other.Kind), errorOf(f.service.As(other)), fault.Forbidden)
	}
}

func TestOnlyTheHostInstallsAndResets(t *testing.T) {
	f := newFixture(t)
	remote := must.Get(f.service.As(must.Get(f.service.Credentials.AuthenticateAPI(fleettest.APIToken))))
	wantCode(t, "install", errorOf(remote.InstallPlugin(t.Context(), strings.NewReader("x"))), fault.Forbidden)
	wantCode(t, "reset", errorOf(remote.ResetOwner(t.Context(), user.Reset{})), fault.Forbidden)
	if err := f.Check(authz.UseHost, ""); err != nil {
		t.Errorf("the host is refused: %v", err)
	}
}

func TestAChangeIsAuditedUnderItsActor(t *testing.T) {
	f := newFixture(t)
	must.Get(f.CreateToken(TokenRequest{Name: "a"}))
	remote := must.Get(f.service.As(must.Get(f.service.Credentials.AuthenticateAPI(fleettest.APIToken))))
	must.Get(remote.RevokeToken("a"))
	want := []string{"owner (local) token.create", "owner (API) token.revoke"}
	if got := f.audited("token"); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAFailedCommitLeavesNeitherChangeNorRecord(t *testing.T) {
	f := newFixture(t)
	must.Get(f.CreateToken(TokenRequest{Name: "a"}))
	snapshot := func() string { return string(mcp.Encode([]any{f.Tokens(), f.Nodes()[0].Info(), f.audited("")})) }
	before := snapshot()
	f.db.fail.Store(true)
	for name, err := range map[string]error{
		"create": errorOf(f.CreateToken(TokenRequest{Name: "b"})),
		"edit":   errorOf(f.EditToken("a", ScopeChange{ReadOnly: new(true)})),
		"revoke": errorOf(f.RevokeToken("a")),
		"rename": errorOf(f.ChangeNode("laptop", fleet.Change{Name: new("desktop")})),
		"remove": errorOf(f.RemoveNode("laptop")),
	} {
		if err == nil {
			t.Errorf("%s succeeded", name)
		}
	}
	f.db.fail.Store(false)
	if after := snapshot(); after != before {
		t.Errorf("before: %s\nafter:  %s", before, after)
	}
}

func TestOnlyATokenGetsDefaultPermissions(t *testing.T) {
	f := newFixture(t)
	if got := must.Get(f.CreateToken(TokenRequest{Name: "a"})).Permissions; !slices.Equal(got, []string{"p.usual"}) {
		t.Errorf("a token has %q", got)
	}
	if got := must.Get(f.CreateToken(TokenRequest{Name: "b", Without: []string{"p.usual"}})).Permissions; len(got) > 0 {
		t.Errorf("a token without them has %q", got)
	}
	if got := must.Get(f.GrantScope(authz.ScopeSpec{})).Permissions; len(got) > 0 {
		t.Errorf("a grant has %q", got)
	}
}

func TestAnUnclearScopeIsRefused(t *testing.T) {
	f := newFixture(t)
	must.Get(f.CreateToken(TokenRequest{Name: "a"}))
	for _, scope := range []authz.ScopeSpec{
		{Nodes: []string{}}, {Tools: []string{}}, {Permissions: []string{"p.sync"}},
	} {
		err := errorOf(f.CreateToken(TokenRequest{Name: "b", ScopeSpec: scope}))
		wantCode(t, fmt.Sprintf("%#v", scope), err, fault.InvalidArgument)
	}
	for _, change := range []ScopeChange{
		{}, {Nodes: []string{}}, {Tools: []string{}}, {AllNodes: true, Nodes: []string{"laptop"}},
		{AllTools: true, Tools: []string{"x"}}, {NeverExpires: true, ExpiresAt: time.Now().Add(time.Hour)},
	} {
		wantCode(t, string(mcp.Encode(change)), errorOf(f.EditToken("a", change)), fault.InvalidArgument)
	}
}

func TestAnEditKeepsWhatItLeavesOut(t *testing.T) {
	f := newFixture(t)
	scope := authz.ScopeSpec{Nodes: []string{"laptop"}, Tools: []string{"read_*"}, Approve: true}
	created := must.Get(f.CreateToken(TokenRequest{Name: "a", ScopeSpec: scope, ExpiresAt: time.Now().Add(time.Hour)}))
	edited := must.Get(f.EditToken("a", ScopeChange{AllTools: true}))
	if len(edited.Tools) > 0 || !slices.Equal(edited.Nodes, []string{f.laptop.ID}) || !edited.Approve ||
		!edited.ExpiresAt.Equal(created.ExpiresAt) {
		t.Errorf("got %+v", edited)
	}
}

func TestANodeGetsOnlyPermissionsOfferedToNodes(t *testing.T) {
	f := newFixture(t)
	for _, change := range []fleet.Change{{Allow: []string{"p.usual"}}, {Disallow: []string{"gone.sync"}}} {
		wantCode(t, string(mcp.Encode(change)), errorOf(f.ChangeNode("laptop", change)), fault.InvalidArgument)
	}
	got := must.Get(f.ChangeNode("laptop", fleet.Change{AllowAll: true})).Permissions
	if !slices.Equal(got, []string{"p.sync"}) {
		t.Errorf("got %q", got)
	}
}

func TestPairingCommands(t *testing.T) {
	pairing := must.Get(newFixture(t).CreatePairing("", true))
	arguments := " pair --endpoint 'https://[::1]' --code " + pairing.Code
	if pairing.Command != "agentlink"+arguments+" --ca-pin PIN" ||
		pairing.AgentDockCommand != "agentdock nexus"+arguments ||
		!slices.Equal(pairing.Permissions, []string{"p.sync"}) {
		t.Errorf("got %+v", pairing)
	}
}

func TestRuntimeRequests(t *testing.T) {
	f := newFixture(t)
	runtime := f.Runtime("laptop")
	must.Get(runtime.Tasks(t.Context(), "", "5"))
	must.Get(runtime.SkillFile(t.Context(), "a b", "", "docs/x.md"))
	must.Get(runtime.SetVariable(t.Context(), "wiki", "KEY", "hunter22"))
	want := []string{
		"GET /internal/runtime/tasks?limit=5",
		"GET /internal/runtime/skills/a%20b/files/docs/x.md",
		`POST /internal/runtime/mcp {"value":"hunter22","key":"KEY","action":"env_set","name":"wiki"}`,
	}
	if !slices.Equal(f.link.requests, want) {
		t.Errorf("got %q", f.link.requests)
	}
	log := string(mcp.Encode(must.Get(f.RecentAudit(audit.Query{Limit: 100}))))
	if !strings.Contains(log, "wiki KEY") || strings.Contains(log, "hunter22") {
		t.Errorf("the audit log has %s", log)
	}
}

func TestRuntimeRefusalsSendNothing(t *testing.T) {
	f := newFixture(t)
	runtime := f.Runtime("laptop")
	for _, name := range []string{
		"", "..", ". .", "a/b", `a\b`, "%2e%2e", "a%2Fb", "a\n", "\xff", strings.Repeat("a", 256),
	} {
		wantCode(t, "the task "+name, errorOf(runtime.DeleteTask(t.Context(), name)), fault.InvalidArgument)
		wantCode(t, "the server "+name, errorOf(runtime.Variables(t.Context(), name)), fault.InvalidArgument)
	}
	long := strings.Repeat("v", maxRuntimeBody)
	wantCode(t, "a long value", errorOf(runtime.SetVariable(t.Context(), "wiki", "KEY", long)), fault.RequestTooLarge)
	f.link.offline = true
	wantCode(t, "offline", errorOf(runtime.Servers(t.Context())), fault.NodeOffline)
	must.Get(f.ChangeNode("laptop", fleet.Change{Enabled: new(false)}))
	wantCode(t, "disabled", errorOf(runtime.Servers(t.Context())), fault.NodeDisabled)
	if len(f.link.requests) > 0 {
		t.Errorf("the node got %q", f.link.requests)
	}
}

func TestANodesErrorDoesNotQuoteTheValue(t *testing.T) {
	f := newFixture(t)
	f.link.failure = fault.New(fault.InvalidArgument, `Bad value "hunter22".`)
	err := errorOf(f.Runtime("laptop").SetVariable(t.Context(), "wiki", "KEY", "hunter22"))
	if err == nil || !strings.Contains(err.Error(), "Bad value") || strings.Contains(err.Error(), "hunter") {
		t.Errorf("got %v", err)
	}
}
