package toolset

import (
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/intern"
)

// The inventories that are kept: of so many members, of so many credentials of each, and of all other credentials.
const (
	maxCachedMembers = 512
	maxCachedOfEach  = 8
	maxCachedOthers  = 128
)

// held is a principal's inventory, with what it is good for.
type held struct {
	revision  uint64
	plugins   *plugins
	scope     *authz.Scope
	inventory func() *inventory
}

// recent has inventories by the id of their principal.
type recent = lru.Cache[string, *held]

// inventories keeps each member's apart, so that their credentials push out only each other's.
type inventories struct {
	members *lru.Cache[string, *recent] // by share
	others  *recent
	byBasis intern.Table[uint64, inventory]
}

func newInventories() *inventories {
	return &inventories{members: newCache[*recent](maxCachedMembers), others: newCache[*held](maxCachedOthers)}
}

func newCache[V any](size int) *lru.Cache[string, V] {
	cache, _ := lru.New[string, V](size) // fails only for a size below 1
	return cache
}

func (all *inventories) of(caller *authn.Principal) *recent {
	share := caller.Share()
	if share == caller.ID {
		return all.others
	}
	own, known := all.members.Get(share)
	if !known {
		own = newCache[*held](maxCachedOfEach)
		all.members.Add(share, own)
	}
	return own
}

func (s Set) inventory() *inventory {
	scope, cached := s.Caller.Scope(), s.registry.inventories.of(s.Caller)
	revision := s.registry.opts.Fleet.RevisionFor(scope.UserID())
	own, ok := cached.Get(s.Caller.ID)
	if !ok || own.revision < revision || own.plugins != s.plugins || own.scope != scope {
		own = &held{revision, s.plugins, scope, sync.OnceValue(func() *inventory {
			return s.registry.inventoryOf(s.basis(revision))
		})}
		cached.Add(s.Caller.ID, own)
	}
	return own.inventory()
}

func (r *Registry) inventoryOf(b basis) *inventory {
	own := &inventory{basis: b, registry: r}
	all := r.inventories.byBasis.Share(b.digest(), own)
	if !all.equal(&b) { // what a caller sees must not rest on a hash
		all = own
	}
	all.gather.Do(all.fill)
	return all
}
