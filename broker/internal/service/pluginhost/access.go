package pluginhost

import (
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// mcpTools are the plugin's tools on /mcp.
func (v *version) mcpTools() []*pb.Tool {
	return slices.DeleteFunc(slices.Clone(v.GetTools()), func(tool *pb.Tool) bool { return tool.GetEndpoint() != "" })
}

// toolAccess returns how far a caller may use a tool, by its scope and by what the plugin declares.
func (v *version) toolAccess(caller *authn.Principal, tool *pb.Tool) authz.Level {
	level := authz.WriteAccess // an endpoint takes no MCP token, and its own callers have no scope
	if tool.GetEndpoint() == "" {
		level = caller.Scope().PluginAccess(v.GetName(), tool.GetName())
	}
	if level == authz.NoAccess || !v.Allows(callerAt(caller, level), tool) {
		return authz.NoAccess
	}
	return level
}

// contextAccess returns the level at which a caller gets the plugin's part of the context.
func (v *version) contextAccess(caller *authn.Principal) (level authz.Level) {
	scope, offered := caller.Scope(), v.mcpTools()
	if len(offered) == 0 {
		return scope.PluginAccess(v.GetName(), "")
	}
	for _, tool := range offered {
		level = max(level, v.toolAccess(caller, tool))
		// PLUGIN.read gives the context also if every tool writes, but not if each is withheld for another reason.
		if !scope.Excludes(tool.GetName()) && v.Allows(callerAt(caller, authz.WriteAccess), tool) {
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
	had := caller.Scope().Permissions
	return func() bool {
		lost := slices.ContainsFunc(had, func(held string) bool {
			name, own := strings.CutPrefix(held, v.GetName()+".")
			return own && v.declares(name) && !slices.Contains(caller.Scope().Permissions, held)
		})
		return !lost && v.toolAccess(caller, tool) >= level
	}
}
