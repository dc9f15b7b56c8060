package fleet

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
)

const (
	nodeKeyPrefix = "node/"
	nodeIDPrefix  = "node_"
)

// Options are a Fleet's parts.
type Options struct {
	Store   store.Store
	Cluster *cluster.Cluster
	Audit   *audit.Log
	Users   *authn.Registry
	Catalog *catalog.Catalog
	NewLink func(*Node) Link
	// Mark, in a cluster, returns a function that reports whether a node has linked to another broker since.
	Mark       func(nodeID string) (movedOn func() bool)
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

	turns
	reports

	// writing is held across each change of nodes, codes or the catalog, with its write. No call or link needs it.
	writing sync.Mutex
	perUser []string // the plugins that keep private data; it needs writing
	// mustRecheck is set when a caller may have lost a node. It needs writing.
	mustRecheck bool
	// knowsReach is set once perUser is.
	knowsReach atomic.Bool

	mu       sync.RWMutex
	byID     map[string]*Node
	spaces   map[string]*space // by Record.Space
	byToken  map[authn.Hash]*Node
	byDevice map[string]*Node
	sorted   []*Node                // nil when it is out of date
	codes    map[string]pairingCode // by key
}

// Open loads the nodes. In a cluster, Run must follow.
func Open(opts Options) (*Fleet, error) {
	f := &Fleet{
		opts: opts, byID: map[string]*Node{}, spaces: map[string]*space{}, byToken: map[authn.Hash]*Node{},
		byDevice: map[string]*Node{}, codes: map[string]pairingCode{},
	}
	f.openReports()
	f.openTurns()
	f.bumpRevision("")
	opts.Catalog.Reaches = f.reachesTool
	opts.Users.WatchUsers(f.followUser)
	prefixes := append(catalog.KeyPrefixes(), nodeKeyPrefix, manifestKeyPrefix, bindingsKeyPrefix, codeKeyPrefix)
	if err := opts.Store.Follow(store.Follower{Prefixes: prefixes, Load: f.load, Apply: f.apply}); err != nil {
		return nil, err
	}
	return f, f.change(f.nameTheRest)
}

// add needs f.writing.
func (f *Fleet) add(stored *storedNode) *Node {
	node := &Node{ID: stored.ID, fleet: f}
	stored.suspended, stored.Private = f.suspends(stored.Record), f.isPrivate(stored.Record)
	node.stored.Store(stored)
	node.offer.Store(&Offer{Set: f.opts.Catalog.Empty(stored.Space())})
	node.Link = f.opts.NewLink(node)
	f.index(node, stored)
	return node
}

// Node returns the node with this id, or nil.
func (f *Fleet) Node(id string) *Node {
	f.mu.RLock()
	defer f.mu.RUnlock()
	return f.byID[id]
}

// index makes stored the node's record, under its name, id and token.
func (f *Fleet) index(node *Node, stored *storedNode) {
	f.mu.Lock()
	defer f.mu.Unlock()
	was, key := node.stored.Swap(stored).nameKey(), stored.nameKey()
	from, to := f.changedSpace(was.space), f.changedSpace(key.space)
	// Other brokers' changes come in any order, so another node may have the name or the device by now.
	if from.byName[was.name] == node {
		delete(from.byName, was.name)
	}
	if f.byDevice[stored.DeviceID] == node {
		delete(f.byDevice, stored.DeviceID)
	}
	if stored.removed {
		delete(f.byID, node.ID)
		delete(f.byToken, stored.TokenHash)
	} else {
		f.byID[node.ID], to.byName[key.name] = node, node
		f.byToken[stored.TokenHash], f.byDevice[stored.DeviceID] = node, node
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
