package toolset

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/mcp"
)

// PluginTool is a central tool: one that a plugin serves for the whole fleet, and that takes no node_id.
type PluginTool struct {
	Name string
	// Endpoint is the path at which it is served, and empty for /mcp.
	Endpoint   string
	Definition mcp.Object
	// Access returns how far a caller may use it.
	Access func(*authn.Principal) authz.Level
	// Permit returns a function that reports whether a call which begins now, at this level, is still allowed.
	Permit func(*authn.Principal, authz.Level) func() bool
	// Destroys reports whether one call is destructive.
	Destroys func(ctx context.Context, caller *authn.Principal, arguments mcp.Raw) (bool, error)
	Call     func(
		ctx context.Context, caller *authn.Principal, level authz.Level, arguments mcp.Raw, progress func(mcp.Raw),
	) (mcp.Raw, error)
}

// UsableBy reports whether the tool exists, and caller may see and call it.
func (t *PluginTool) UsableBy(caller *authn.Principal) bool {
	return t != nil && t.Access(caller) > authz.NoAccess
}

// ContextSource is a plugin that adds to the member "shared" of agentdock_context.
type ContextSource struct {
	Name string
	// Access returns how far a caller reaches the plugin. A caller with no access gets no part.
	Access func(*authn.Principal) authz.Level
	// Part returns a JSON object.
	Part func(context.Context, *authn.Principal, authz.Level) (mcp.Raw, error)
}

// plugins is what all plugins offer at one time. It never changes.
type plugins struct {
	tools   []*PluginTool // by name
	byName  map[pluginKey]*PluginTool
	sources []ContextSource
}

type pluginKey struct{ endpoint, lowerName string }

// SetPlugins replaces what plugins offer. Each tool hides the nodes' tools of its name, even if nobody may use it.
func (r *Registry) SetPlugins(tools []*PluginTool, sources []ContextSource) {
	next := &plugins{tools: slices.Clone(tools), byName: map[pluginKey]*PluginTool{}, sources: sources}
	slices.SortFunc(next.tools, func(a, b *PluginTool) int { return cmp.Compare(a.Name, b.Name) })
	for _, tool := range tools {
		next.byName[pluginKey{tool.Endpoint, strings.ToLower(tool.Name)}] = tool
	}
	r.plugins.Store(next)
	r.pluginsChanged.Broadcast()
}

// PluginTool returns the tool that has this name at an endpoint, in any letter case, whoever may use it; or nil.
func (s Set) PluginTool(endpoint, name string) *PluginTool {
	return s.plugins.byName[pluginKey{endpoint, strings.ToLower(name)}]
}

// PluginDefinitions lists the plugins' tools that the caller may use at an endpoint.
func (s Set) PluginDefinitions(endpoint string) (definitions []mcp.Object) {
	for _, tool := range s.plugins.tools {
		if tool.Endpoint == endpoint && tool.UsableBy(s.Caller) {
			definitions = append(definitions, tool.Definition)
		}
	}
	return definitions
}

// ContextSources returns all of them, whoever may use them.
func (s Set) ContextSources() []ContextSource { return s.plugins.sources }
