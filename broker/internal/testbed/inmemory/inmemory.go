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

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/broker/internal/service/fleettools"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Broker is the routing layer of a broker, over a temporary store.
type Broker struct {
	*call.Pipeline
	Credentials *authn.Registry

	t testing.TB
}

// New returns a Broker that is closed with the test.
func New(t testing.TB) *Broker {
	b := &Broker{t: t}
	db, err := badger.Open(t.TempDir(), zerolog.Nop())
	b.check(err)
	t.Cleanup(func() { b.check(db.Close()) })
	log, err := audit.Open(db, audit.Retention{Age: time.Hour, Bytes: 1 << 30, ManagementBytes: 1 << 30}, zerolog.Nop())
	b.check(err)
	t.Cleanup(log.Close)
	b.Credentials, err = authn.Open(db, log, "")
	b.check(err)
	nodes, err := fleet.Open(fleet.Options{
		Store: db, Audit: log, PairingTTL: time.Hour, NewLink: func(*fleet.Node) fleet.Link { return &Link{} },
		Catalog: &catalog.Builder{Reserved: toolset.BuiltinNames(), MaxTools: 100},
	})
	b.check(err)
	b.Pipeline = call.New(call.Options{
		Fleet: nodes, Audit: log, MaxResult: 1 << 20, MaxDepth: 32,
		Tools:     toolset.New(toolset.Options{Fleet: nodes, MaxListed: 100, Builtins: fleettools.Definitions}),
		Approvals: &approval.Queue{Audit: log, Timeout: time.Minute},
		Results:   memory.NewPool(8 << 20), ArgumentCopies: memory.NewPool(1 << 20),
		Sealer: db.Keyring().Sealer("request states"), StateTTL: time.Minute,
	})
	t.Cleanup(b.Close)
	jobs := job.NewTable(context.Background(), b.MaxResult, 8<<20)
	t.Cleanup(jobs.Close)
	fleettools.Register(b.Pipeline, jobs)
	return b
}

func (b *Broker) check(err error) {
	b.t.Helper()
	if err != nil {
		b.t.Fatal(err)
	}
}

// AddNode pairs a node whose one server, "app", has these tools. Those whose names start with "read" only read.
func (b *Broker) AddNode(name string, tools ...string) (*fleet.Node, *Link) {
	code, _, err := b.Fleet.NewPairingCode(b.Credentials.Local(), nil)
	b.check(err)
	node, _, err := b.Fleet.Pair(wire.PairRequest{
		Code: code, Name: name, DeviceID: "device_" + name, Kind: wire.NodeKind,
	})
	b.check(err)
	server := wire.Server{Name: "app", Status: wire.ServerReady}
	for _, tool := range tools {
		const definition = `{"name":%q,"inputSchema":{"type":"object"},"annotations":{"readOnlyHint":%t}}`
		server.Tools = append(server.Tools, fmt.Appendf(nil, definition, tool, strings.HasPrefix(tool, "read")))
	}
	b.check(node.Announce(wire.Manifest{Servers: []wire.Server{server}}))
	return node, node.Link.(*Link)
}

// Token creates a token, and returns its principal.
func (b *Broker) Token(scope authz.ScopeSpec) *authn.Principal {
	_, secret, err := b.Credentials.Create(b.Credentials.Local(), rand.Text(), scope, time.Time{})
	b.check(err)
	caller, err := b.Credentials.AuthenticateMCP(secret)
	b.check(err)
	return caller
}

// Outcomes returns those of a caller's audit records.
func (b *Broker) Outcomes(caller *authn.Principal) (outcomes []string) {
	page, err := b.Audit.Recent(audit.Query{Who: caller.ID, Limit: 100})
	b.check(err)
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
