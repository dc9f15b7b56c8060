package catalog

import (
	"maps"
	"slices"

	"github.com/nexusd/nexusd/agentlink/mcp"
)

// Lister gathers the tools of many nodes, to list each name once.
type Lister struct {
	variants map[string][]*Definition
	seen     map[variant]bool
}

type variant struct {
	name       string
	definition *Definition
}

// Add includes one node's tool. The first added lends its wording.
func (l *Lister) Add(tool Tool) {
	if l.seen == nil {
		l.variants, l.seen = map[string][]*Definition{}, map[variant]bool{}
	}
	if key := (variant{tool.Name, tool.Definition}); !l.seen[key] {
		l.seen[key] = true
		l.variants[tool.Name] = append(l.variants[tool.Name], tool.Definition)
	}
}

// Tools returns the merged definitions, by name.
func (l *Lister) Tools() []mcp.Object {
	var tools []mcp.Object
	for _, name := range slices.Sorted(maps.Keys(l.variants)) {
		tools = append(tools, merge(name, l.variants[name]))
	}
	return tools
}
