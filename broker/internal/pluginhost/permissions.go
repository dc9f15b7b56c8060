package pluginhost

import (
	"slices"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/sdk/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Permission is one that a plugin declares.
type Permission struct {
	// Name is PLUGIN.NAME.
	Name, Description string
}

// Permissions lists those of all plugins that a token or an OAuth grant can have.
func (h *Host) Permissions() []Permission { return h.permissionsOf(protocol.Token) }

// PermissionsOfNodes lists those of all plugins that a node can have.
func (h *Host) PermissionsOfNodes() []Permission { return h.permissionsOf(protocol.Node) }

func (h *Host) permissionsOf(holder string) (all []Permission) {
	for _, p := range h.sorted() {
		for _, permission := range p.version.Load().GetPermissions() {
			if hostcore.CanHold(holder, permission) {
				all = append(all, Permission{p.name + "." + permission.GetName(), permission.GetDescription()})
			}
		}
	}
	return all
}

// NodePermissions names the PermissionsOfNodes.
func (h *Host) NodePermissions() (names []string) {
	for _, permission := range h.PermissionsOfNodes() {
		names = append(names, permission.Name)
	}
	return names
}

// PermissionsFor returns those of a new credential: the ones that its scope asks
// for, and the standard ones that come with such a scope, less without.
func (h *Host) PermissionsFor(scope access.Scope, without []string) ([]string, error) {
	var declared, granted []string
	for _, p := range h.sorted() {
		v := p.version.Load()
		for _, permission := range v.GetPermissions() {
			if !hostcore.CanHold(protocol.Token, permission) {
				continue
			}
			name := p.name + "." + permission.GetName()
			namesTool := slices.ContainsFunc(v.GetTools(), func(tool *pb.Tool) bool {
				return tool.GetPermission() == permission.GetName() && slices.Contains(scope.Tools, tool.GetName())
			})
			standard := permission.GetStandard() && (namesTool || scope.AllowsAnyTool() && len(scope.Nodes) == 0)
			if declared = append(declared, name); (standard || slices.Contains(scope.Permissions, name)) && !slices.Contains(without, name) {
				granted = append(granted, name)
			}
		}
	}
	for _, name := range slices.Concat(scope.Permissions, without) {
		switch {
		case slices.Contains(declared, name):
		case slices.Contains(h.NodePermissions(), name):
			return nil, fault.New(fault.InvalidArgument, `The permission %s is for AgentDock nodes, and means nothing to a token. "nexusd node allow" grants it.`, name)
		default:
			return nil, fault.New(fault.InvalidArgument, `No plugin has the permission %.100q. "nexusd plugin list --json" shows them.`, name)
		}
	}
	return granted, nil
}
