package toolset

import (
	"maps"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Entry is one tool of /mcp as the owner manages it, whether or not a List holds it.
type Entry struct {
	// Name is listed, and Original is the name by which its servers know it.
	Name, Original string
	Servers        []string
	// Nodes are the enabled ones that have it, by name. A built-in tool or a plugin's has none.
	Nodes []*fleet.Node
	catalog.Curation
	// Changed is set if some node's definition has not been accepted, and Withheld if it cannot be called there.
	Changed, Withheld bool

	central mcp.Object
	merged  mergedTool
}

// Definition is the tool as it is listed.
func (e Entry) Definition() mcp.Object {
	if e.central != nil {
		return described(e.central, e.Description)
	}
	return e.merged.definition()
}

// Key is the tool's in audit records.
func (e Entry) Key() audit.ToolKey {
	if e.central != nil {
		return audit.ToolKey{Central: e.Name}
	}
	return audit.ToolKey{Listing: e.merged.first().ID}
}

// Entries returns the built-in tools, the plugins', and then the nodes' by name, hidden and withheld ones too. It
// has those that are in the caller's scope. Their own slices must not be changed.
func (r *Registry) Entries(caller *authn.Principal) (entries []Entry) {
	s := r.For(caller)
	central := r.opts.Builtins(s.Caller)
	for _, tool := range s.plugins.tools {
		if tool.Endpoint == "" && tool.Access(s.Caller) > authz.NoAccess {
			central = append(central, tool.Definition)
		}
	}
	for _, definition := range central {
		name := definition.Text("name")
		entries = append(entries, Entry{Name: name, Original: name, Curation: r.curation(name), central: definition})
	}
	return append(entries, s.inventory().entries()...)
}

func (all *inventory) nodeEntries() (entries []Entry) {
	byName, seen := map[string]*Entry{}, map[variantKey]bool{}
	for _, on := range all.nodes {
		for tool := range all.inScope(on) {
			key := variantKey{tool.Listing, tool.Definition}
			getOrAdd(byName, tool.Name).add(on.node, tool, !seen[key])
			seen[key] = true
		}
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		entries = append(entries, *byName[name])
	}
	return entries
}

func (e *Entry) add(node *fleet.Node, tool *catalog.Tool, isNew bool) {
	e.Name, e.Original, e.Curation = tool.Name, tool.Original, tool.Curation
	e.Changed = e.Changed || tool.Change != nil
	e.Withheld = e.Withheld || tool.Withheld()
	e.Nodes = append(e.Nodes, node)
	e.merged.add(node, tool, isNew)
	e.Servers = addServer(e.Servers, tool.Server)
}

// Curate changes a tool of /mcp. It takes effect at once, and clients are told.
func (r *Registry) Curate(by *authn.Principal, name string, edit catalog.Edit) error {
	s := r.For(by)
	plugin := s.PluginTool("", name)
	central := slices.Contains(BuiltinNames(), name) || plugin != nil && plugin.Name == name
	if !central && edit.Name != nil && s.PluginTool("", *edit.Name) != nil {
		return catalog.ErrNameTaken(*edit.Name)
	}
	return r.opts.Fleet.Curate(by, name, central, edit)
}

func (r *Registry) curation(central string) catalog.Curation {
	return r.opts.Fleet.CentralCuration(central)
}

// pluginCuration is empty for a tool at a plugin's own endpoint, whose name means nothing on /mcp.
func (s Set) pluginCuration(tool *PluginTool) catalog.Curation {
	if tool.Endpoint != "" {
		return catalog.Curation{}
	}
	return s.registry.curation(tool.Name)
}
