package authz

import "github.com/nexusd/nexusd/internal/fault"

// Whoever runs a node's tools can read its device token. So a node reaches its user's private data only as long as no
// guest has used it, and while it has a permission for such data, no guest can.

// isGuest reports whether a credential is another user's, or one that someone else made. What acts for nobody is a
// plugin, which can read the data directory anyway.
func (n Node) isGuest(userID string, delegated bool) bool {
	return userID != "" && (userID != n.UserID || delegated)
}

// IsGuestOn reports whether the scope's credential is anything but one that the node's user made for themselves.
func (s *Scope) IsGuestOn(node Node) bool { return node.isGuest(s.userID, s.delegated) }

// ErrPrivateNode is why a guest cannot use a Private node.
var ErrPrivateNode = fault.New(fault.Forbidden, "This node may read its user's private data, so only their own "+
	`credentials use it. "nexusd node allow NODE --remove" takes that permission away.`)

// CheckOpensPrivateData says whether the actor may grant a node a permission for the private data of the node's user.
func (a Actor) CheckOpensPrivateData(node Node, permission string) error {
	switch {
	case !a.Allows(UsePrivate, node.UserID):
		return fault.New(fault.Forbidden,
			"%.100s would open the private data of the node's user, so only they can grant it.", permission)
	case node.Delegated:
		return fault.New(fault.Forbidden, "%.100s would open your private data to a node that someone else has "+
			"paired, shared or called, and whose token they may know. Remove it and pair it again.", permission)
	}
	return nil
}
