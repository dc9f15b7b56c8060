package tools

import (
	"slices"
	"sync"

	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/catalog"
	"github.com/nexusd/nexusd/broker/internal/fleet"
)

// View is the catalogue as one caller sees it. It is merged from the nodes and
// tools in that caller's scope alone, so no schema betrays another.
type View struct {
	// Tools is the JSON array of definitions.
	Tools mcp.Raw
	// LegacyTools is the same without the output schemas that are not objects,
	// which only the modern era allows.
	LegacyTools mcp.Raw

	revision  uint64
	central   *central
	build     sync.Once
	providers map[string]*providers
}

// View returns the caller's view of an endpoint. That of /mcp, whose endpoint is
// empty, is kept until the fleet or the plugins change.
func (s *Service) View(caller *access.Principal, endpoint string) *View {
	revision, central := s.opts.Fleet.Revision(), s.central.Load()
	if endpoint != "" {
		view := &View{}
		view.encode(central.listed(caller, endpoint))
		return view
	}
	view, ok := s.views.Get(caller.ID)
	if !ok || view.revision < revision || view.central != central {
		view = &View{revision: revision, central: central}
		s.views.Set(caller.ID, view)
	}
	view.build.Do(func() { view.fill(caller, s.opts.Fleet.Nodes()) })
	return view
}

func (v *View) fill(caller *access.Principal, nodes []*fleet.Node) {
	var lister catalog.Lister
	v.providers = map[string]*providers{}
	for _, node := range nodes {
		if !sees(caller, node) {
			continue
		}
		for _, tool := range node.Offer().Tools {
			if !v.central.mayUse(caller, &tool) {
				continue
			}
			lister.Add(tool)
			if v.providers[tool.Name] == nil {
				v.providers[tool.Name] = &providers{}
			}
			v.providers[tool.Name].add(node)
		}
	}
	v.encode(slices.Concat([]mcp.Object{contextDefinition}, v.central.listed(caller, ""), lister.Tools()))
}

func (v *View) encode(tools []mcp.Object) {
	var modern, legacy []mcp.Raw
	for _, tool := range tools {
		tool = slices.Clone(tool)
		modern = append(modern, tool.JSON())
		if tool.Object("outputSchema").Text("type") != "object" {
			tool.Take("outputSchema")
		}
		legacy = append(legacy, tool.JSON())
	}
	v.Tools, v.LegacyTools = mcp.Array(modern), mcp.Array(legacy)
	if slices.Equal(v.Tools, v.LegacyTools) {
		v.LegacyTools = v.Tools
	}
}
