package fleet

import (
	"cmp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// GiveWay must follow each change that may show a user two tools of one name. It takes that user's id, or "" if it may
// be any user. What it cannot do now, Run does.
func (f *Fleet) GiveWay(userID string) {
	if err := f.change(func() error { return f.renameClashing(userID) }); err != nil {
		clock.Wake(f.wake)
	}
}

// giveWaySoon is GiveWay for a caller that may be applying another broker's change, and so cannot write.
func (f *Fleet) giveWaySoon(userID string) {
	if f.alone() {
		f.GiveWay(userID)
	} else {
		clock.Wake(f.wake)
	}
}

// renameClashing needs f.writing.
func (f *Fleet) renameClashing(userID string) error {
	spaces := f.opts.Catalog.GiveWay(userID)
	if len(spaces) == 0 {
		return nil
	}
	// Also after a failure, since some of the names may have been saved.
	defer f.refresh(spaces)
	return f.saveNames()
}

// saveNames puts new names on disk before anyone sees them, or else takes them back. A single broker goes on with them
// all the same, since its disk may be full. The next save writes them, and a restart before that names the tools again.
func (f *Fleet) saveNames() error {
	err := f.opts.Catalog.Save(store.Detached(f.opts.Store))
	if err != nil && f.alone() {
		f.opts.Log.Error().Err(err).Msg("cannot save the names of tools")
		return nil
	} else if err != nil {
		f.opts.Catalog.Revert()
	}
	return err
}

// refresh gives the tools in some spaces their present names. It needs f.writing.
func (f *Fleet) refresh(spaces map[string]bool) {
	if len(spaces) == 0 {
		return
	}
	changed := map[string]bool{}
	for _, node := range f.Nodes() {
		if space := node.Record().Space(); spaces[space] {
			node.replaceSet(f.opts.Catalog.Refresh(node.Offer().Set))
			changed[space] = true
		}
	}
	if spaces[""] { // a central tool is on no node
		changed[""] = true
	}
	for space := range changed {
		f.bumpRevision(space)
	}
}

// setOffer needs f.writing.
func (n *Node) setOffer(offer *Offer) {
	n.fleet.opts.Catalog.Release(n.offer.Swap(offer).Set)
	n.fleet.bumpRevision(n.Record().Space())
}

// replaceSet takes a Set with the same tools. It needs f.writing.
func (n *Node) replaceSet(set *catalog.Set) {
	if offer := *n.Offer(); offer.Set != set {
		offer.Set = set
		n.offer.Store(&offer)
	}
}

// CentralCuration returns what the owner has chosen for a built-in tool or a plugin's.
func (f *Fleet) CentralCuration(name string) catalog.Curation {
	return f.opts.Catalog.CentralCuration(name)
}

// Curate changes a tool, which is either a central one or that of nodes which by reaches. Every call sees
// that at once.
func (f *Fleet) Curate(by *authn.Principal, name string, central bool, edit catalog.Edit) error {
	record := by.AuditRecord("tool.change", edit.Summary())
	record.Tool = name
	curate := func(name string, edit catalog.Edit, update store.Updater) error {
		return f.opts.Catalog.Curate(by.User().ID, name, edit, update)
	}
	if central {
		curate = f.opts.Catalog.CurateCentral
	}
	err := f.change(func() error {
		if err := curate(name, edit, f.opts.Audit.Updater(record)); err != nil {
			return err
		}
		f.refresh(map[string]bool{"": true, by.User().ID: true})
		return nil
	})
	if err == nil {
		f.GiveWay("")
	}
	return err
}

// ToolChange is one change of a tool that the owner has not accepted, with the nodes on which it happened.
type ToolChange struct {
	ID, Name, Server string
	Nodes            []*Node
	Before, After    mcp.Raw
	// Loosens is set if the tool newly claims to be read-only or harmless.
	Loosens, Withheld bool
}

// changeName is the name by which the owner accepts a tool. A shadowed one has only its own.
func changeName(tool *catalog.Tool) string { return cmp.Or(tool.Name, tool.Original) }

// ToolChanges lists the changes on shared nodes that have not been accepted, by name.
func (f *Fleet) ToolChanges() []ToolChange {
	return ToolChangesOn(slices.DeleteFunc(slices.Clone(f.Nodes()), func(n *Node) bool { return n.Record().Personal }))
}

// ToolChangesOn is ToolChanges for some nodes.
func ToolChangesOn(nodes []*Node) (changes []ToolChange) {
	type key struct {
		name, id string
		loosens  bool
	}
	positions, ids := map[key]int{}, map[catalog.Change]string{}
	for _, node := range nodes {
		for tool := range node.Offer().All {
			if tool.Change == nil {
				continue
			}
			change := *tool.Change
			if ids[change] == "" {
				ids[change] = change.ID()
			}
			k := key{changeName(tool), ids[change], change.Loosens}
			if _, known := positions[k]; !known {
				positions[k] = len(changes)
				changes = append(changes, ToolChange{
					ID: k.id, Name: k.name, Server: tool.Server,
					Before: change.Before.Unmerged().JSON(), After: change.After.Unmerged().JSON(),
					Loosens: change.Loosens, Withheld: change.Withheld,
				})
			}
			changes[positions[k]].Nodes = append(changes[positions[k]].Nodes, node)
		}
	}
	slices.SortStableFunc(changes, func(a, b ToolChange) int { return strings.Compare(a.Name, b.Name) })
	return changes
}

// AcceptTool accepts, on these nodes, the change of a tool that has this id, or all its changes if id is empty.
func AcceptTool(by *authn.Principal, nodes []*Node, name, id string) error {
	accepted := false
	for _, node := range nodes {
		err := node.fleet.change(func() error {
			did, err := node.acceptTool(by, name, id)
			accepted = accepted || did
			return err
		})
		if err != nil {
			return err
		}
	}
	switch {
	case accepted:
		nodes[0].fleet.GiveWay("") // a tool that now only reads may have come within a reach
		return nil
	case id != "":
		return fault.New(fault.Conflict,
			"That change of %.128q has been accepted, or the tool has changed again. Review its changes.", name)
	}
	return fault.New(fault.NotFound, `No change of %.128q waits. "nexusd tool changes" lists them.`, name)
}

func (n *Node) acceptTool(by *authn.Principal, name, id string) (bool, error) {
	set := n.Offer().Accept(func(tool *catalog.Tool) bool {
		return changeName(tool) == name && (id == "" || tool.Change.ID() == id)
	})
	if set == nil || n.stored.Load().removed {
		return false, nil
	}
	if err := n.fleet.opts.Catalog.Save(store.Detached(n.fleet.opts.Store)); err != nil {
		return false, err
	}
	record := by.AuditRecord("tool.accept", id)
	record.Tool, record.Node, record.NodeID = name, n.Record().Name, n.ID
	err := n.fleet.opts.Audit.Commit(record, func(tx store.Tx) error {
		return tx.Set(bindingsKeyPrefix+n.ID, set.Bindings())
	})
	if err != nil {
		return false, err
	}
	n.replaceSet(set)
	n.fleet.bumpRevision(n.Record().Space())
	return true, nil
}
