package catalog

import (
	"cmp"
	"maps"
	"slices"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Lister gathers the tools of many nodes, to list each name once.
type Lister struct {
	variants map[string][]*Definition
	seen     map[variant]bool
	// byServer has each name under the first server that had it.
	byServer map[string][]string
}

type variant struct {
	name       string
	definition *Definition
}

// Add includes one node's tool. The first added lends its wording.
func (l *Lister) Add(tool Tool) {
	if l.seen == nil {
		l.variants, l.seen, l.byServer = map[string][]*Definition{}, map[variant]bool{}, map[string][]string{}
	}
	if key := (variant{tool.Name, tool.Definition}); !l.seen[key] {
		l.seen[key] = true
		if l.variants[tool.Name] == nil {
			l.byServer[tool.Server] = append(l.byServer[tool.Server], tool.Name)
		}
		l.variants[tool.Name] = append(l.variants[tool.Name], tool.Definition)
	}
}

// Tools returns up to room merged definitions, by name, and how many are left out. The nodes' own
// tools come first. Then each server has one in turn, so that a large one hides no small one.
func (l *Lister) Tools(room int) (tools []mcp.Object, leftOut int) {
	turn := map[string]int{}
	for server, names := range l.byServer {
		for i, name := range slices.Sorted(slices.Values(names)) {
			turn[name] = i
			if server == wire.BuiltinServer {
				turn[name] = -1
			}
		}
	}
	names := slices.SortedFunc(maps.Keys(turn), func(a, b string) int {
		return cmp.Or(turn[a]-turn[b], cmp.Compare(a, b))
	})
	for _, name := range slices.Sorted(slices.Values(names[:min(max(room, 0), len(names))])) {
		tools = append(tools, merge(name, l.variants[name]))
	}
	return tools, len(names) - len(tools)
}
