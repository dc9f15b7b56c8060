package catalog

import (
	"cmp"
	"fmt"
	"maps"
	"strings"
	"unicode/utf8"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	maxDescription = 8 << 10
	// maxRenames bounds a listing's former names, none of which can be forgotten while a scope may mean it.
	maxRenames = 100
)

// Curation is what the owner has chosen for a tool.
type Curation struct {
	// Hidden tools are neither listed nor callable, on any endpoint.
	Hidden bool `json:"hidden,omitempty"`
	// Featured tools are in the compact list, and are never cut from the full one.
	Featured bool `json:"featured,omitempty"`
	// Description replaces the tool's own on /mcp, unless it is empty.
	Description string `json:"description,omitempty"`
}

// Edit is an owner's change to a tool. A nil field stays as it is.
type Edit struct {
	Name        *string `json:"name,omitempty"`
	Description *string `json:"description,omitempty"`
	Hidden      *bool   `json:"hidden,omitempty"`
	Featured    *bool   `json:"featured,omitempty"`
}

// Summary is what the audit log says of an edit.
func (e Edit) Summary() string {
	var parts []string
	if e.Name != nil {
		parts = append(parts, fmt.Sprintf("rename to %.64s", *e.Name))
	}
	if e.Description != nil {
		parts = append(parts, "describe")
	}
	if e.Hidden != nil {
		parts = append(parts, map[bool]string{true: "hide", false: "unhide"}[*e.Hidden])
	}
	if e.Featured != nil {
		parts = append(parts, map[bool]string{true: "feature", false: "unfeature"}[*e.Featured])
	}
	return strings.Join(parts, ", ")
}

func (e Edit) apply(curation *Curation) error {
	if e == (Edit{}) {
		return fault.New(fault.InvalidArgument, "The request names nothing to change.")
	}
	curation.Hidden = *cmp.Or(e.Hidden, &curation.Hidden)
	curation.Featured = *cmp.Or(e.Featured, &curation.Featured)
	text := *cmp.Or(e.Description, &curation.Description)
	if len(text) > maxDescription || !utf8.ValidString(text) {
		return fault.At("description",
			fault.New(fault.InvalidArgument, "A description must be UTF-8 text of up to %d KiB.", maxDescription>>10))
	}
	curation.Description = strings.TrimSpace(strings.ReplaceAll(text, "\r\n", "\n"))
	return nil
}

// CentralCuration returns what the owner has chosen for a built-in tool or a plugin's.
func (c *Catalog) CentralCuration(name string) Curation {
	if central := c.central.Load(); central != nil {
		return (*central)[name]
	}
	return Curation{}
}

// CurateCentral changes a built-in tool or a plugin's.
func (c *Catalog) CurateCentral(name string, edit Edit, update store.Updater) error {
	if edit.Name != nil && *edit.Name != name {
		return fault.At("name", fault.New(fault.InvalidArgument,
			"%s belongs to the broker or a plugin, whose texts refer to it by name, so it cannot be renamed.", name))
	}
	_, unlock := c.lock()
	defer unlock()
	curation := c.CentralCuration(name)
	if err := edit.apply(&curation); err != nil {
		return err
	}
	if err := update(func(tx store.Tx) error {
		tx.Raise(store.Routine)
		return store.SetJSON(tx, curationKeyPrefix+name, curation)
	}); err != nil {
		return err
	}
	c.setCentral(name, curation)
	return nil
}

// setCentral needs c.mu.
func (c *Catalog) setCentral(name string, curation Curation) {
	central := map[string]Curation{}
	maps.Copy(central, *cmp.Or(c.central.Load(), &central))
	central[name] = curation
	c.central.Store(&central)
}

// Curate changes the shared nodes' tool that is listed as name, or if they offer none, that of the curator's own space.
// Refresh must follow for each node.
func (c *Catalog) Curate(space, name string, edit Edit, update store.Updater) error {
	all, unlock := c.lock()
	defer unlock()
	if own := c.personal[space]; own != nil && own.offers(name) && !all.offers(name) {
		all = own
	}
	listing := all.byName[name]
	if listing == nil {
		return fault.New(fault.UnknownTool, `No tool is listed as %.128q. "nexusd tool list" shows them.`, name)
	}
	next := *listing
	changed := []*Listing{&next}
	err := edit.apply(&next.Curation)
	if err == nil && edit.Name != nil && *edit.Name != name {
		changed, err = all.rename(&next, *edit.Name)
	}
	if err != nil {
		return err
	}
	if err := update(func(tx store.Tx) (err error) {
		tx.Raise(store.Routine)
		for _, listing := range changed {
			err = cmp.Or(err, saveListing(tx, listing.ID, listing))
		}
		return err
	}); err != nil {
		return err
	}
	for _, listing := range changed {
		all.index(listing)
	}
	return nil
}

func (all *listings) offers(name string) bool {
	listing := all.byName[name]
	return listing != nil && all.offered[listing.ID] > 0
}

// rename returns the listings that change. One that has the name, but whose tool no node has now, gives way first.
func (all *listings) rename(listing *Listing, name string) (changed []*Listing, err error) {
	holder := all.byName[name]
	switch {
	case name == "" || len(name) > maxListedName || invalidInName.MatchString(name):
		return nil, fault.At("name", fault.New(fault.InvalidArgument,
			"The name %.100q must be 1 to %d letters, digits, '_' or '-', in ASCII.", name, maxListedName))
	case all.reserved(name) || all.offers(name) || all.sharedHolds(name, listing.Identity):
		return nil, ErrNameTaken(name)
	case len(listing.Former) >= maxRenames:
		return nil, fault.At("name",
			fault.New(fault.InvalidArgument, "A tool can be renamed %d times at most.", maxRenames))
	case holder != nil:
		changed = append(changed, holder.renamed(all.prefixedName(holder.Identity, holder.FirstServer, name)))
	}
	return append(changed, listing.renamed(Naming{Name: name, Full: name})), nil
}

// ErrNameTaken refuses a rename.
func ErrNameTaken(name string) error {
	return fault.At("name", fault.New(fault.Conflict, "Another tool is listed as %q. Choose another name.", name))
}

// Refresh returns a Set that has the present listings, which is set itself if it does.
func (c *Catalog) Refresh(set *Set) *Set {
	_, unlock := c.lock()
	defer unlock()
	all := c.in(set.space)
	present := func(tool *Tool) *Listing { return cmp.Or(all.byID[tool.ID], tool.Listing) }
	for tool := range set.All {
		if present(tool) != tool.Listing {
			return set.edit(func(tool *Tool) { tool.Listing = present(tool) })
		}
	}
	return set
}
