package fleet

import (
	"cmp"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
)

// SetPerUserPlugins names the plugins whose permissions make a node Private. Only then is it known who reaches which
// node, so the first call also settles the names of members' tools.
func (f *Fleet) SetPerUserPlugins(names []string) {
	defer f.giveWaySoon("")
	f.writing.Lock()
	defer f.unlock()
	f.perUser = names
	for _, node := range f.Nodes() {
		if record := node.Record(); record.Private != f.isPrivate(record) {
			node.enforce(new(*node.stored.Load()), nil)
		}
	}
	f.knowsReach.Store(true)
}

// isPrivate needs f.writing.
func (f *Fleet) isPrivate(record Record) bool {
	return record.MadeBy == "" && slices.ContainsFunc(record.Permissions, func(permission string) bool {
		plugin, _, _ := strings.Cut(permission, ".")
		return slices.Contains(f.perUser, plugin)
	})
}

// NoteUse must precede each request that may make the node read a file or run a program. A guest's first one makes a
// node that calls back delegated, for good.
func (n *Node) NoteUse(by *authn.Principal) error {
	if stored := n.stored.Load(); stored.MadeBy != "" || !stored.CallsBack() || !by.Scope().IsGuestOn(stored.Authz()) {
		return nil
	}
	record := by.AuditRecord("node.change", "close to private data, since another's credential uses it")
	return n.edit(record, func(stored *storedNode) error {
		if stored.Private { // since the request was authorized
			return authz.ErrPrivateNode
		}
		stored.MadeBy = cmp.Or(stored.MadeBy, by.HolderFor(stored.UserID).MadeBy)
		return nil
	})
}
