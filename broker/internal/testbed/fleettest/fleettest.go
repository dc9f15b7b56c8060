// Package fleettest opens a real fleet over a temporary store, for quick tests of the fleet and its links.
package fleettest

import (
	"context"
	"crypto/rand"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/wire"
)

// Fleet is a fleet and its owner.
type Fleet struct {
	*fleet.Fleet
	Options     fleet.Options
	Credentials *authn.Registry
	Owner       *authn.Principal

	store *hookedStore
}

// APIToken is the token of the Fleet's management API.
const APIToken = "the-api-token-of-a-broker-under-test"

// hookedStore calls a function once, before its next write.
type hookedStore struct {
	store.Store
	hook atomic.Pointer[func()]
}

func (s *hookedStore) Update(ctx context.Context, work func(store.Tx) error) error {
	if hook := s.hook.Swap(nil); hook != nil {
		(*hook)()
	}
	return s.Store.Update(ctx, work)
}

// BeforeNextWrite has hook called before the fleet's next write that has no audit record.
func (f *Fleet) BeforeNextWrite(hook func()) { f.store.hook.Store(&hook) }

// New returns an empty fleet, whose store is closed with the test.
func New(t testing.TB, newLink func(*fleet.Node) fleet.Link) *Fleet {
	return Open(t, storetest.New(t), newLink)
}

// Open is New over a given store.
func Open(t testing.TB, db store.Store, newLink func(*fleet.Node) fleet.Link) *Fleet {
	retention := audit.Retention{Age: time.Hour, Bytes: 1 << 30, ManagementBytes: 1 << 30}
	log := must.Get(audit.Open(db, retention, zerolog.Nop()))
	t.Cleanup(log.Close)
	credentials := must.Get(authn.Open(db, log, APIToken))
	hooked := &hookedStore{Store: db}
	f := &Fleet{
		store:       hooked,
		Credentials: credentials, Owner: credentials.Local(),
		Options: fleet.Options{
			Store: hooked, Audit: log, Users: credentials, NewLink: newLink, PairingTTL: time.Hour,
			Catalog: &catalog.Catalog{MaxTools: 100},
		},
	}
	f.Reopen()
	return f
}

// Reopen loads the nodes from the store again, as a restart does.
func (f *Fleet) Reopen() { f.Fleet = must.Get(fleet.Open(f.Options)) }

// NewCode returns a pairing code.
func (f *Fleet) NewCode(permissions ...string) string {
	code, _, err := f.NewPairingCode(f.Owner, f.Owner.User(), permissions)
	return must.Get(code, err)
}

// Add pairs a node of a kind, and returns it with its device token. AgentDock's kind is empty.
func (f *Fleet) Add(name, kind string) (node *fleet.Node, token string) {
	return f.AddFor(f.Owner.User(), name, kind)
}

// AddFor is Add for a user's node.
func (f *Fleet) AddFor(user authz.User, name, kind string) (node *fleet.Node, token string) {
	code, _, err := f.NewPairingCode(f.Owner, user, nil)
	must.Do(err)
	node, token, err = f.Pair(wire.PairRequest{Code: code, Name: name, DeviceID: rand.Text(), Kind: kind})
	return must.Get(node, err), token
}
