package tools

import (
	"maps"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Entry is one tool of /mcp, whether or not the list has room for it.
type Entry struct {
	Name string
	// Nodes are those that have it, by name. A central tool has none.
	Nodes []*fleet.Node

	central mcp.Object
}

// Definition is the tool as it is listed.
func (e Entry) Definition() mcp.Object {
	if e.central != nil {
		return e.central
	}
	var lister catalog.Lister
	for _, node := range e.Nodes {
		if tool := node.Offer().Find(e.Name); tool != nil {
			lister.Add(*tool)
		}
	}
	merged, _ := lister.Tools(1)
	return append(merged, nil)[0] // its nodes may have lost it since
}

// Catalogue returns all that a caller may call: the central tools, and then the nodes' by name.
func (s *Service) Catalogue(caller *authn.Principal) (entries []Entry) {
	for _, definition := range slices.Concat(ownDefinitions(caller, 0), s.central.Load().listed(caller, "")) {
		entries = append(entries, Entry{Name: definition.Text("name"), central: definition})
	}
	nodes := map[string][]*fleet.Node{}
	s.EachNode(caller, func(node *fleet.Node, tools []string) {
		for _, name := range tools {
			nodes[name] = append(nodes[name], node)
		}
	})
	for _, name := range slices.Sorted(maps.Keys(nodes)) {
		entries = append(entries, Entry{Name: name, Nodes: nodes[name]})
	}
	return entries
}
