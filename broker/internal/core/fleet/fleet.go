package fleet

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"maps"
	"slices"
	"strings"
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
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	nodeKeyPrefix     = "node/"
	manifestKeyPrefix = "manifest/"
	nodeIDPrefix      = "node_"
)

// Options are a Fleet's parts.
type Options struct {
	Store      store.Store
	Audit      *audit.Log
	Catalog    *catalog.Builder
	NewLink    func(*Node) Link
	PairingTTL time.Duration
	Log        zerolog.Logger
}

// Fleet is all paired nodes.
type Fleet struct {
	// Changed is broadcast when the Revision rises.
	Changed signal.Signal

	opts     Options
	revision atomic.Uint64

	nameMu  sync.Mutex // held across a write that takes or frees a name
	mu      sync.RWMutex
	byID    map[string]*Node
	byName  map[string]*Node // in lower case
	byToken map[authn.Hash]*Node
	sorted  []*Node // nil when it is out of date
}

// Open loads the nodes.
func Open(opts Options) (*Fleet, error) {
	f := &Fleet{opts: opts, byID: map[string]*Node{}, byName: map[string]*Node{}, byToken: map[authn.Hash]*Node{}}
	return f, opts.Store.View(context.Background(), func(tx store.Tx) error {
		return store.EachJSON(tx, nodeKeyPrefix, func(_ string, stored storedNode) error {
			manifest, err := store.GetJSON[wire.Manifest](tx, manifestKeyPrefix+stored.ID)
			if err != nil && !errors.Is(err, store.ErrNotFound) {
				return err
			}
			f.add(&stored, manifest)
			return nil
		})
	})
}

func (f *Fleet) add(stored *storedNode, manifest wire.Manifest) *Node {
	node := &Node{ID: stored.ID, fleet: f}
	node.stored.Store(stored)
	node.setOffer(manifest, sha256.Sum256(mcp.Encode(manifest)))
	node.Link = f.opts.NewLink(node)
	f.index(node, stored)
	return node
}

// index makes stored the node's record, under its name, id and token.
func (f *Fleet) index(node *Node, stored *storedNode) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.byName, strings.ToLower(node.stored.Swap(stored).Name))
	if stored.removed {
		delete(f.byID, node.ID)
		delete(f.byToken, stored.TokenHash)
	} else {
		f.byID[node.ID] = node
		f.byName[strings.ToLower(stored.Name)] = node
		f.byToken[stored.TokenHash] = node
	}
	f.sorted = nil
	f.bumpRevision()
}

func (f *Fleet) bumpRevision() {
	f.revision.Add(1)
	f.Changed.Broadcast()
}

// Revision rises with each change to a node's record or tools, but not as nodes
// come and go.
func (f *Fleet) Revision() uint64 { return f.revision.Load() }

// Len counts the nodes.
func (f *Fleet) Len() int {
	f.mu.RLock()
	defer f.mu.RUnlock()
	return len(f.byID)
}

// Nodes lists the nodes by name. The caller must not change the slice.
func (f *Fleet) Nodes() []*Node {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.sorted == nil {
		f.sorted = make([]*Node, 0, len(f.byName))
		for _, name := range slices.Sorted(maps.Keys(f.byName)) {
			f.sorted = append(f.sorted, f.byName[name])
		}
	}
	return f.sorted
}

// Find returns the node with this id, or this name in any letter case.
func (f *Fleet) Find(idOrName string) (*Node, error) {
	key := strings.ToLower(strings.TrimSpace(idOrName))
	f.mu.RLock()
	defer f.mu.RUnlock()
	if node := cmp.Or(f.byID[key], f.byName[key]); node != nil {
		return node, nil
	}
	return nil, fault.New(fault.UnknownNode,
		`No node has the id or name %.100q. "nexusd node list" shows them.`, idOrName)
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

// Selectors turns node names into the ids that a scope holds. Tags stay tags.
func (f *Fleet) Selectors(nodes []string) ([]string, error) {
	selectors := make([]string, len(nodes))
	for i, text := range nodes {
		if tag, isTag := strings.CutPrefix(strings.ToLower(text), authz.TagPrefix); isTag {
			tag, err := cleanTag(tag)
			if err != nil {
				return nil, err
			}
			selectors[i] = authz.TagPrefix + tag
			continue
		}
		node, err := f.Find(text)
		if err != nil {
			return nil, err
		}
		selectors[i] = node.ID
	}
	return selectors, nil
}
