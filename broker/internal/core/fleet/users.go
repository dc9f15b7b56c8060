package fleet

import (
	"cmp"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/internal/fault"
)

func (n *Node) userName() string {
	id := n.stored.Load().UserID
	user, _ := n.fleet.opts.Users.User(id)
	return cmp.Or(user.Name, id)
}

func (f *Fleet) suspends(record Record) bool {
	user, _ := f.opts.Users.User(record.UserID)
	return user.Suspends(record.Authz())
}

// followUser cuts off a user's nodes, or lets them back. Shared tools that they now reach may want their tools' names.
func (f *Fleet) followUser(id string) {
	f.giveWaySoon(id)
	f.writing.Lock()
	defer f.unlock()
	for _, node := range f.Nodes() {
		if stored := node.stored.Load(); stored.UserID == id && stored.suspended != f.suspends(stored.Record) {
			node.enforce(new(*stored), nil)
		}
	}
}

// reachOf returns the most that a credential of a user's may use, also while they are disabled.
func (f *Fleet) reachOf(userID string) *authz.Scope {
	user, _ := f.opts.Users.User(userID)
	user.Disabled = false
	return new(authz.FullScope().Within(user, false))
}

// reachesTool reports whether a user may use a listing's tool on any shared node.
func (f *Fleet) reachesTool(userID string, listing *catalog.Listing) bool {
	reach := f.reachOf(userID)
	return slices.ContainsFunc(f.NodesFor(""), func(node *Node) bool {
		if !reach.AllowsNode(node.Authz()) {
			return false
		}
		tool := node.Offer().Find(listing.Name)
		return tool != nil && tool.ID == listing.ID && reach.AllowsOnNode(node.Authz(), tool)
	})
}

// RemoveUser deletes a user's open codes and personal nodes, and passes their shared nodes to the heir, as delegated.
// The user must be disabled, so that they pair no more. It may be repeated after a failure.
func (f *Fleet) RemoveUser(by *authn.Principal, userID, heirID string) error {
	err := f.change(func() error {
		theirs := f.codesWhere(func(code pairingCode) bool { return code.UserID == userID || code.MadeBy == userID })
		return f.replaceCodes(theirs, nil, store.Detached(f.opts.Store))
	})
	if err != nil {
		return err
	}
	for _, node := range f.Nodes() {
		record := node.Record()
		if record.UserID != userID {
			continue
		}
		audited := by.AuditRecord("node.change", "pass on from a removed user")
		if record.Personal {
			audited = by.AuditRecord("node.remove", "with its user")
		}
		err := node.edit(audited, func(stored *storedNode) error {
			if stored.Personal {
				stored.removed, stored.Enabled = true, false
			} else { // its call-backs would get the heir's rights, while the removed user may still have the machine
				stored.Holder, stored.Permissions = authn.Holder{UserID: heirID, MadeBy: userID}, nil
			}
			return nil
		})
		if err != nil && !fault.Is(err, fault.UnknownNode) {
			return err
		}
	}
	return f.change(func() error {
		f.mu.Lock()
		delete(f.spaces, userID)
		f.mu.Unlock()
		f.opts.Catalog.Forget(userID)
		return f.opts.Catalog.Save(store.Detached(f.opts.Store))
	})
}
