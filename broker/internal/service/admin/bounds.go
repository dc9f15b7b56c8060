package admin

import (
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
)

// credentialBounds refuses, when a credential is made or edited, what its user's rights would take away at each call.
type credentialBounds struct {
	session   *Session
	parts     *Service
	user      authz.User
	delegated bool
	// held is what the credential has already, which an edit may name again.
	held authz.ScopeSpec
}

func (s *Session) boundsOf(parts *Service, holder authn.Holder) credentialBounds {
	user, _ := parts.Credentials.User(holder.UserID) // one who is gone reaches nothing
	user.Disabled = false                            // their credentials can be narrowed before they are enabled again
	return credentialBounds{session: s, parts: parts, user: user, delegated: holder.MadeBy != ""}
}

// selectors turns node names into the ids that a scope holds.
func (b credentialBounds) selectors(nodes []string) ([]string, error) {
	return fleet.Selectors(nodes, b.findNode)
}

// findNode gives a name the meaning that it has for the credential's user, whose node may share it with others'.
func (b credentialBounds) findNode(idOrName string) (*fleet.Node, error) {
	node, err := b.parts.Fleet.FindFor(b.user.ID, idOrName)
	if err != nil || !b.session.sees(node) {
		seen, err := b.session.FindNode(idOrName)
		if err != nil {
			return nil, err
		}
		node = seen.Node
	}
	reach := authz.FullScope().Within(b.user, b.delegated)
	switch record := node.Record(); {
	case slices.Contains(b.held.Nodes, node.ID), reach.AllowsNode(record.Authz()):
		return node, nil
	case record.Private && reach.IsGuestOn(record.Authz()):
		return nil, authz.ErrPrivateNode
	case record.Personal:
		return nil, fault.New(fault.Forbidden,
			`The node %q is another user's, and is not shared. Share it first, with "nexusd node share".`, record.Name)
	default:
		return nil, fault.New(fault.Forbidden,
			`The node %q is beyond the reach of %q. An admin widens that with "nexusd user edit".`,
			record.Name, b.user.Name)
	}
}

// exceededBy reports whether the credential could not use a permission.
func (b credentialBounds) exceededBy(permission string) bool {
	return b.checkPermission(permission) != nil
}

func (b credentialBounds) checkPermission(permission string) error {
	scope := authz.ScopeSpec{Permissions: []string{permission}}.Scope().Within(b.user, b.delegated)
	perUser := b.parts.Plugins.OpensPrivateData(permission)
	switch {
	case len(scope.ForPlugin(perUser).Permissions) > 0:
		return nil
	case perUser:
		return fault.New(fault.Forbidden,
			"The permission %s opens private data, so only %q can grant it, to a credential that they made themselves.",
			permission, b.user.Name)
	default:
		return fault.New(fault.Forbidden,
			`The permission %s is beyond the reach of %q. An admin widens that with "nexusd user edit".`,
			permission, b.user.Name)
	}
}

func (b credentialBounds) checkPermissions(permissions []string) error {
	for _, permission := range permissions {
		if err := b.checkPermission(permission); err != nil && !slices.Contains(b.held.Permissions, permission) {
			return fault.At("permissions", err)
		}
	}
	return nil
}
