package tools

import (
	"hash/maphash"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/mcp"
)

var digestSeed = maphash.MakeSeed()

// View is the catalogue as one caller sees it. It is merged from the nodes and
// tools in that caller's scope alone, so no schema betrays another.
type View struct {
	// Tools is the JSON array of definitions.
	Tools mcp.Raw
	// LegacyTools is the same without the output schemas that are not objects,
	// which only the modern era allows.
	LegacyTools mcp.Raw
	// Digest differs when Tools do, and is never zero.
	Digest uint64

	revision  uint64
	central   *central
	scope     *authz.Scope
	build     sync.Once
	providers map[string]*providers
	apps      apps
}

// View returns the caller's view of a place. That of /mcp is kept until the fleet, the plugins or
// the caller's scope change.
func (s *Service) View(caller *authn.Principal, place Place) *View {
	revision, central, scope := s.opts.Fleet.Revision(), s.central.Load(), caller.Scope()
	if place != (Place{}) {
		view := &View{}
		view.encode(s.listedAt(caller, place))
		return view
	}
	view, ok := s.views.Get(caller.ID)
	if !ok || view.revision < revision || view.central != central || view.scope != scope {
		view = &View{revision: revision, central: central, scope: scope}
		s.views.Add(caller.ID, view)
	}
	view.build.Do(func() { view.fill(caller, s.opts.Fleet.Nodes(), s.opts.MaxListed) })
	return view
}

func (s *Service) listedAt(caller *authn.Principal, place Place) (definitions []mcp.Object) {
	if place.Node == nil {
		return s.central.Load().listed(caller, place.Endpoint)
	}
	tools := s.toolsAt(caller, place)
	slices.SortFunc(tools, func(a, b *catalog.Tool) int { return strings.Compare(a.Original, b.Original) })
	for _, tool := range tools {
		if sees(caller, place.Node) {
			definitions = append(definitions, tool.AsItIs())
		}
	}
	return definitions
}

func (v *View) fill(caller *authn.Principal, nodes []*fleet.Node, maxListed int) {
	var lister catalog.Lister
	v.providers, v.apps.places = map[string]*providers{}, map[string][]Place{}
	for _, node := range nodes {
		if !sees(caller, node) {
			continue
		}
		v.apps.add(v.central, caller, node)
		for _, tool := range node.Offer().Tools {
			if !v.central.mayUse(caller, &tool) {
				continue
			}
			lister.Add(tool)
			if v.providers[tool.Name] == nil {
				v.providers[tool.Name] = &providers{}
			}
			v.providers[tool.Name].add(node)
			if tool.Full != tool.Name && v.providers[tool.Full] == nil {
				v.providers[tool.Full] = v.providers[tool.Name]
			}
		}
	}
	central := v.central.listed(caller, "")
	ofNodes, unlisted := lister.Tools(maxListed - len(Own()) - len(central))
	v.encode(slices.Concat(ownDefinitions(caller, unlisted), central, ofNodes))
}

func withoutExcluded(caller *authn.Principal, tools []mcp.Object) []mcp.Object {
	return slices.DeleteFunc(tools, func(tool mcp.Object) bool { return caller.Scope().Excludes(tool.Text("name")) })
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
	v.Digest = maphash.Bytes(digestSeed, v.Tools) | 1
	if slices.Equal(v.Tools, v.LegacyTools) {
		v.LegacyTools = v.Tools
	}
}
