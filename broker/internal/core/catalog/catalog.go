// Package catalog turns the tool definitions of nodes into the one list that clients see. It remembers each tool's
// name, what the owner has made of it, and the definition that the owner has accepted.
package catalog

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"weak"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	listingKeyPrefix  = "listing/"
	curationKeyPrefix = "curation/"
	// listingsPerWrite keeps a transaction within what a store takes.
	listingsPerWrite = 200
	// maxUnused bounds the listings that no node has any more, which are kept in case their tools come back.
	maxUnused = 20_000
)

// Catalog makes the Sets of one broker. It works without Load, and then starts empty.
type Catalog struct {
	// Reserved names belong to central tools, in any letter case.
	Reserved []string
	MaxTools int
	// HoldChanged withholds a tool that has changed until the owner accepts it.
	HoldChanged bool
	// Reaches reports whether the user whose space this is may use a shared listing's tool. Nil says that all may.
	// It must not use the Catalog.
	Reaches func(space string, shared *Listing) bool

	definitions sync.Map // from [sha256.Size]byte to weak.Pointer[Definition]
	central     atomic.Pointer[map[string]Curation]

	mu       sync.Mutex // held across a write to the store; no call or list needs it
	shared   *listings
	personal map[string]*listings // by space
}

func (c *Catalog) reserved(name string) bool {
	return slices.ContainsFunc(c.Reserved, func(central string) bool { return strings.EqualFold(central, name) })
}

func (c *Catalog) definition(raw mcp.Raw) (*Definition, error) {
	key := sha256.Sum256(raw)
	cached, _ := c.definitions.Load(key)
	known, _ := cached.(weak.Pointer[Definition])
	if definition := known.Value(); definition != nil {
		return definition, nil
	}
	definition, err := parseDefinition(raw)
	if err == nil {
		pointer := weak.Make(definition)
		c.definitions.Store(key, pointer)
		cache := &c.definitions
		runtime.AddCleanup(definition, func(key [sha256.Size]byte) { cache.CompareAndDelete(key, pointer) }, key)
	}
	return definition, err
}

// lock returns the shared listings, and the function that unlocks all listings.
func (c *Catalog) lock() (*listings, func()) {
	c.mu.Lock()
	if c.shared == nil {
		c.shared, c.personal = newListings(c.reserved), map[string]*listings{}
	}
	return c.shared, c.mu.Unlock
}

// Load reads what Save and Curate wrote. Restore or Adopt must follow for each node.
func (c *Catalog) Load(tx store.Tx) error {
	all, unlock := c.lock()
	defer unlock()
	*all = *newListings(c.reserved)
	clear(c.personal)
	central := map[string]Curation{}
	defer c.central.Store(&central)
	return errors.Join(
		store.EachJSON(tx, listingKeyPrefix, func(_ string, listing *Listing) error {
			c.in(listing.Space).index(listing)
			return nil
		}),
		store.EachJSON(tx, curationKeyPrefix, func(key string, curation Curation) error {
			central[strings.TrimPrefix(key, curationKeyPrefix)] = curation
			return nil
		}),
	)
}

// Save writes the listings that have changed. It must come before the write of a Set's Bindings.
func (c *Catalog) Save(update store.Updater) error {
	shared, unlock := c.lock()
	defer unlock()
	err := shared.save(update)
	for space, all := range c.personal {
		if err = cmp.Or(err, all.save(update)); len(all.byID)+len(all.bound)+len(all.unsaved) == 0 {
			delete(c.personal, space)
		}
	}
	return err
}

func (all *listings) save(update store.Updater) error {
	for ids := range slices.Chunk(slices.Sorted(maps.Keys(all.unsaved)), listingsPerWrite) {
		err := update(func(tx store.Tx) (err error) {
			tx.Raise(store.Routine)
			for _, id := range ids {
				err = cmp.Or(err, saveListing(tx, id, all.byID[id]))
			}
			return err
		})
		if err != nil {
			return err
		}
		for _, id := range ids {
			delete(all.unsaved, id)
		}
	}
	return nil
}

// saveListing deletes the record if listing is nil.
func saveListing(tx store.Tx, id uint64, listing *Listing) error {
	key := fmt.Sprintf("%s%012d", listingKeyPrefix, id)
	if listing == nil {
		return tx.Delete(key)
	}
	return store.SetJSON(tx, key, listing)
}

// Build returns what a node offers now, in place of previous and in its space. previous may be nil.
func (c *Catalog) Build(servers []wire.Server, previous *Set) *Set {
	previous = cmp.Or(previous, &Set{})
	set := c.check(servers)
	set.space = previous.space
	c.bind(set, previous.bindings())
	c.Release(previous)
	return set
}

// Release is for the Set of a node that has been removed.
func (c *Catalog) Release(set *Set) {
	_, unlock := c.lock()
	defer unlock()
	all := c.in(set.space)
	all.count(set, -1)
	if set.space == "" {
		all.evict(maxUnused)
	} else {
		all.evict(maxUnusedPersonal)
	}
}
