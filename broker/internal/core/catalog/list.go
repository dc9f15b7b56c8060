package catalog

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// Lister gathers the tools of many nodes, to list each name once.
type Lister struct {
	variants map[string][]mcp.Object
	seen     map[variant]bool
	// byServer has each name under the first server that had it.
	byServer map[string][]string
}

type variant struct {
	name       string
	definition *Definition
}

// Add includes one node's tool. The list has the title and description of the first that is added.
func (l *Lister) Add(tool Tool) {
	if l.seen == nil {
		*l = Lister{map[string][]mcp.Object{}, map[variant]bool{}, map[string][]string{}}
	}
	if key := (variant{tool.Name, tool.Definition}); !l.seen[key] {
		l.seen[key] = true
		if l.variants[tool.Name] == nil {
			l.byServer[tool.Server] = append(l.byServer[tool.Server], tool.Name)
		}
		l.variants[tool.Name] = append(l.variants[tool.Name], tool.members)
	}
}

// Tools returns up to limit merged definitions, by name, and how many are left out. The nodes' own
// tools come first. Then each server has one in turn, so that a large one hides no small one.
func (l *Lister) Tools(limit int) (tools []mcp.Object, omitted int) {
	rank := map[string]int{}
	for server, names := range l.byServer {
		for i, name := range slices.Sorted(slices.Values(names)) {
			rank[name] = i
			if server == wire.BuiltinServer {
				rank[name] = -1
			}
		}
	}
	names := slices.SortedFunc(maps.Keys(rank), func(a, b string) int {
		return cmp.Or(rank[a]-rank[b], cmp.Compare(a, b))
	})
	for _, name := range slices.Sorted(slices.Values(names[:min(max(limit, 0), len(names))])) {
		tools = append(tools, merge(name, l.variants[name]))
	}
	return tools, len(names) - len(tools)
}

// ListViews answers resources/list, or resources/templates/list, where the only resources are views.
func ListViews(method string, views []wire.View) mcp.Raw {
	if method == mcp.ListTemplates {
		return mcp.Raw(`{"resourceTemplates":[]}`)
	}
	resources := []map[string]string{}
	for _, view := range views {
		resources = append(resources, map[string]string{
			"uri": view.URI, "name": strings.TrimPrefix(view.URI, "ui://"), "mimeType": view.MIMEType,
		})
	}
	return mcp.Encode(map[string]any{"resources": resources})
}

// ErrNoView refuses a resources/read.
func ErrNoView(uri string) error {
	return mcp.Errorf(mcp.CodeResourceNotFound, "There is no resource %.200q.", uri)
}
