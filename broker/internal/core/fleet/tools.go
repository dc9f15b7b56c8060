package fleet

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	manifestKeyPrefix = "manifest/"
	bindingsKeyPrefix = "bindings/"

	maxLabel   = 64
	maxWarning = 1_000
)

// loadOffers gives each node the tools that it last announced.
func (f *Fleet) loadOffers(tx store.Tx) error {
	if err := f.opts.Catalog.Load(tx); err != nil {
		return err
	}
	var unnamed []*Node
	var manifests []wire.Manifest
	var servers [][]wire.Server
	byPairing := func(a, b *Node) int { return a.Record().PairedAt.Compare(b.Record().PairedAt) }
	for _, node := range slices.SortedStableFunc(slices.Values(f.Nodes()), byPairing) {
		manifest, err := store.GetJSON[wire.Manifest](tx, manifestKeyPrefix+node.ID)
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
		bindings, err := tx.Get(bindingsKeyPrefix + node.ID)
		if errors.Is(err, store.ErrNotFound) && node.Record().Personal { // it has never linked
			continue
		}
		if errors.Is(err, store.ErrNotFound) {
			unnamed, manifests = append(unnamed, node), append(manifests, manifest)
			servers = append(servers, manifest.Servers)
			continue
		} else if err != nil {
			return err
		}
		set, err := f.opts.Catalog.Restore(node.Record().Space(), manifest.Servers, bindings)
		if err != nil {
			return fmt.Errorf("the node %s: %w", node.ID, err)
		}
		node.setOffer(manifest, mcp.Encode(manifest), set)
	}
	for i, set := range f.opts.Catalog.Adopt(servers) {
		unnamed[i].setOffer(manifests[i], mcp.Encode(manifests[i]), set)
	}
	return nil
}

// Announce applies what a node says of itself, and keeps it for when the node is offline.
func (n *Node) Announce(manifest wire.Manifest) error {
	earlier := n.Offer()
	err := n.announce(manifest)
	if n.Offer() != earlier {
		n.fleet.giveWay(n.Record().Space())
	}
	return err
}

// giveWay must follow each change that may show a user two tools of one name. It takes that user's id, or "" if it may
// be any user. It must be called outside any node's writeMu.
func (f *Fleet) giveWay(userID string) {
	if spaces := f.opts.Catalog.GiveWay(userID); len(spaces) > 0 {
		f.saveNames()
		f.refresh(func(record Record) bool { return spaces[record.Space()] })
	}
}

// saveNames leaves what it cannot write to the next save. A restart before that names the tools again.
func (f *Fleet) saveNames() {
	if err := f.opts.Catalog.Save(store.Detached(f.opts.Store)); err != nil {
		f.opts.Log.Error().Err(err).Msg("cannot save the names of tools")
	}
}

// refresh gives some nodes' tools their present names.
func (f *Fleet) refresh(chosen func(Record) bool) {
	changed := map[string]bool{}
	for _, node := range f.Nodes() {
		if chosen(node.Record()) {
			node.writeMu.Lock()
			node.replaceSet(f.opts.Catalog.Refresh(node.Offer().Set))
			node.writeMu.Unlock()
			changed[node.Record().Space()] = true
		}
	}
	for space := range changed {
		f.bumpRevision(space)
	}
}

// moveTools names the node's tools in another space. It needs n.writeMu.
func (n *Node) moveTools(space string) {
	f := n.fleet
	set := f.opts.Catalog.Move(n.Offer().Set, space)
	f.saveNames()
	write := store.Detached(f.opts.Store)
	err := write(func(tx store.Tx) error { return tx.Set(bindingsKeyPrefix+n.ID, set.Bindings()) })
	if err != nil { // the old ones still say what was accepted
		f.opts.Log.Error().Err(err).Str("node", n.Label()).Msg("cannot save the names of tools")
	}
	n.replaceSet(set)
	f.bumpRevision(n.Record().Space())
}

func (n *Node) announce(manifest wire.Manifest) error {
	n.writeMu.Lock()
	defer n.writeMu.Unlock()
	if n.stored.Load().removed {
		return nil
	}
	db := n.fleet.opts.Store
	key := manifestKeyPrefix + n.ID
	err := db.View(context.Background(), func(tx store.Tx) error { return keepUnlistedTools(tx, key, manifest) })
	if err != nil {
		return err
	}
	encoded := mcp.Encode(manifest)
	if sha256.Sum256(encoded) == n.manifestHash {
		return nil
	}
	earlier := n.Offer().Set
	set := n.fleet.opts.Catalog.Build(manifest.Servers, earlier)
	// A name is on disk before anyone sees it. If the disk is full, the node works all the same.
	err = n.fleet.opts.Catalog.Save(store.Detached(db))
	if err == nil {
		err = db.Update(context.Background(), func(tx store.Tx) error {
			return errors.Join(tx.Set(key, encoded), tx.Set(bindingsKeyPrefix+n.ID, set.Bindings()))
		})
	}
	n.setOffer(manifest, encoded, set)
	if err != nil {
		n.manifestHash = [sha256.Size]byte{} // so that the next link tries again
	}
	n.fleet.bumpRevision(n.Record().Space())
	for _, tool := range set.Rejected {
		if !tool.Central && !slices.Contains(earlier.Rejected, tool) {
			n.fleet.opts.Log.Warn().Str("node", n.Label()).Str("server", tool.Server).Str("tool", tool.Tool).
				Str("reason", tool.Reason).Msg("tool set aside")
		}
	}
	return err
}

// keepUnlistedTools gives a server that has not come up all that it last
// said, so that a node's restart changes neither the list nor any tool's name.
func keepUnlistedTools(tx store.Tx, key string, manifest wire.Manifest) error {
	if !slices.ContainsFunc(manifest.Servers, func(s wire.Server) bool { return s.Tools == nil }) {
		return nil
	}
	last, err := store.GetJSON[wire.Manifest](tx, key)
	if err != nil && !errors.Is(err, store.ErrNotFound) {
		return err
	}
	earlier := map[string]wire.Server{}
	for _, server := range last.Servers {
		earlier[server.Name] = server
	}
	budget := 2*wire.MaxManifest - len(mcp.Encode(manifest))
	for i, server := range manifest.Servers {
		if was, known := earlier[server.Name]; known && server.Tools == nil {
			budget -= len(mcp.Encode(was))
			if budget < 0 {
				break
			}
			was.Status, was.Error, was.Warning = server.Status, server.Error, server.Warning
			manifest.Servers[i] = was
		}
	}
	return nil
}

func (n *Node) setOffer(manifest wire.Manifest, encoded []byte, set *catalog.Set) {
	n.manifestHash = sha256.Sum256(encoded)
	n.offer.Store(&Offer{
		Version: catalog.Clip(manifest.Version, maxLabel), OS: catalog.Clip(manifest.OS, maxLabel),
		Arch: catalog.Clip(manifest.Arch, maxLabel), Warning: catalog.Clip(manifest.Warning, maxWarning), Set: set,
	})
	n.Changes.Add(1)
}

// replaceSet needs n.writeMu.
func (n *Node) replaceSet(set *catalog.Set) {
	offer := *n.Offer()
	offer.Set = set
	n.offer.Store(&offer)
	n.Changes.Add(1)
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
	if err := curate(name, edit, f.opts.Audit.Updater(record)); err != nil {
		return err
	}
	f.refresh(func(record Record) bool { return !record.Personal || record.UserID == by.User().ID })
	f.bumpRevision("") // a central tool is on no node
	f.giveWay("")
	return nil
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
		did, err := node.acceptTool(by, name, id)
		if accepted = accepted || did; err != nil {
			return err
		}
	}
	switch {
	case accepted:
		nodes[0].fleet.giveWay("") // a tool that now only reads may have come within a reach
		return nil
	case id != "":
		return fault.New(fault.Conflict,
			"That change of %.128q has been accepted, or the tool has changed again. Review its changes.", name)
	}
	return fault.New(fault.NotFound, `No change of %.128q waits. "nexusd tool changes" lists them.`, name)
}

func (n *Node) acceptTool(by *authn.Principal, name, id string) (bool, error) {
	n.writeMu.Lock()
	defer n.writeMu.Unlock()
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
