package toolset

import (
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
)

// The inventories that are kept: of so many members, of so many credentials of each, and of all other credentials.
const (
	maxCachedMembers = 512
	maxCachedOfEach  = 8
	maxCachedOthers  = 128
)

// recent has inventories by the id of their principal.
type recent = lru.Cache[string, *inventory]

// inventories keeps each member's apart, so that their credentials push out only each other's.
type inventories struct {
	members *lru.Cache[string, *recent] // by share
	others  *recent
}

func newInventories() inventories {
	return inventories{newCache[*recent](maxCachedMembers), newCache[*inventory](maxCachedOthers)}
}

func newCache[V any](size int) *lru.Cache[string, V] {
	cache, _ := lru.New[string, V](size) // fails only for a size below 1
	return cache
}

func (all inventories) of(caller *authn.Principal) *recent {
	share := caller.Share()
	if share == caller.ID {
		return all.others
	}
	own, known := all.members.Get(share)
	if !known {
		own = newCache[*inventory](maxCachedOfEach)
		all.members.Add(share, own)
	}
	return own
}
