package admin

import (
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Choices are what a scope could be given, for a form to offer.
type Choices struct {
	Nodes       []Node
	Plugins     []PluginChoice
	Permissions []pluginhost.Permission
}

// PluginChoice is a plugin whose data a scope could reach.
type PluginChoice struct {
	pluginhost.Offer
	// ReadOnly is set if it cannot be given PLUGIN.write, and SomeTools if not even PLUGIN.read, but only tools.
	ReadOnly, SomeTools bool
}

// CredentialChoices returns what is within reach of a token or a grant that has this holder.
func (s *Session) CredentialChoices(holder authn.Holder) (choices Choices) {
	parts, err := s.open(authz.Change, holder.UserID)
	if err != nil {
		return choices
	}
	bounds := s.boundsOf(parts, holder)
	reach := authz.FullScope().Within(bounds.user, bounds.delegated)
	choices.Nodes = slices.DeleteFunc(
		s.Nodes(),
		func(node Node) bool { return !reach.AllowsNode(node.Record().Authz()) },
	)
	for _, offer := range parts.Plugins.Offers() {
		tools := parts.Plugins.ToolsOf(offer.Name)
		scope := reach.ForPlugin(offer.PerUser)
		reaches := func(tool string) bool { return scope.PluginAccess(offer.Name, tool) > authz.NoAccess }
		choice := PluginChoice{
			Offer: offer, ReadOnly: bounds.exceededBy(offer.Name + "." + authz.WritePermission),
			SomeTools: bounds.exceededBy(offer.Name + "." + authz.ReadPermission),
		}
		if !offer.OnlyForMembers && (!choice.SomeTools || slices.ContainsFunc(tools, reaches)) {
			choices.Plugins = append(choices.Plugins, choice)
		}
	}
	choices.Permissions = slices.DeleteFunc(parts.Plugins.Permissions(protocol.Token),
		func(permission pluginhost.Permission) bool { return bounds.exceededBy(permission.Name) })
	return choices
}

// ReachChoices returns what a member's reach could be given: that which is shared.
func (s *Session) ReachChoices() (choices Choices) {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return choices
	}
	choices.Nodes = slices.DeleteFunc(s.Nodes(), func(node Node) bool { return node.Record().Personal })
	for _, offer := range parts.Plugins.Offers() {
		if !offer.PerUser {
			choices.Plugins = append(choices.Plugins, PluginChoice{Offer: offer})
		}
	}
	choices.Permissions = slices.DeleteFunc(parts.Plugins.Permissions(protocol.Token),
		func(permission pluginhost.Permission) bool { return permission.PerUser })
	return choices
}
