// Package authz decides what a credential may use, and what a user may manage.
package authz

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wildcard"
	"github.com/nexusd/nexusd/sdk/protocol"
)

const (
	// TagPrefix marks a node selector that names a tag.
	TagPrefix = protocol.TagPrefix
	// exclusionPrefix marks a tool pattern that excludes.
	exclusionPrefix = "!"
	// anyNode is the selector of a Reach that has all nodes.
	anyNode = "*"
)

// Every plugin has these two permissions for tokens, as PLUGIN.read and PLUGIN.write.
const (
	ReadPermission  = "read"
	WritePermission = "write"
)

// ScopeSpec is a scope as requests and stored credentials write it. One that lists no nodes, or no tools,
// means all of them.
type ScopeSpec struct {
	// Nodes holds node ids and "tag:NAME", never node names: a rename widens nothing.
	Nodes []string `json:"nodes,omitempty"`
	// Tools holds patterns, in which * matches any characters. One that starts with ! excludes.
	Tools    []string `json:"tools,omitempty"`
	ReadOnly bool     `json:"read_only"`
	// Approve holds each destructive call until the owner allows it.
	Approve bool `json:"approve"`
	// Permissions holds plugins' permissions, as PLUGIN.NAME. Only the owner has them unasked.
	Permissions []string `json:"permissions,omitempty"`
	// List is the tool list that it gets on /mcp: FullList, which is the default, or CompactList. It allows nothing.
	List string `json:"list,omitempty"`
	// Rates holds rate limits, such as 60/m. They are no part of the Scope, so a change of them takes nothing away.
	Rates []string `json:"rates,omitempty"`
}

// The tool lists of /mcp.
const (
	FullList    = "full"
	CompactList = "compact"
)

// CheckList refuses a name that is neither empty nor a tool list's.
func CheckList(name string) error {
	if name != "" && name != FullList && name != CompactList {
		return fault.New(fault.InvalidArgument, "The list must be %q or %q, not %.40q.", FullList, CompactList, name)
	}
	return nil
}

func parsePattern(text string) (pattern string, excludes bool) {
	pattern, excludes = strings.CutPrefix(strings.TrimSpace(text), exclusionPrefix)
	return strings.TrimSpace(pattern), excludes
}

// Check refuses a pattern or a rate that is malformed, and an unknown list.
func (s ScopeSpec) Check() error {
	for _, text := range s.Tools {
		pattern, _ := parsePattern(text)
		if !wildcard.Valid(pattern) || pattern == "" || strings.ContainsAny(pattern, exclusionPrefix+" ") {
			return fault.At("tools", fault.New(fault.InvalidArgument,
				"%q is not a tool name, a pattern such as read_*, or an exclusion such as !wipe.", text))
		}
	}
	_, err := ParseRates(s.Rates)
	return cmp.Or(fault.At("rates", err), CheckList(s.List))
}

// Scope returns what the spec allows.
func (s ScopeSpec) Scope() Scope {
	scope := Scope{
		ReadOnly: s.ReadOnly, Approve: s.Approve, Compact: s.List == CompactList, Permissions: s.Permissions,
		nodes: s.Nodes, allNodes: len(s.Nodes) == 0,
	}
	for _, text := range s.Tools {
		if pattern, excludes := parsePattern(text); excludes {
			scope.excluded = append(scope.excluded, strings.ToLower(pattern))
		} else {
			scope.included = append(scope.included, pattern)
		}
	}
	scope.allTools = len(scope.included) == 0
	return scope
}

// Scope decides what a credential may use. The zero Scope allows nothing.
type Scope struct {
	ReadOnly, Approve, Compact bool
	Permissions                []string

	allNodes, allTools        bool
	nodes, included, excluded []string
	// OneServer is set for a grant that knows tools only by their server's names.
	OneServer bool
	// NamesAsOf is when the patterns were written. They mean the names that tools had then, whatever the owner has
	// renamed since.
	NamesAsOf time.Time

	// Within sets the rest. For a member, reach must allow a thing too, unless it is theirs, which own alone judges.
	userID     string
	delegated  bool
	reach, own *Scope
}

// FullScope allows every node and tool.
func FullScope() Scope { return Scope{allNodes: true, allTools: true} }

// AllowsNode reports whether the node is in scope.
func (s *Scope) AllowsNode(node Node) bool { return s.UserReaches(node) && s.selects(node) }

func (s *Scope) selects(node Node) bool {
	return s.allNodes || slices.ContainsFunc(s.nodes, func(selector string) bool {
		tag, isTag := strings.CutPrefix(selector, TagPrefix)
		return selector == node.ID || selector == anyNode || isTag && slices.Contains(node.Tags, tag)
	})
}

// UsesTags reports whether a node's tags can decide if it is in scope.
func (s *Scope) UsesTags() bool {
	isTag := func(selector string) bool { return strings.HasPrefix(selector, TagPrefix) }
	return slices.ContainsFunc(s.nodes, isTag) || s.reach != nil && s.reach.UsesTags()
}

// AllowsAnyTool reports whether the scope leaves nodes' tools alone. For one node, ask the scope that On returns.
func (s *Scope) AllowsAnyTool() bool {
	return s.allTools && len(s.excluded) == 0 && !s.ReadOnly && (s.reach == nil || s.reach.AllowsAnyTool())
}

// AllowsTool reports whether a node's tool is in scope. Ask the scope that On returns.
func (s *Scope) AllowsTool(tool *catalog.Tool) bool {
	switch {
	case s.ReadOnly && !tool.ReadOnly, s.excludesTool(tool), s.reach != nil && !s.reach.AllowsTool(tool):
		return false
	case s.allTools:
		return true
	case s.OneServer:
		return matchesAny(s.included, tool.Original)
	}
	named := tool.NamedAt(s.NamesAsOf)
	return matchesAny(s.included, named.Name) || matchesAny(s.included, named.Full)
}

// AllowsOnNode is AllowsNode and AllowsTool together. A nil tool stands for every tool.
func (s *Scope) AllowsOnNode(node Node, tool *catalog.Tool) bool {
	on := s.On(node)
	return s.AllowsNode(node) && (on.AllowsAnyTool() || tool != nil && on.AllowsTool(tool))
}

// AllowsShadowedTool is AllowsTool for one whose name is a central tool's. A pattern that has that name
// means the central tool, so no pattern includes this one.
func (s *Scope) AllowsShadowedTool(tool *catalog.Tool) bool {
	return s.allTools && (s.reach == nil || s.reach.allTools) && s.AllowsTool(tool)
}

// excludesTool tries each name that the tool has had or could have got, since which of them it is listed under
// depends on the tools that came before it.
func (s *Scope) excludesTool(tool *catalog.Tool) bool {
	if len(s.excluded) == 0 {
		return false
	}
	if s.excludes(tool.Original) || s.excludes(tool.Short) {
		return true
	}
	for named := range tool.NamesUntil(s.NamesAsOf) {
		if s.excludes(named.Name) || s.excludes(named.Full) {
			return true
		}
	}
	prefix := strings.ToLower(tool.ServerPrefix())
	return slices.ContainsFunc(s.excluded, func(pattern string) bool {
		matchesName := func(name string) bool { return wildcard.Match(pattern, strings.ToLower(name)) }
		// Without the prefix, "!f*" would take every tool of a server named files.
		return strings.HasPrefix(pattern, prefix) && slices.ContainsFunc(tool.PrefixedNames(), matchesName)
	})
}

// Excludes reports whether an exclusion matches name, in any letter case.
func (s *Scope) Excludes(name string) bool {
	return s.excludes(name) || s.reach != nil && s.reach.excludes(name)
}

func (s *Scope) excludes(name string) bool {
	return len(s.excluded) > 0 && matchesAny(s.excluded, strings.ToLower(name))
}

// Level is how far a scope reaches into a plugin.
type Level int

// Each level includes those before it.
const (
	NoAccess Level = iota
	ReadAccess
	WriteAccess
)

// PluginAccess returns how far the scope reaches a plugin's tool. The tool may need a permission of its own too.
// With no tool, it is how far the scope reaches the plugin without naming one.
func (s Scope) PluginAccess(plugin, tool string) Level {
	if s.reach != nil {
		return min(s.own.PluginAccess(plugin, tool), s.reach.PluginAccess(plugin, tool))
	}
	level := s.PermittedAccess(plugin)
	if s.allNodes && s.allTools || slices.ContainsFunc(s.included, func(pattern string) bool {
		// A plugin's data is the whole fleet's, so a scope of some nodes needs more than a wildcard.
		return (s.allNodes || strings.IndexAny(pattern, "*?[") != 0) && wildcard.Match(pattern, tool)
	}) {
		level = WriteAccess
	}
	switch {
	case tool != "" && s.Excludes(tool):
		return NoAccess
	case s.ReadOnly:
		return min(level, ReadAccess)
	}
	return level
}

// PermittedAccess returns the level that PLUGIN.read or PLUGIN.write stands for, if the scope has either.
func (s Scope) PermittedAccess(plugin string) Level {
	switch {
	case s.reach != nil:
		return min(s.own.PermittedAccess(plugin), s.reach.PermittedAccess(plugin))
	case len(s.Permissions) == 0:
	case slices.Contains(s.Permissions, plugin+"."+WritePermission):
		return WriteAccess
	case slices.Contains(s.Permissions, plugin+"."+ReadPermission):
		return ReadAccess
	}
	return NoAccess
}

// covers reports whether the scope has a permission, or for PLUGIN.read has PLUGIN.write.
func (s *Scope) covers(permission string) bool {
	plugin, reads := strings.CutSuffix(permission, "."+ReadPermission)
	return slices.Contains(s.Permissions, permission) || reads && s.PermittedAccess(plugin) > NoAccess
}

func matchesAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return wildcard.Match(pattern, name) })
}
