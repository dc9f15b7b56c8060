// Package toolset says which nodes and tools each caller sees. Calls, lists and error messages all ask a Set, so what
// a caller may not use, it cannot see.
package toolset

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/intern"
	"github.com/nexusd/nexusd/broker/internal/platform/signal"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lenient"
	"github.com/nexusd/nexusd/internal/mcp"
)

// The built-in tools.
const (
	ContextTool = "agentdock_context"
	CallTool    = "fleet_call"
	CopyTool    = "fleet_copy"
	ResultTool  = "fleet_result"
	SearchTool  = "fleet_tools"
)

// BuiltinNames lists the built-in tools.
func BuiltinNames() []string {
	return []string{ContextTool, CallTool, CopyTool, ResultTool, SearchTool}
}

// Options are a Registry's parts and limits.
type Options struct {
	Fleet *fleet.Fleet
	// MaxListed is how many tools /mcp lists, unless the central and the featured tools are more.
	MaxListed int
	// Builtins defines the built-in tools for a caller, in a new slice.
	Builtins func(caller *authn.Principal) []mcp.Object
}

// Registry has the tools of all nodes and plugins.
type Registry struct {
	opts           Options
	inventories    *inventories
	serverLists    intern.Table[uint64, List]
	indexes        indexes
	plugins        atomic.Pointer[plugins]
	pluginsChanged signal.Signal
}

// New returns a Registry with no plugins.
func New(opts Options) *Registry {
	r := &Registry{opts: opts, inventories: newInventories()}
	r.SetPlugins(nil, nil)
	return r
}

// Set is the tools of one caller. It follows the fleet and the caller's scope, but has the plugins as they were when
// it was made, so make one for each request.
type Set struct {
	Caller   *authn.Principal
	registry *Registry
	plugins  *plugins
}

// For returns the caller's Set.
func (r *Registry) For(caller *authn.Principal) Set { return Set{caller, r, r.plugins.Load()} }

// Find returns the node that the caller means by an id or a name, if their user reaches it; or nil. The caller may
// still not see it.
func (s Set) Find(idOrName string) *fleet.Node {
	scope := s.Caller.Scope()
	node, _ := s.registry.opts.Fleet.FindFor(scope.UserID(), idOrName)
	if node == nil || !scope.UserReaches(node.Authz()) {
		return nil
	}
	return node
}

// scopeOn returns the scope that judges a node's tools.
func (s Set) scopeOn(node *fleet.Node) *authz.Scope {
	return s.Caller.Scope().On(node.Authz())
}

// Unnarrowed reports whether the caller's scope leaves a node's tools alone, or with nil, those of any node.
func (s Set) Unnarrowed(node *fleet.Node) bool {
	if node == nil {
		return s.Caller.Scope().Widest().AllowsAnyTool()
	}
	return s.scopeOn(node).AllowsAnyTool()
}

// Sees reports whether a node exists, is enabled and is in the caller's scope.
func (s Set) Sees(node *fleet.Node) bool {
	return node != nil && node.Refusal() == nil && s.Caller.Scope().AllowsNode(node.Authz())
}

// MayUse reports whether the caller may call a node's tool on /mcp, where a plugin's tool of that name hides it.
func (s Set) MayUse(node *fleet.Node, tool *catalog.Tool) bool {
	return tool != nil && tool.Available() && s.scopeOn(node).AllowsTool(tool) && !s.plugins.hide(tool)
}

// MayUseBuiltin reports whether the caller may call a built-in tool.
func (s Set) MayUseBuiltin(name string) bool {
	return !s.Caller.Scope().Excludes(name) && !s.registry.curation(name).Hidden
}

// MayUsePlugin reports whether a plugin's tool exists, and the caller may call it.
func (s Set) MayUsePlugin(tool *PluginTool) bool { return s.PluginAccess(tool) > authz.NoAccess }

// PluginAccess returns how far the caller may use a plugin's tool, which may be nil.
func (s Set) PluginAccess(tool *PluginTool) authz.Level {
	if tool == nil || s.pluginCuration(tool).Hidden {
		return authz.NoAccess
	}
	return tool.Access(s.Caller)
}

// InScope is the check for work that has begun, which only the caller's scope can end. A nil tool means all tools.
func (s Set) InScope(node *fleet.Node, tool *catalog.Tool) bool {
	return s.Caller.Scope().AllowsOnNode(node.Authz(), tool)
}

// Nodes returns the nodes that the caller sees, by name.
func (s Set) Nodes() []*fleet.Node {
	hidden := func(node *fleet.Node) bool { return !s.Sees(node) }
	return slices.DeleteFunc(slices.Clone(s.registry.opts.Fleet.NodesFor(s.Caller.Scope().UserID())), hidden)
}

// Tools yields the tools that the caller may use on a node, by name.
func (s Set) Tools(node *fleet.Node) iter.Seq[*catalog.Tool] {
	return func(yield func(*catalog.Tool) bool) {
		tools := node.Offer().Tools
		for i := range tools {
			if s.MayUse(node, &tools[i]) && !yield(&tools[i]) {
				return
			}
		}
	}
}

// ListedAs returns the names under which the caller may use a node's tools that are also named so.
func (s Set) ListedAs(node *fleet.Node, name string) (names []string) {
	for tool := range s.Tools(node) {
		if tool.IsAlso(name) {
			names = append(names, tool.Name)
		}
	}
	return names
}

// ErrUnknownTool is the error for a tool that does not exist, or that the caller may not use.
func ErrUnknownTool(name string) error {
	return fault.New(fault.UnknownTool, "There is no tool named %.128q. List the tools again.", name)
}

// ErrUnknownNode is the error for a node that does not exist, or that the caller does not see.
func ErrUnknownNode(name string) *fault.Error {
	return fault.New(fault.UnknownNode, "There is no node %.100q. %s lists them.", name, ContextTool)
}

// Explain says why the caller cannot call a tool on a node, and where it can. node is nil if nodeID names none.
func (s Set) Explain(tool, nodeID string, node *fleet.Node) error {
	providers := s.Providers(tool)
	switch {
	case s.Sees(node) && s.waitsForOwner(node, node.Offer().Find(tool)):
		return fault.New(fault.UnknownTool,
			"%s has changed on %q, and is withheld until the change is accepted.", tool, node.Record().Name)
	case providers == nil:
		return ErrUnknownTool(tool)
	case nodeID == "":
		return fault.New(fault.InvalidArgument, "%s needs a node_id, as a string. %s%s",
			tool, providers, s.inventory().byName[tool].renamedNotice())
	case !s.Sees(node):
		return fault.New(fault.UnknownNode, "There is no node %.100q. %s", nodeID, providers)
	}
	if listed := s.ListedAs(node, tool); len(listed) > 0 {
		return fault.New(fault.NotFound,
			"The node %q has %s as %s. Call one of those.", node.Record().Name, tool, strings.Join(listed, ", "))
	}
	return fault.New(fault.NotFound, "The node %q does not have %s. %s", node.Record().Name, tool, providers)
}

func (s Set) waitsForOwner(node *fleet.Node, tool *catalog.Tool) bool {
	return tool != nil && tool.Withheld() && !tool.Hidden && s.scopeOn(node).AllowsTool(tool)
}

// PluginTool is a central tool: one that a plugin serves for the whole fleet, and that takes no node_id.
type PluginTool struct {
	Plugin, Name string
	// Endpoint is the path at which it is served, and empty for /mcp.
	Endpoint   string
	Definition mcp.Object
	// Private is set for a tool that requires a permission. What it takes and returns is never stored.
	Private bool
	// PerUser is set if its plugin keeps each user's data apart.
	PerUser bool
	// Lenient is nil unless the tool is a bundled plugin's.
	Lenient *lenient.Schema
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

// ContextSource is a plugin that adds to the member "shared" of agentdock_context.
type ContextSource struct {
	Name    string
	PerUser bool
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
	return s.plugins.find(endpoint, name)
}

func (p *plugins) find(endpoint, name string) *PluginTool {
	return p.byName[pluginKey{endpoint, strings.ToLower(name)}]
}

// hide reports whether a plugin's tool has the name of a node's on /mcp.
func (p *plugins) hide(tool *catalog.Tool) bool { return p.find("", tool.Name) != nil }

// IsPrivate reports whether a name is that of a Private tool on /mcp.
func (s Set) IsPrivate(name string) bool {
	tool := s.PluginTool("", name)
	return tool != nil && tool.Private
}

// ContextSources returns all of them, whoever may use them.
func (s Set) ContextSources() []ContextSource { return s.plugins.sources }
