package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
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
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	nodeKeyPrefix = "node/"
	nodeIDPrefix  = "node_"
)

// Options are a Fleet's parts.
type Options struct {
	Store      store.Store
	Audit      *audit.Log
	Catalog    *catalog.Catalog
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
	return f, opts.Catalog.Save(store.Detached(opts.Store))
}

func (f *Fleet) add(stored *storedNode) *Node {
	node := &Node{ID: stored.ID, fleet: f}
	node.stored.Store(stored)
	node.offer.Store(&Offer{Set: f.opts.Catalog.Build(nil, nil)})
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

// Revision rises with each change to a node's record or tools, but not as nodes come and go.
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
			tag, err := CleanTag(tag)
			if err != nil {
				return nil, fault.At("nodes", err)
			}
			selectors[i] = authz.TagPrefix + tag
			continue
		}
		node, err := f.Find(text)
		if err != nil {
			return nil, fault.At("nodes", err)
		}
		selectors[i] = node.ID
	}
	return selectors, nil
}

const (
	codeKeyPrefix = "pairing/"
	maxOpenCodes  = 1_000
	// defaultKind is the kind of a node that does not say: AgentDock never does.
	defaultKind = "agentdock"
)

var (
	deviceIDPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{7,127}$`)

	errBadCode = fault.New(fault.PairingCodeInvalid,
		`The pairing code is unknown, expired or already used. Get a new one with "nexusd pair".`)
)

type pairingCode struct {
	ExpiresAt   time.Time `json:"expires_at"`
	Permissions []string  `json:"permissions,omitempty"`
	authn.Holder
	Personal bool `json:"personal,omitempty"`
}

// NewPairingCode returns a code that pairs one node for a user. If that node calls back, it gets the permissions.
func (f *Fleet) NewPairingCode(
	by *authn.Principal, user authz.User, permissions []string,
) (code string, expires time.Time, err error) {
	code, hash := authn.NewSecret("pair_")
	expires = time.Now().Add(f.opts.PairingTTL).UTC().Truncate(time.Millisecond)
	record := by.AuditRecord("pairing.create", Change{Allow: permissions}.summary())
	return code, expires, f.opts.Audit.Commit(record, func(tx store.Tx) error {
		open := 0
		err := store.EachJSON(tx, codeKeyPrefix, func(key string, other pairingCode) error {
			if time.Now().After(other.ExpiresAt) {
				return tx.Delete(key)
			}
			open++
			if open >= maxOpenCodes {
				return fault.New(fault.RateLimited,
					"%d pairing codes are waiting to be used. Use some, or let them expire.", open)
			}
			return nil
		})
		created := pairingCode{expires, permissions, by.HolderFor(user.ID), user.Role != authz.Admin}
		return errors.Join(err, store.SetJSON(tx, codeKeyPrefix+string(hash), created))
	})
}

// Pair spends a code on a new node and returns its device token. A request that fails leaves the code unspent.
func (f *Fleet) Pair(request wire.PairRequest) (*Node, string, error) {
	code := strings.TrimSpace(request.Code)
	stored, err := newStoredNode(code, request)
	if err != nil {
		return nil, "", err
	}
	codeKey := codeKeyPrefix + string(authn.HashOf(code))
	// Checking the code before locking keeps requests without one from delaying the owner's changes.
	err = f.opts.Store.View(context.Background(), func(tx store.Tx) error {
		open, err := loadCode(tx, codeKey)
		stored.Holder, stored.Personal = open.Holder, open.Personal
		stored.UserID = cmp.Or(stored.UserID, authz.FirstUser)
		if stored.CallsBack() {
			stored.Permissions = open.Permissions
		}
		return err
	})
	if err != nil {
		return nil, "", err
	}
	f.nameMu.Lock()
	defer f.nameMu.Unlock()
	if f.hasDevice(request.DeviceID) {
		return nil, "", fault.New(fault.Conflict, "This device_id is already paired. Remove that node first.")
	}
	var token string
	token, stored.TokenHash = authn.NewSecret("nxd_")
	stored.Name = f.unusedName(stored.Name)
	record := audit.Record{
		Who: "pairing code", Action: "node.pair", Node: stored.Name, NodeID: stored.ID,
		Subject: Change{Allow: stored.Permissions}.summary(),
	}
	err = f.opts.Audit.Commit(record, func(tx store.Tx) error {
		if _, err := loadCode(tx, codeKey); err != nil {
			return err
		}
		return errors.Join(tx.Delete(codeKey), store.SetJSON(tx, nodeKeyPrefix+stored.ID, stored))
	})
	if err != nil {
		return nil, "", err
	}
	return f.add(stored), token, nil
}

func newStoredNode(code string, request wire.PairRequest) (*storedNode, error) {
	name, err := authn.CleanName(request.Name, nodeIDPrefix)
	switch {
	case code == "":
		return nil, fault.New(fault.InvalidArgument, `The request has no "code".`)
	case !deviceIDPattern.MatchString(request.DeviceID):
		return nil, fault.New(fault.InvalidArgument, `"device_id" must be 8 to 128 letters, digits, '.', '_' or '-'.`)
	case err != nil:
		return nil, err
	case request.Kind == "":
		request.Kind = defaultKind
	case request.Kind != wire.NodeKind:
		return nil, fault.New(fault.InvalidArgument, "This broker knows no node of the kind %.40q.", request.Kind)
	}
	return &storedNode{DeviceID: request.DeviceID, Record: Record{
		ID: authn.NewID(nodeIDPrefix), Name: name, Kind: request.Kind, Enabled: true,
		Tags: []string{}, PairedAt: time.Now().UTC().Truncate(time.Second),
	}}, nil
}

func loadCode(tx store.Tx, key string) (pairingCode, error) {
	code, err := store.GetJSON[pairingCode](tx, key)
	if errors.Is(err, store.ErrNotFound) || err == nil && time.Now().After(code.ExpiresAt) {
		return code, errBadCode
	}
	return code, err
}

func (f *Fleet) hasDevice(id string) bool {
	f.mu.RLock()
	defer f.mu.RUnlock()
	for _, node := range f.byID {
		if node.stored.Load().DeviceID == id {
			return true
		}
	}
	return false
}

// unusedName adds -2, -3 and so on to a name that is taken.
func (f *Fleet) unusedName(wanted string) string {
	f.mu.RLock()
	defer f.mu.RUnlock()
	name := wanted
	letters := []rune(wanted)
	for n := 2; f.byName[strings.ToLower(name)] != nil; n++ {
		suffix := fmt.Sprintf("-%d", n)
		name = string(letters[:min(len(letters), authn.MaxName-len(suffix))]) + suffix
	}
	return name
}
