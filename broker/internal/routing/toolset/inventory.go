package toolset

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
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

// inventory is all the nodes' tools that one caller may use. Its lists and searches cost nothing for each node, since
// it is gathered only once for each change of the fleet, the plugins or the caller's scope.
type inventory struct {
	revision uint64
	plugins  *plugins
	scope    *authz.Scope
	gather   sync.Once

	tools      []*mergedTool // by name
	byName     map[string]*mergedTool
	variants   map[variantKey]*Variant
	servers    map[string]*Providers
	apps       []wire.View
	appServers map[string][]Endpoint

	full, compact func() *List
	search        func() *searchIndex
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

func (s Set) inventory() *inventory {
	scope, cached := s.Caller.Scope(), s.registry.inventories.of(s.Caller)
	revision := s.registry.opts.Fleet.RevisionFor(scope.UserID())
	all, ok := cached.Get(s.Caller.ID)
	if !ok || all.revision < revision || all.plugins != s.plugins || all.scope != scope {
		all = &inventory{revision: revision, plugins: s.plugins, scope: scope}
		cached.Add(s.Caller.ID, all)
	}
	all.gather.Do(func() { all.fill(s) })
	return all
}

func (all *inventory) fill(s Set) {
	all.byName = map[string]*mergedTool{}
	all.variants = map[variantKey]*Variant{}
	all.servers = map[string]*Providers{}
	all.appServers = map[string][]Endpoint{}
	for _, node := range s.Nodes() {
		all.addApps(s, node)
		for tool := range s.Tools(node) {
			all.addTool(node, tool)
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
	all.full = sync.OnceValue(func() *List { return all.fullList(s) })
	all.compact = sync.OnceValue(func() *List { return all.compactList(s) })
	all.search = sync.OnceValue(func() *searchIndex { return all.newSearchIndex(s) })
}

func (all *inventory) addTool(node *fleet.Node, tool *catalog.Tool) {
	key := variantKey{tool.Listing, tool.Definition}
	isNew := all.variants[key] == nil
	if isNew {
		all.variants[key] = &Variant{Name: tool.Name, tool: tool}
	}
	all.variants[key].add(node, tool)
	merged, server := getOrAdd(all.byName, tool.Name), getOrAdd(all.servers, tool.Server)
	merged.userID, server.userID = all.scope.UserID(), all.scope.UserID()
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
func (all *inventory) addApps(s Set, node *fleet.Node) {
	offer := node.Offer()
	for _, app := range offer.Views {
		at := slices.IndexFunc(offer.Tools, func(t catalog.Tool) bool {
			return t.View == app.URI && s.MayUse(node, &t)
		})
		isNew := all.appServers[app.URI] == nil
		if at < 0 || isNew && len(all.apps) == maxApps {
			continue
		}
		if isNew {
			all.apps = append(all.apps, app)
		}
		server := Endpoint{Node: node, Server: offer.Tools[at].Server}
		all.appServers[app.URI] = append(all.appServers[app.URI], server)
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
	providers := Providers{userID: all.scope.UserID()}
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
	// userID is whom the nodes are named to.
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
