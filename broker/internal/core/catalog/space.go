package catalog

import (
	"cmp"
	"maps"
	"slices"
)

// maxUnusedPersonal is maxUnused for one user's space.
const maxUnusedPersonal = 1_000

// in returns the listings of a space. Each user's personal nodes have one, so that they hold no name, and use no room,
// that shared nodes could want. It needs c.mu.
func (c *Catalog) in(space string) *listings {
	if space == "" {
		return c.shared
	}
	if c.personal[space] == nil {
		all := newListings(c.reserved)
		all.space, all.shared, all.lastID = space, c.shared, c.shared.lastID
		c.personal[space] = all
	}
	return c.personal[space]
}

// sharedHolds reports whether shared nodes have another tool under a name. A user's list has both spaces, and would
// merge the two.
func (all *listings) sharedHolds(name, identity string) bool {
	if all.shared == nil {
		return false
	}
	holder := all.shared.byName[name]
	return holder != nil && holder.Identity != identity
}

// GiveWay renames the personal tools whose names have gone to other, shared tools. If it reports any, Save must follow,
// and Refresh for each personal node.
func (c *Catalog) GiveWay() (renamed bool) {
	_, unlock := c.lock()
	defer unlock()
	for _, all := range c.personal {
		for _, id := range slices.Sorted(maps.Keys(all.byID)) {
			if listing := all.byID[id]; all.sharedHolds(listing.Name, listing.Identity) {
				all.put(listing.renamed(all.prefixedName(listing.Identity, listing.FirstServer, listing.Full)))
				renamed = true
			}
		}
	}
	return renamed
}

// Move returns the same tools with the names of another space. What was accepted of them stays so.
func (c *Catalog) Move(set *Set, space string) *Set {
	if set.space == space {
		return set
	}
	next := set.edit(func(tool *Tool) {
		if tool.Listing = unlisted; tool.Change != nil {
			tool.Definition, tool.Change = tool.Change.After, nil
		}
	})
	order := map[string]int{}
	for i, server := range slices.Backward(set.Servers) {
		order[server.Name] = i
	}
	slices.SortStableFunc(next.Tools, func(a, b Tool) int {
		return cmp.Or(order[a.Server]-order[b.Server], a.Position-b.Position)
	})
	next.space = space
	c.bind(next, set.bindings())
	c.Release(set)
	return next
}

// Forget deletes the listings of a space that has no nodes any more. Save must follow.
func (c *Catalog) Forget(space string) {
	_, unlock := c.lock()
	defer unlock()
	if all := c.personal[space]; all != nil {
		for id := range all.byID {
			all.remove(id)
			all.unsaved[id] = true
		}
	}
}
