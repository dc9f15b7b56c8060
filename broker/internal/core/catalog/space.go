package catalog

import (
	"cmp"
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
		all.reaches = func(shared *Listing) bool { return c.Reaches == nil || c.Reaches(space, shared) }
		c.personal[space] = all
	}
	return c.personal[space]
}

// sharedHolds reports whether the space's user reaches another, shared tool under a name. Their list has both spaces,
// and would merge the two.
func (all *listings) sharedHolds(name, identity string) bool {
	if all.shared == nil {
		return false
	}
	holder := all.shared.byName[name]
	return holder != nil && holder.Identity != identity && all.reaches(holder)
}

// GiveWay renames the personal tools whose names have gone to other, shared tools: those of one space, or with "" those
// of all. For the spaces that it returns, Save must follow, and Refresh for each node.
func (c *Catalog) GiveWay(only string) (renamedIn map[string]bool) {
	_, unlock := c.lock()
	defer unlock()
	renamedIn = map[string]bool{}
	for space, all := range c.personal {
		if only != "" && space != only {
			continue
		}
		var losers []*Listing
		for _, listing := range all.byID {
			if all.sharedHolds(listing.Name, listing.Identity) {
				losers, renamedIn[space] = append(losers, listing), true
			}
		}
		slices.SortFunc(losers, func(a, b *Listing) int { return cmp.Compare(a.ID, b.ID) })
		for _, listing := range losers {
			all.put(listing.renamed(all.prefixedName(listing.Identity, listing.FirstServer, listing.Full)))
		}
	}
	return renamedIn
}

// Move returns the same tools with the names of another space. What was accepted of them stays so. Release must follow
// for the one of the two Sets that the node does not keep.
func (c *Catalog) Move(set *Set, space string) *Set {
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
	c.bind(next, set.bindings(), (*binder).assign)
	return next
}

// Forget deletes the listings of a space that has no nodes any more. Save must follow.
func (c *Catalog) Forget(space string) {
	_, unlock := c.lock()
	defer unlock()
	if all := c.personal[space]; all != nil {
		for id := range all.byID {
			all.discard(id)
		}
	}
}
