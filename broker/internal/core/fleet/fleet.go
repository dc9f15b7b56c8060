package fleet

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	nodeKeyPrefix = "node/"
	nodeIDPrefix  = "node_"
)

// Options are a Fleet's parts.
type Options struct {
	Store      store.Store
	Audit      *audit.Log
	Users      *authn.Registry
	Catalog    *catalog.Catalog
	NewLink    func(*Node) Link
	PairingTTL time.Duration
	Log        zerolog.Logger
}

// Fleet is all paired nodes.
type Fleet struct {
	// Changed is broadcast when the Revision rises.
	Changed signal.Signal

	opts               Options
	revision           atomic.Uint64
	unshared, untagged atomic.Uint64

	nameMu  sync.Mutex // held across a write that takes or frees a name
	perUser []string   // the plugins that keep private data; it needs nameMu
	mu      sync.RWMutex
	byID    map[string]*Node
	spaces  map[string]*space // by Record.Space
	byToken map[authn.Hash]*Node
	sorted  []*Node // nil when it is out of date
}

// Open loads the nodes.
func Open(opts Options) (*Fleet, error) {
	f := &Fleet{opts: opts, byID: map[string]*Node{}, spaces: map[string]*space{}, byToken: map[authn.Hash]*Node{}}
	f.bumpRevision("")
	opts.Catalog.Reaches = f.reachesTool
	err := opts.Store.View(context.Background(), func(tx store.Tx) error {
		err := store.EachJSON(tx, nodeKeyPrefix, func(_ string, stored storedNode) error {
			stored.UserID = cmp.Or(stored.UserID, authz.FirstUser)
			f.add(&stored)
			return nil
		})
		if err != nil {
			return err
		}
		return f.loadOffers(tx)
	})
	if err != nil {
		return nil, err
	}
	opts.Users.WatchUsers(f.followUser)
	return f, opts.Catalog.Save(store.Detached(opts.Store))
}

func (f *Fleet) add(stored *storedNode) *Node {
	node := &Node{ID: stored.ID, fleet: f}
	stored.suspended, stored.Private = f.suspends(stored.Record), f.isPrivate(stored.Record)
	node.stored.Store(stored)
	node.offer.Store(&Offer{Set: f.opts.Catalog.Move(f.opts.Catalog.Build(nil, nil), stored.Space())})
	node.Link = f.opts.NewLink(node)
	f.index(node, stored)
	return node
}

// index makes stored the node's record, under its name, id and token.
func (f *Fleet) index(node *Node, stored *storedNode) {
	f.mu.Lock()
	defer f.mu.Unlock()
	was, key := node.stored.Swap(stored).nameKey(), stored.nameKey()
	from, to := f.changedSpace(was.space), f.changedSpace(key.space)
	delete(from.byName, was.name)
	if stored.removed {
		delete(f.byID, node.ID)
		delete(f.byToken, stored.TokenHash)
	} else {
		f.byID[node.ID] = node
		to.byName[key.name] = node
		f.byToken[stored.TokenHash] = node
	}
	f.sorted, from.sorted, to.sorted = nil, nil, nil
}

// Losses rises when a node may have left a scope that was not edited: by being unshared, or by losing a tag.
func (f *Fleet) Losses(scope *authz.Scope) uint64 {
	if scope.UsesTags() {
		return f.unshared.Load() + f.untagged.Load()
	}
	return f.unshared.Load()
}

// Len counts the nodes.
func (f *Fleet) Len() int {
	f.mu.RLock()
	defer f.mu.RUnlock()
	return len(f.byID)
}

// Authenticate returns the node that a device token belongs to.
func (f *Fleet) Authenticate(token string) (*Node, error) {
	hash := authn.HashOf(token)
	f.mu.RLock()
	defer f.mu.RUnlock()
	if node := f.byToken[hash]; node != nil {
		return node, nil
	}
	return nil, errRemoved
}
