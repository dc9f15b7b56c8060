package pluginhost

import (
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
	"github.com/nexusd/nexusd/sdk/protocol"
)

// Permission is one that a plugin declares.
type Permission struct {
	// Name is PLUGIN.NAME.
	Name, Description string
	// PerUser is set if each user has data of their own in its plugin.
	PerUser bool
}

// Permissions lists those that a protocol.Token, which includes an OAuth grant, or a protocol.Node can have.
func (h *Host) Permissions(holder string) (all []Permission) {
	for _, p := range h.sorted() {
		for _, permission := range p.version.Load().GetPermissions() {
			if hostcore.CanHold(holder, permission) {
				all = append(all, Permission{
					p.name + "." + permission.GetName(), permission.GetDescription(), p.version.Load().GetPerUser(),
				})
			}
		}
	}
	return all
}

// NodePermissionNames names the Permissions of nodes.
func (h *Host) NodePermissionNames() (names []string) {
	for _, permission := range h.Permissions(protocol.Node) {
		names = append(names, permission.Name)
	}
	return names
}

// OpensPrivateData reports whether a permission, as PLUGIN.NAME, is one of a per-user plugin.
func (h *Host) OpensPrivateData(permission string) bool {
	name, _, _ := strings.Cut(permission, ".")
	p, _ := h.find(name)
	return p != nil && p.version.Load().GetPerUser()
}

// declares reports whether the plugin declares a permission of this name for tokens.
func (v *version) declares(name string) bool { return v.CanGrant(protocol.Token, name) }

// allPermissions returns the declared permissions, and the two that every plugin has.
func (v *version) allPermissions() []*pb.Permission {
	all := slices.Clone(v.GetPermissions())
	for _, builtIn := range []*pb.Permission{
		{Name: authz.ReadPermission, Description: "For a token or a member: read its data, and get its context."},
		{Name: authz.WritePermission, Description: "For a token or a member: read and write its data."},
	} {
		if !v.declares(builtIn.GetName()) {
			builtIn.Holders = []string{protocol.Token}
			all = append(all, builtIn)
		}
	}
	return all
}

// Offer is a plugin that a token or a member can be given.
type Offer struct {
	Name, Title, Description string
	// Needs lists the permissions that its tools need besides PLUGIN.read or PLUGIN.write.
	Needs   []string
	PerUser bool
	// OnlyForMembers is set if it has no tools and no context, but routes that a member or their node may use.
	OnlyForMembers bool
}

// Offers lists the plugins for which PLUGIN.read and PLUGIN.write open something.
func (h *Host) Offers() (offers []Offer) {
	for _, p := range h.sorted() {
		v := p.version.Load()
		tools := mcpTools(v.Manifest)
		offer := Offer{Name: p.name, Title: strings.ToUpper(p.name[:1]) + p.name[1:], Description: v.GetDescription()}
		offer.PerUser = v.GetPerUser()
		for _, tool := range tools {
			needed := p.name + "." + tool.GetPermission()
			if tool.GetPermission() != "" && !slices.Contains(offer.Needs, needed) {
				offer.Needs = append(offer.Needs, needed)
			}
		}
		offer.OnlyForMembers = len(tools) == 0 && !v.GetSharesContext()
		if !offer.OnlyForMembers || slices.ContainsFunc(v.GetRoutes(), func(route *pb.Route) bool {
			callers := route.GetCallers()
			return slices.Contains(callers, protocol.Member) || slices.Contains(callers, protocol.Node)
		}) {
			offers = append(offers, offer)
		}
	}
	return offers
}

// PermissionsFor returns those of a new credential: the ones that it asks for,
// and the default ones that come with such a scope, less without.
func (h *Host) PermissionsFor(spec authz.ScopeSpec, without []string) ([]string, error) {
	wanted := slices.Clone(spec.Permissions)
	unnarrowed := len(spec.Nodes) == 0 && new(spec.Scope()).AllowsAnyTool()
	for _, p := range h.sorted() {
		v := p.version.Load()
		for _, permission := range v.GetPermissions() {
			namesTool := slices.ContainsFunc(v.GetTools(), func(tool *pb.Tool) bool {
				return tool.GetPermission() == permission.GetName() && slices.Contains(spec.Tools, tool.GetName())
			})
			if permission.GetStandard() && hostcore.CanHold(protocol.Token, permission) && (namesTool || unnarrowed) {
				wanted = append(wanted, p.name+"."+permission.GetName())
			}
		}
	}
	spec.Permissions = nil
	return h.ChangePermissions(spec, wanted, without)
}

// ChangePermissions returns the permissions of spec with those of add, less those of remove.
func (h *Host) ChangePermissions(spec authz.ScopeSpec, add, remove []string) ([]string, error) {
	held := spec.Permissions
	for _, name := range slices.Concat(add, remove) {
		if slices.Contains(held, name) { // its plugin may be gone
			continue
		}
		if err := h.checkPermission(name); err != nil {
			return nil, err
		}
	}
	wanted := slices.Compact(slices.Sorted(slices.Values(slices.Concat(held, add))))
	spec.Permissions = slices.DeleteFunc(slices.Clone(wanted), func(name string) bool {
		plugin, writes := strings.CutSuffix(name, "."+authz.WritePermission)
		return slices.Contains(remove, name) || writes && slices.Contains(remove, plugin+"."+authz.ReadPermission)
	})
	for _, name := range remove {
		if !slices.Contains(held, name) && h.allowsWithout(spec.Scope(), name) {
			return nil, fault.New(fault.InvalidArgument, "Leaving out %s withholds nothing, since this scope reaches "+
				"that plugin without it. Exclude its tools with --tool '!NAME', or narrow the scope with --node.", name)
		}
	}
	return spec.Permissions, nil
}

func (h *Host) checkPermission(name string) error {
	pluginName, permission, _ := strings.Cut(name, ".")
	p, _ := h.find(pluginName)
	switch {
	case p != nil && (levels[permission] > authz.NoAccess || p.version.Load().declares(permission)):
		return nil
	case slices.Contains(h.NodePermissionNames(), name):
		return fault.New(fault.InvalidArgument,
			`The permission %s is for AgentDock nodes, and means nothing to a token. "nexusd node allow" grants it.`,
			name)
	}
	return fault.New(fault.InvalidArgument,
		`No plugin has the permission %.100q. "nexusd plugin list --json" shows them.`, name)
}

// levels has the two permissions that every plugin has. Any other gives authz.NoAccess.
var levels = map[string]authz.Level{authz.ReadPermission: authz.ReadAccess, authz.WritePermission: authz.WriteAccess}

// allowsWithout reports whether name is PLUGIN.read or PLUGIN.write, and scope gives that access although it lacks it.
func (h *Host) allowsWithout(scope authz.Scope, name string) bool {
	pluginName, permission, _ := strings.Cut(name, ".")
	p, _ := h.find(pluginName)
	level := levels[permission]
	if p == nil || level == authz.NoAccess || p.version.Load().declares(permission) {
		return false
	}
	return slices.ContainsFunc(mcpTools(p.version.Load().Manifest), func(tool *pb.Tool) bool {
		counts := level == authz.ReadAccess || tool.GetAccess() != pb.Access_ACCESS_READS
		unlocked := tool.GetPermission() == "" ||
			slices.Contains(scope.Permissions, pluginName+"."+tool.GetPermission())
		return counts && unlocked && scope.PluginAccess(pluginName, tool.GetName()) >= level
	})
}

// mcpTools are a plugin's tools on /mcp.
func mcpTools(m *pb.Manifest) []*pb.Tool {
	return slices.DeleteFunc(slices.Clone(m.GetTools()), func(tool *pb.Tool) bool { return tool.GetEndpoint() != "" })
}

func (v *version) scopeOf(caller *authn.Principal) *authz.Scope {
	return caller.Scope().ForPlugin(v.GetPerUser())
}

// toolAccess returns how far a caller may use a tool, by its scope and by what the plugin declares.
func (v *version) toolAccess(caller *authn.Principal, tool *pb.Tool) authz.Level {
	var level authz.Level
	if tool.GetEndpoint() == "" {
		level = v.scopeOf(caller).PluginAccess(v.GetName(), tool.GetName())
	} else { // an endpoint takes no MCP token, and its own callers have no scope
		level = routeAccess(caller, v.Declaration)
	}
	if level == authz.NoAccess || !v.Allows(callerAt(caller, v.Declaration, level), tool) {
		return authz.NoAccess
	}
	return level
}

// contextAccess returns the level at which a caller gets the plugin's part of the context.
func (v *version) contextAccess(caller *authn.Principal) (level authz.Level) {
	scope := v.scopeOf(caller)
	offered := mcpTools(v.Manifest)
	if len(offered) == 0 {
		return scope.PluginAccess(v.GetName(), "")
	}
	for _, tool := range offered {
		level = max(level, v.toolAccess(caller, tool))
		// PLUGIN.read gives the context also if every tool writes, but not if each is withheld for another reason.
		if !scope.Excludes(tool.GetName()) && v.Allows(callerAt(caller, v.Declaration, authz.WriteAccess), tool) {
			level = max(level, min(scope.PermittedAccess(v.GetName()), authz.ReadAccess))
		}
	}
	return level
}

// permit returns a function that reports whether the caller still has all that the plugin is told now.
func (v *version) permit(caller *authn.Principal, tool *pb.Tool, level authz.Level) func() bool {
	if level == authz.NoAccess || tool.GetAccess() == pb.Access_ACCESS_READS {
		level = authz.ReadAccess
	}
	told := callerAt(caller, v.Declaration, level)
	return func() bool {
		return v.toolAccess(caller, tool) >= level && v.Covers(callerAt(caller, v.Declaration, level), told)
	}
}
