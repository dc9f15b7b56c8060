package toolset

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxApps = 1_000
	// maxProviders bounds the nodes that an error or a search result names.
	maxProviders = 20
	// maxNamedNodes bounds those that a description names.
	maxNamedNodes = 3
)

// inventory is all the nodes' tools that some callers may use. Its lists and searches cost nothing for each node, since
// it is gathered only once for each basis.
type inventory struct {
	basis
	registry *Registry
	gather   sync.Once

	tools      []*mergedTool // by name
	byName     map[string]*mergedTool
	variants   map[variantKey]*Variant
	servers    map[string]*Providers
	apps       []wire.View
	appServers map[string][]Endpoint

	full, compact func() *List
	search        func() *searchIndex
	entries       func() []Entry
}

// mergedTool is one name on /mcp.
type mergedTool struct {
	Providers
	// variants has the tool once for each distinct definition.
	variants []*catalog.Tool
	// renamed is a personal tool of the caller's that had this name. A client that still means it must not be sent to
	// another node, so a call has to name its node.
	renamed *mergedTool
}

// needsNode reports whether a call must have a node_id.
func (t *mergedTool) needsNode() bool { return t.Count > 1 || t.renamed != nil }

// renamedNotice takes nil for a name that is not listed.
func (t *mergedTool) renamedNotice() string {
	if t == nil || t.renamed == nil {
		return ""
	}
	return fmt.Sprintf(" The tool that had this name on %s is now %s.", t.renamed.where(), t.renamed.first().Name)
}

type variantKey struct {
	listing    *catalog.Listing
	definition *catalog.Definition
}

func (t *mergedTool) add(node *fleet.Node, tool *catalog.Tool, isNew bool) {
	t.Add(node)
	if isNew {
		t.variants = append(t.variants, tool)
	}
}

func (t *mergedTool) first() *catalog.Tool { return t.variants[0] }

func (t *mergedTool) definition() mcp.Object {
	nodes := t.Count
	if t.renamed != nil {
		nodes += t.renamed.Count
	}
	return catalog.Merge(t.variants, nodes, "On "+t.where()+".")
}

func (all *inventory) fill() {
	all.byName = map[string]*mergedTool{}
	all.variants = map[variantKey]*Variant{}
	all.servers = map[string]*Providers{}
	all.appServers = map[string][]Endpoint{}
	for _, on := range all.nodes {
		all.addApps(on)
		for tool := range all.inScope(on) {
			if tool.Available() {
				all.addTool(on.node, tool)
			}
		}
	}
	byName := func(a, b *mergedTool) int { return strings.Compare(a.first().Name, b.first().Name) }
	all.tools = slices.SortedFunc(maps.Values(all.byName), byName)
	for _, tool := range all.tools {
		if full := tool.first().Full; all.byName[full] == nil {
			all.byName[full] = tool
		}
	}
	for _, tool := range all.tools {
		all.noteFormerNames(tool)
	}
	all.full, all.compact = sync.OnceValue(all.fullList), sync.OnceValue(all.compactList)
	all.search, all.entries = sync.OnceValue(all.newSearchIndex), sync.OnceValue(all.nodeEntries)
}

func (all *inventory) addTool(node *fleet.Node, tool *catalog.Tool) {
	key := variantKey{tool.Listing, tool.Definition}
	isNew := all.variants[key] == nil
	if isNew {
		all.variants[key] = &Variant{Name: tool.Name, tool: tool}
	}
	all.variants[key].add(node, tool)
	merged, server := getOrAdd(all.byName, tool.Name), getOrAdd(all.servers, tool.Server)
	merged.userID, server.userID = all.space, all.space
	merged.add(node, tool, isNew)
	server.Add(node)
}

// noteFormerNames marks the tools that have a name which a personal one had.
func (all *inventory) noteFormerNames(tool *mergedTool) {
	for _, variant := range tool.variants {
		for _, former := range variant.Former {
			if heir := all.byName[former.Name]; variant.Space != "" && heir != nil && heir != tool {
				heir.renamed = tool
			}
		}
	}
}

func getOrAdd[K comparable, V any](values map[K]*V, key K) *V {
	value := values[key]
	if value == nil {
		value = new(V)
		values[key] = value
	}
	return value
}

// addApps takes those of a node's pages that belong to a tool which the caller may use there.
func (all *inventory) addApps(on offered) {
	for _, app := range on.offer.Views {
		isNew := all.appServers[app.URI] == nil
		if isNew && len(all.apps) == maxApps {
			continue
		}
		for tool := range all.inScope(on) {
			if tool.View != app.URI || !tool.Available() {
				continue
			}
			if isNew {
				all.apps = append(all.apps, app)
			}
			all.appServers[app.URI] = append(all.appServers[app.URI], Endpoint{Node: on.node, Server: tool.Server})
			break
		}
	}
}

// OnlyProvider returns the node that has a listed tool, if the caller may use it on exactly one.
func (s Set) OnlyProvider(name string) *fleet.Node {
	if tool := s.inventory().byName[name]; tool != nil && !tool.needsNode() {
		return tool.First[0]
	}
	return nil
}

// Providers returns the nodes on which the caller may use a listed tool, or else one that is also named so; or nil.
func (s Set) Providers(name string) *Providers {
	all := s.inventory()
	if tool := all.byName[name]; tool != nil {
		return &tool.Providers
	}
	if !slices.ContainsFunc(all.tools, func(t *mergedTool) bool { return t.first().IsAlso(name) }) {
		return nil
	}
	providers := Providers{userID: all.space}
	for _, node := range s.Nodes() {
		if len(s.ListedAs(node, name)) > 0 {
			providers.Add(node)
		}
	}
	return &providers
}

// Definitions returns the definitions that the caller sees under these names, on any node.
func (s Set) Definitions(names ...string) (definitions []*catalog.Definition) {
	all := s.inventory()
	for _, name := range names {
		if tool := all.byName[name]; tool != nil {
			for _, variant := range tool.variants {
				definitions = append(definitions, variant.Definition)
			}
		}
	}
	return definitions
}

// Providers counts the nodes that have a tool, and keeps the first few.
type Providers struct {
	First []*fleet.Node
	Count int

	last *fleet.Node
	// userID is whom the nodes are named to, or empty for anyone who has no personal nodes.
	userID string
}

// Add counts a node, unless it is the one that was added last.
func (p *Providers) Add(node *fleet.Node) {
	if node == p.last {
		return
	}
	p.last = node
	if p.Count++; p.Count <= maxProviders {
		p.First = append(p.First, node)
	}
}

// where leaves out which nodes are online, since a list must not change as they come and go.
func (p *Providers) where() string {
	if p.Count > maxNamedNodes {
		return fmt.Sprintf("%d nodes", p.Count)
	}
	names := make([]string, len(p.First))
	for i, node := range p.First {
		names[i] = node.NameFor(p.userID)
	}
	return strings.Join(names, ", ")
}

func (p *Providers) String() string {
	names := make([]string, len(p.First))
	for i, node := range p.First {
		names[i] = strconv.Quote(node.NameFor(p.userID))
		if !node.Link.Status().Online {
			names[i] += " (offline)"
		}
	}
	if more := p.Count - len(p.First); more > 0 {
		names = append(names, fmt.Sprintf("and %d more, which %s lists", more, ContextTool))
	}
	return "Nodes that have this tool: " + strings.Join(names, ", ") + "."
}
