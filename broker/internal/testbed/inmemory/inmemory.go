// Package inmemory wires a real pipeline and fleet to nodes that have no connection, for quick tests of routing.
package inmemory

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/service/fleettools"
	"github.com/nexusd/nexusd/broker/internal/testbed/fleettest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Broker is the routing layer of a broker, over a temporary store.
type Broker struct {
	*call.Pipeline
	Credentials *authn.Registry
	Store       store.Store

	fleet *fleettest.Fleet
}

// New returns a Broker that is closed with the test.
func New(t testing.TB) *Broker {
	f := fleettest.New(t, func(*fleet.Node) fleet.Link { return &Link{} })
	f.Options.Catalog.Reserved = toolset.BuiltinNames()
	nodes, log := f.Fleet, f.Options.Audit
	b := &Broker{Credentials: f.Credentials, Store: f.Options.Store, fleet: f}
	jobs := job.Open(job.Options{
		Store: f.Options.Store, Credentials: f.Credentials, Fleet: nodes, MaxResult: 1 << 20, MaxSize: 8 << 20,
		RecordAfter: 3 * time.Second, ResumeWithin: time.Minute,
	})
	b.Pipeline = call.New(call.Options{
		Fleet: nodes, Jobs: jobs, Audit: log, MaxResult: 1 << 20, MaxDepth: 32,
		Tools:     toolset.New(toolset.Options{Fleet: nodes, MaxListed: 100, Builtins: fleettools.Definitions}),
		Approvals: &approval.Queue{Audit: log, Timeout: time.Minute},
		Results:   memory.NewPool(8 << 20), ArgumentCopies: memory.NewPool(1 << 20),
		Sealer: f.Options.Store.Keyring().Sealer("request states"), StateTTL: time.Minute,
		LinkKey: f.Options.Store.Keyring().Key("resource links"),
	})
	t.Cleanup(b.Close)
	must.Do(jobs.Start(b.Pipeline))
	t.Cleanup(jobs.Close)
	fleettools.Register(b.Pipeline)
	return b
}

// AddNode pairs a node whose one server, "app", has these tools. Those whose names start with "read" only read.
func (b *Broker) AddNode(name string, tools ...string) (*fleet.Node, *Link) {
	return b.AddNodeFor(b.fleet.Owner.User(), name, tools...)
}

// AddNodeFor is AddNode for a user's node.
func (b *Broker) AddNodeFor(user authz.User, name string, tools ...string) (*fleet.Node, *Link) {
	node, _ := b.fleet.AddFor(user, name, wire.NodeKind)
	server := wire.Server{Name: "app", Status: wire.ServerReady}
	for _, tool := range tools {
		const definition = `{"name":%q,"inputSchema":{"type":"object"},"annotations":{"readOnlyHint":%t}}`
		server.Tools = append(server.Tools, fmt.Appendf(nil, definition, tool, strings.HasPrefix(tool, "read")))
	}
	must.Do(node.Announce(wire.Manifest{Servers: []wire.Server{server}}))
	return node, node.Link.(*Link)
}

// Token creates a token, and returns its principal.
func (b *Broker) Token(scope authz.ScopeSpec) *authn.Principal {
	return b.TokenFor(b.fleet.Owner.User(), scope)
}

// AddMember adds a member who reaches only their own nodes.
func (b *Broker) AddMember(name string) authz.User {
	user := authz.User{ID: "user_" + name, Name: name, Role: authz.Member}
	b.Credentials.SetUser(user)
	return user
}

// TokenFor is Token for a user's token.
func (b *Broker) TokenFor(user authz.User, scope authz.ScopeSpec) *authn.Principal {
	_, secret, err := b.Credentials.CreateFor(b.Credentials.Local(), user.ID, rand.Text(), scope, time.Time{})
	must.Do(err)
	return must.Get(b.Credentials.AuthenticateMCP(secret))
}

// Outcomes returns those of a caller's audit records.
func (b *Broker) Outcomes(caller *authn.Principal) (outcomes []string) {
	page := must.Get(b.Audit.Recent(audit.Query{Who: caller.ID, Limit: 100}))
	for _, record := range page.Records {
		outcomes = append(outcomes, record.Outcome)
	}
	return outcomes
}

// Link stands in for a node. It has no files.
type Link struct {
	fleet.Link
	// Calls counts the calls and runtime requests that arrived.
	Calls atomic.Int64
	// Answer, if set, replaces the default result, which repeats the call's tool and arguments.
	Answer func(context.Context, wire.Call) (mcp.Raw, error)
}

// Call implements fleet.Link.
func (l *Link) Call(ctx context.Context, sent wire.Call, _ fleet.Caller) (mcp.Raw, error) {
	l.Calls.Add(1)
	if l.Answer != nil {
		return l.Answer(ctx, sent)
	}
	return mcp.Encode(map[string]any{"tool": sent.Tool, "arguments": sent.Arguments}), nil
}

// Request implements fleet.Link.
func (l *Link) Request(ctx context.Context, _, method, _ string, body mcp.Raw) (mcp.Raw, error) {
	return l.Call(ctx, wire.Call{Tool: method, Arguments: body}, fleet.Caller{})
}

// Status implements fleet.Link.
func (l *Link) Status() fleet.Status { return fleet.Status{Online: true} }

// Drop implements fleet.Link.
func (l *Link) Drop(*fault.Error) {}
