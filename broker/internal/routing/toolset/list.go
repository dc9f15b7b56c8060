package toolset

import (
	"fmt"
	"hash/maphash"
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
)

var digestSeed = maphash.MakeSeed()

// List is a caller's tools at one endpoint. It is merged only from what is in that caller's scope, so that no schema
// betrays another node's.
type List struct {
	// Tools is the JSON array of definitions.
	Tools mcp.Raw
	// LegacyTools is the same without the output schemas that are not objects, which only the modern era allows.
	LegacyTools mcp.Raw
	// Digest differs when Tools do, and is never zero.
	Digest uint64
	// Apps are the pages in which a client shows these tools' results, and AppServers the servers of each, by URI.
	Apps       []wire.View
	AppServers map[string][]Endpoint

	revision  uint64
	plugins   *plugins
	scope     *authz.Scope
	build     sync.Once
	providers map[string]*Providers
}

// List returns the caller's tools at an endpoint. That of /mcp is cached until the fleet, the plugins or the caller's
// scope change.
func (s Set) List(endpoint Endpoint) *List {
	if endpoint.Path != "" {
		return new(List).encode(s.PluginDefinitions(endpoint.Path))
	}
	if endpoint.Node != nil {
		var definitions []mcp.Object
		byOriginal := func(a, b *catalog.Tool) int { return strings.Compare(a.Original, b.Original) }
		for _, tool := range slices.SortedFunc(slices.Values(s.serverTools(endpoint)), byOriginal) {
			definitions = append(definitions, tool.Unmerged())
		}
		return new(List).encode(definitions)
	}
	revision := s.registry.opts.Fleet.Revision()
	scope := s.Caller.Scope()
	list, ok := s.registry.lists.Get(s.Caller.ID)
	if !ok || list.revision < revision || list.plugins != s.plugins || list.scope != scope {
		list = &List{revision: revision, plugins: s.plugins, scope: scope}
		s.registry.lists.Add(s.Caller.ID, list)
	}
	list.build.Do(func() { list.merge(s) })
	return list
}

func (l *List) merge(s Set) {
	var lister catalog.Lister
	l.providers = map[string]*Providers{}
	l.AppServers = map[string][]Endpoint{}
	for _, node := range s.Nodes() {
		l.addApps(s, node)
		for tool := range s.Tools(node) {
			lister.Add(*tool)
			if l.providers[tool.Name] == nil {
				l.providers[tool.Name] = &Providers{}
			}
			l.providers[tool.Name].Add(node)
			if l.providers[tool.Full] == nil {
				l.providers[tool.Full] = l.providers[tool.Name]
			}
		}
	}
	ofPlugins := s.PluginDefinitions("")
	ofNodes, unlisted := lister.Tools(s.registry.opts.MaxListed - len(BuiltinNames()) - len(ofPlugins))
	l.encode(slices.Concat(s.builtinDefinitions(unlisted), ofPlugins, ofNodes))
}

func (s Set) builtinDefinitions(unlisted int) []mcp.Object {
	return slices.DeleteFunc(s.registry.opts.Builtins(s.Caller, unlisted), func(tool mcp.Object) bool {
		return s.Caller.Scope().Excludes(tool.Text("name"))
	})
}

// addApps takes those of a node's pages that belong to a tool which the caller may use there.
func (l *List) addApps(s Set, node *fleet.Node) {
	offer := node.Offer()
	for _, app := range offer.Views {
		at := slices.IndexFunc(offer.Tools, func(t catalog.Tool) bool { return t.View == app.URI && s.MayUse(&t) })
		isNew := l.AppServers[app.URI] == nil
		if at < 0 || isNew && len(l.Apps) == maxApps {
			continue
		}
		if isNew {
			l.Apps = append(l.Apps, app)
		}
		l.AppServers[app.URI] = append(l.AppServers[app.URI], Endpoint{Node: node, Server: offer.Tools[at].Server})
	}
}

func (l *List) encode(tools []mcp.Object) *List {
	var modern, legacy []mcp.Raw
	for _, tool := range tools {
		tool = slices.Clone(tool)
		modern = append(modern, tool.JSON())
		if tool.Object("outputSchema").Text("type") != "object" {
			tool.Take("outputSchema")
		}
		legacy = append(legacy, tool.JSON())
	}
	l.Tools = mcp.Array(modern)
	l.LegacyTools = mcp.Array(legacy)
	l.Digest = maphash.Bytes(digestSeed, l.Tools) | 1
	if slices.Equal(l.Tools, l.LegacyTools) {
		l.LegacyTools = l.Tools
	}
	return l
}

// Providers returns the nodes on which the caller may use a tool, or nil.
func (s Set) Providers(tool string) *Providers { return s.List(Endpoint{}).providers[tool] }

// Providers counts the nodes that have a tool, and keeps the first few.
type Providers struct {
	First []*fleet.Node
	Count int
}

// Add counts a node.
func (p *Providers) Add(node *fleet.Node) {
	p.Count++
	if p.Count <= maxProviders {
		p.First = append(p.First, node)
	}
}

func (p *Providers) String() string {
	names := make([]string, len(p.First))
	for i, node := range p.First {
		names[i] = strconv.Quote(node.Record().Name)
		if !node.Link.Status().Online {
			names[i] += " (offline)"
		}
	}
	if more := p.Count - len(p.First); more > 0 {
		names = append(names, fmt.Sprintf("and %d more, which %s lists", more, ContextTool))
	}
	return "Nodes that have this tool: " + strings.Join(names, ", ") + "."
}

// Entry is one tool of /mcp, whether or not the List is long enough to hold it.
type Entry struct {
	Name string
	// Nodes are those that have it, by name. A built-in tool or a plugin's has none.
	Nodes []*fleet.Node

	definition mcp.Object // nil for a node's tool
}

// Definition is the tool as it is listed.
func (e Entry) Definition() mcp.Object {
	var lister catalog.Lister
	for _, node := range e.Nodes {
		if tool := node.Offer().Find(e.Name); tool != nil {
			lister.Add(*tool)
		}
	}
	if merged, _ := lister.Tools(1); len(merged) > 0 {
		return merged[0]
	}
	return e.definition
}

// Entries returns all that the caller may call: the built-in tools, the plugins', and then the nodes' by name.
func (s Set) Entries() (entries []Entry) {
	for _, definition := range slices.Concat(s.builtinDefinitions(0), s.PluginDefinitions("")) {
		entries = append(entries, Entry{Name: definition.Text("name"), definition: definition})
	}
	nodes := map[string][]*fleet.Node{}
	for _, node := range s.Nodes() {
		for tool := range s.Tools(node) {
			nodes[tool.Name] = append(nodes[tool.Name], node)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		entries = append(entries, Entry{Name: name, Nodes: nodes[name]})
	}
	return entries
}
