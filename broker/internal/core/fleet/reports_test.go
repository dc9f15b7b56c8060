package fleet_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fleettest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

func offering(server string, tools ...string) wire.Manifest {
	offered := wire.Server{Name: server, Status: wire.ServerReady, Info: fmt.Appendf(nil, `{"name":%q}`, server)}
	for _, tool := range tools {
		offered.Tools = append(offered.Tools, fmt.Appendf(nil, `{"name":%q,"inputSchema":{"type":"object"}}`, tool))
	}
	return wire.Manifest{Servers: []wire.Server{offered}}
}

func TestAManifestThatPanicsEndsOnlyItsOwnLink(t *testing.T) {
	f := newFleet(t)
	bystander, _ := f.Add("bystander", wire.NodeKind)
	must.Do(bystander.Announce(offering("a", "read")))
	fatal, _ := f.AddFor(newPerson(f, "ada", authz.Member).User(), "fatal", wire.NodeKind)
	reaches := f.Options.Catalog.Reaches
	f.Options.Catalog.Reaches = func(string, *catalog.Listing) bool { panic("a bug") }
	must.Do(fatal.Announce(offering("b", "read")))
	must.Do(bystander.Announce(offering("a", "read", "write")))
	check.Equal(t, "the other's tools", fmt.Sprint(bystander.Info().Tools), "[read write]")
	check.Equal(t, "its drops", fmt.Sprint(fatal.Link.(*fakeLink).drops), fmt.Sprint([]fault.Code{fault.Internal}))
	check.Equal(t, "the other's", len(bystander.Link.(*fakeLink).drops), 0)

	f.Options.Catalog.Reaches = reaches
	must.Do(fatal.Announce(offering("b", "read")))
	check.Equal(t, "its tools at its next link", len(fatal.Info().Tools), 1)
}

// failingStore refuses views while it is closed, and new keys while it is full.
type failingStore struct {
	store.Store
	closed, full bool
}

var (
	errClosed = errors.New("closed")
	errFull   = errors.New("full")
)

func (s *failingStore) View(ctx context.Context, read func(store.Tx) error) error {
	if s.closed {
		return errClosed
	}
	return s.Store.View(ctx, read)
}

func (s *failingStore) Update(ctx context.Context, change func(store.Tx) error) error {
	return s.Store.Update(ctx, func(tx store.Tx) error { return change(amendingTx{tx, s.full}) })
}

type amendingTx struct {
	store.Tx
	full bool
}

func (tx amendingTx) Set(key string, value []byte) error {
	if _, err := tx.Get(key); err != nil && tx.full {
		return errFull
	}
	return tx.Tx.Set(key, value)
}

func newFailingFleet(t *testing.T) (*fleettest.Fleet, *failingStore) {
	db := &failingStore{Store: storetest.New(t)}
	return fleettest.Open(t, db, func(*fleet.Node) fleet.Link { return &fakeLink{} }), db
}

func TestAReportFailsOnAClosedStore(t *testing.T) {
	f, db := newFailingFleet(t)
	node, _ := f.Add("n", wire.NodeKind)
	db.closed = true
	check.Equal(t, "the error", errors.Is(node.SetExpected(true), errClosed), true)
}

func TestAFullDiskStillTakesAGoodbye(t *testing.T) {
	f, db := newFailingFleet(t)
	node, _ := f.Add("n", wire.NodeKind)
	must.Do(node.SetExpected(true))
	db.full = true
	check.Equal(t, "new tools are refused", errors.Is(node.Announce(offering("a", "read")), errFull), true)
	check.Equal(t, "but they work", fmt.Sprint(node.Info().Tools), "[read]")
	must.Do(node.SetExpected(false))
}

func TestUnusedNamesAreForgottenOnAFullDiskToo(t *testing.T) {
	f, db := newFailingFleet(t)
	node, _ := f.AddFor(newPerson(f, "ada", authz.Member).User(), "n", wire.NodeKind)
	db.full = true
	const rounds, each = 30, 100
	for round := range rounds {
		var tools []string
		for i := range each {
			tools = append(tools, fmt.Sprint("t", round*each+i))
		}
		_ = node.Announce(offering("a", tools...))
	}
	_ = node.Announce(offering("b", "t0"))
	check.Equal(t, "the oldest name, which is free again", fmt.Sprint(node.Info().Tools), "[t0]")
}
