package toolset

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/maphash"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// maxCompactBytes bounds a compact list's definitions. With the notice and the reply, it is under 16 KB.
	maxCompactBytes = 14_000
	// maxEnumeration bounds a list of servers or tools within a text. Clients cut such texts at about 2 KB.
	maxEnumeration = 1_000
	// pluginsServer stands for the server of plugins' tools.
	pluginsServer = "plugins"
)

var digestSeed = maphash.MakeSeed()

// List is a caller's tools at one endpoint. It is merged only from what is in that caller's scope, so that no schema
// betrays another node's.
type List struct {
	// Tools is the JSON array of definitions, as the modern era has them.
	Tools mcp.Raw
	// Digest differs when Tools do, is the same on all brokers, and is never zero.
	Digest uint64
	// Omitted has the tools that belong in the list, but for which it has no room.
	Omitted []Omitted
	// Apps are the pages in which a client shows these tools' results, and AppServers the servers of each, by URI.
	Apps       []wire.View
	AppServers map[string][]Endpoint

	instructions string
	// legacyTools lacks the output schemas that are not objects, which only the modern era allows.
	legacyTools mcp.Raw
	taskTools   func() mcp.Raw
	// source is set for a server's own list.
	source []*catalog.Definition
}

// LegacyTools returns Tools for the legacy era, where a tool must say if it can run as a task.
func (l *List) LegacyTools(asTasks bool) mcp.Raw {
	if asTasks {
		return l.taskTools()
	}
	return l.legacyTools
}

// Omitted is the tools of one server that a List leaves out.
type Omitted struct {
	Server string   `json:"server"`
	Tools  []string `json:"tools"`
}

// List returns the caller's tools at an endpoint.
func (s Set) List(endpoint Endpoint) *List {
	switch {
	case endpoint.Path != "":
		return new(List).encode(s.pluginDefinitions(endpoint.Path))
	case endpoint.Node != nil:
		return s.registry.serverList(s.serverDefinitions(endpoint))
	case endpoint.Compact || s.Caller.Scope().Compact:
		return s.inventory().compact()
	}
	return s.inventory().full()
}

// serverDefinitions are all that the list at a server's endpoint depends on.
func (s Set) serverDefinitions(endpoint Endpoint) []*catalog.Definition {
	tools := s.serverTools(endpoint)
	definitions := make([]*catalog.Definition, len(tools))
	for i, tool := range tools {
		definitions[i] = tool.Definition
	}
	return definitions
}

// serverList is made again only once the garbage collector has taken it. A client that connects needs it three times.
func (r *Registry) serverList(source []*catalog.Definition) *List {
	var sum maphash.Hash
	sum.SetSeed(digestSeed)
	for _, definition := range source {
		maphash.WriteComparable(&sum, definition)
	}
	if list := r.serverLists.Find(sum.Sum64()); list != nil && slices.Equal(list.source, source) {
		return list
	}
	byOriginal := func(a, b *catalog.Definition) int { return strings.Compare(a.Original, b.Original) }
	var definitions []mcp.Object
	for _, definition := range slices.SortedFunc(slices.Values(source), byOriginal) {
		definitions = append(definitions, definition.Unmerged())
	}
	list := (&List{source: source}).encode(definitions)
	r.serverLists.Share(sum.Sum64(), list)
	return list
}

// instructions names no built-in tool that the caller lacks. aboutList says what the caller's list holds.
func (all *inventory) instructions(aboutList string) string {
	text := "This server reaches several machines, called nodes. " +
		"Pass a node's id or name as node_id to each tool that is on more than one. " + aboutList
	for _, builtin := range [][2]string{
		{ContextTool, "lists the nodes; call it first."},
		{SearchTool, "finds every tool from a request in everyday words."},
		{CallTool, "runs any tool, listed or not, on one node or many."},
	} {
		if all.hasBuiltin(builtin[0]) {
			text += " " + builtin[0] + " " + builtin[1]
		}
	}
	return text
}

// fullList has the central and the featured tools, and the others as far as the limit allows.
func (all *inventory) fullList() *List {
	room := all.registry.opts.MaxListed - len(BuiltinNames()) - len(all.ofPlugins)
	if !all.canCopy() {
		room++
	}
	listed := map[*mergedTool]bool{}
	for _, tool := range byPriority(all.tools) {
		listed[tool] = room > 0 || tool.first().Featured
		room--
	}
	var ofNodes []mcp.Object
	omitted := map[string][]string{}
	for _, tool := range all.tools {
		if first := tool.first(); listed[tool] {
			ofNodes = append(ofNodes, tool.definition())
		} else {
			omitted[first.Server] = append(omitted[first.Server], first.Name)
		}
	}
	instructions := all.instructions("Your tool list may be incomplete.")
	return all.newList(slices.Concat(all.builtinDefinitions(true), all.ofPlugins, ofNodes), omitted, instructions)
}

// byPriority puts featured tools first, and then the nodes' own. After those each server has one tool in turn, in the
// order in which it lists them, so that a large server hides no small one.
func byPriority(tools []*mergedTool) []*mergedTool {
	tools = slices.Clone(tools)
	slices.SortStableFunc(tools, func(a, b *mergedTool) int { return a.first().Position - b.first().Position })
	ranks, turns := map[*mergedTool]int{}, map[string]int{}
	for _, tool := range tools {
		switch first := tool.first(); {
		case first.Featured:
			ranks[tool] = -2
		case first.Server == wire.BuiltinServer:
			ranks[tool] = -1
		default:
			ranks[tool] = turns[first.Server]
			turns[first.Server]++
		}
	}
	slices.SortStableFunc(tools, func(a, b *mergedTool) int { return ranks[a] - ranks[b] })
	return tools
}

// compactList has the built-in tools, and the featured ones that fit.
func (all *inventory) compactList() *List {
	size := func(tools ...mcp.Object) (bytes int) {
		for _, tool := range tools {
			bytes += len(tool.JSON()) + len(",")
		}
		return bytes
	}
	listed := all.builtinDefinitions(true)
	if size(listed...) > maxCompactBytes {
		listed = all.builtinDefinitions(false)
	}
	room := maxCompactBytes - size(listed...)
	omitted := map[string][]string{}
	feature := func(server string, tool mcp.Object) {
		if bytes := size(tool); bytes <= room {
			listed = append(listed, tool)
			room -= bytes
		} else {
			omitted[server] = append(omitted[server], tool.Text("name"))
		}
	}
	var central, servers []string
	for _, tool := range all.ofPlugins {
		central = append(central, tool.Text("name"))
		if all.registry.curation(tool.Text("name")).Featured {
			feature(pluginsServer, tool)
		}
	}
	for _, tool := range all.tools {
		if tool.first().Featured {
			feature(tool.first().Server, tool.definition())
		}
	}
	for _, name := range slices.Sorted(maps.Keys(all.servers)) {
		servers = append(servers, fmt.Sprintf("%s (on %s)", catalog.Clip(name, 64), all.servers[name].where()))
	}
	instructions := all.instructions("Your tool list is kept short.") + enumerate(" Servers: ", servers) +
		enumerate(" Central tools, which take no node: ", central)
	return all.newList(listed, omitted, instructions)
}

// newList tells the model what is omitted, in the instructions and in the description of the tool that finds it.
func (all *inventory) newList(tools []mcp.Object, omitted map[string][]string, instructions string) *List {
	list := &List{Apps: all.apps, AppServers: all.appServers, instructions: instructions}
	var servers []string
	total := 0
	for _, server := range slices.Sorted(maps.Keys(omitted)) {
		list.Omitted = append(list.Omitted, Omitted{server, omitted[server]})
		servers = append(servers, fmt.Sprintf("%s (%d)", catalog.Clip(server, 64), len(omitted[server])))
		total += len(omitted[server])
	}
	notice := enumerate(fmt.Sprintf("%d more tools exist than this list shows, from the servers ", total), servers)
	if notice != "" {
		list.instructions += " " + notice
		for i, tool := range tools {
			if tool.Text("name") == SearchTool {
				tools[i] = described(tool, notice+" "+tool.Text("description"))
			}
		}
	}
	return list.encode(tools)
}

// enumerate makes a sentence of bounded size, or nothing if there are no items.
func enumerate(lead string, items []string) string {
	if len(items) == 0 {
		return ""
	}
	size := 0
	for i, item := range items {
		if size += len(mcp.Quote(item)); size > maxEnumeration {
			return fmt.Sprintf("%s%s and %d more.", lead, strings.Join(items[:i], ", "), len(items)-i)
		}
	}
	return lead + strings.Join(items, ", ") + "."
}

// described returns a definition with another description, unless that is empty.
func described(definition mcp.Object, description string) mcp.Object {
	if description != "" {
		definition = slices.Clone(definition)
		definition.Set("description", mcp.Quote(description))
	}
	return definition
}

// builtinDefinitions lists the built-in tools that the caller may use, with or without the owner's descriptions.
func (all *inventory) builtinDefinitions(curated bool) (definitions []mcp.Object) {
	for _, tool := range all.builtins {
		name := tool.Text("name")
		if curated {
			tool = described(tool, all.registry.curation(name).Description)
		}
		if name != CopyTool || all.canCopy() {
			definitions = append(definitions, tool)
		}
	}
	return definitions
}

// pluginDefinitions lists the plugins' tools that the caller may use at an endpoint.
func (s Set) pluginDefinitions(endpoint string) (definitions []mcp.Object) {
	for _, tool := range s.plugins.tools {
		if tool.Endpoint == endpoint && s.MayUsePlugin(tool) {
			definitions = append(definitions, described(tool.Definition, s.pluginCuration(tool).Description))
		}
	}
	return definitions
}

func (l *List) encode(tools []mcp.Object) *List {
	modern := make([]mcp.Raw, len(tools))
	var legacy []mcp.Raw // nil while it is the same
	for i, tool := range tools {
		modern[i] = tool.JSON()
	}
	for i, tool := range tools {
		if tool.Get("outputSchema") == nil || tool.Object("outputSchema").Text("type") == "object" {
			continue
		}
		if legacy == nil {
			legacy = slices.Clone(modern)
		}
		tool = slices.Clone(tool)
		tool.Take("outputSchema")
		legacy[i] = tool.JSON()
	}
	l.Tools = mcp.Array(modern)
	if l.legacyTools = l.Tools; legacy != nil {
		l.legacyTools = mcp.Array(legacy)
	}
	sum := sha256.Sum256(l.Tools)
	l.Digest = binary.BigEndian.Uint64(sum[:]) | 1
	l.taskTools = sync.OnceValue(func() mcp.Raw {
		definitions, _ := mcp.ParseArrayUpTo(l.legacyTools, len(l.legacyTools)) // it is our own JSON
		for i, definition := range definitions {
			definitions[i] = mcp.WithOptionalTask(definition)
		}
		return mcp.Array(definitions)
	})
	return l
}
