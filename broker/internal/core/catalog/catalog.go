// Package catalog turns the tool definitions of nodes into the one list that clients see. It remembers each tool's
// name, what the owner has made of it, and the definition that the owner has accepted.
package catalog

import (
	"crypto/sha256"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/nexusd/nexusd/broker/internal/platform/intern"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxUnused bounds the listings that no node has any more, which are kept in case their tools come back.
const maxUnused = 20_000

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

	definitions intern.Table[[sha256.Size]byte, Definition]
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
	if definition := c.definitions.Find(key); definition != nil {
		return definition, nil
	}
	definition, err := parseDefinition(raw)
	if err != nil {
		return nil, err
	}
	return c.definitions.Share(key, definition), nil
}

// lock returns the shared listings, and the function that unlocks all listings.
func (c *Catalog) lock() (*listings, func()) {
	c.mu.Lock()
	if c.shared == nil {
		c.shared, c.personal = newListings(c.reserved), map[string]*listings{}
	}
	return c.shared, c.mu.Unlock
}

// Empty returns the Set of a node that has never linked.
func (c *Catalog) Empty(space string) *Set {
	set := c.check(nil)
	set.space = space
	return set
}

// Parse does the slow part of Succeed, which is quick for these servers for as long as the result is kept.
func (c *Catalog) Parse(servers []wire.Server) any { return c.check(servers) }

// Succeed returns what a node offers now, in the space of previous. Release must follow for the one of the two Sets
// that the node does not keep.
func (c *Catalog) Succeed(servers []wire.Server, previous *Set) *Set {
	set := c.check(servers)
	set.space = previous.space
	c.bind(set, previous.bindings(), (*binder).assign)
	return set
}

// Release is for a Set that no node has any more.
func (c *Catalog) Release(set *Set) {
	_, unlock := c.lock()
	defer unlock()
	c.in(set.space).count(set, -1)
}

// Evict forgets the listings that no node has, where there are too many. Save must follow.
func (c *Catalog) Evict() {
	shared, unlock := c.lock()
	defer unlock()
	shared.evict(maxUnused)
	for _, all := range c.personal {
		all.evict(maxUnusedPersonal)
	}
}
