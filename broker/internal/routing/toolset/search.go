package toolset

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unicode"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/core/toolsearch"
	"github.com/nexusd/nexusd/broker/internal/platform/intern"
	"github.com/nexusd/nexusd/internal/mcp"
)

// Variant is a tool as some nodes have it, to the byte. A central tool has no providers.
type Variant struct {
	Name string
	// Servers has the first few of the names that those nodes give its server.
	Servers []string
	// Definition has the tool's own name and input schema.
	Definition mcp.Object
	Providers

	tool *catalog.Tool // nil for a central tool
}

func (v *Variant) add(node *fleet.Node, tool *catalog.Tool) {
	v.Add(node)
	v.Servers = addServer(v.Servers, tool.Server)
}

func addServer(servers []string, name string) []string {
	if len(servers) == maxProviders || slices.Contains(servers, name) {
		return servers
	}
	return append(servers, name)
}

// searchIndex is an inventory's variants, by name.
type searchIndex struct {
	variants []*Variant
	byName   map[string][]*Variant // by listed, full and own name
	ranked   func() *ranking
}

func (all *inventory) newSearchIndex() *searchIndex {
	index := &searchIndex{byName: map[string][]*Variant{}}
	for _, definition := range all.ofPlugins {
		index.variants = append(index.variants, &Variant{Name: definition.Text("name"), Definition: definition})
	}
	for _, merged := range all.tools {
		for _, tool := range merged.variants {
			variant := all.variants[variantKey{tool.Listing, tool.Definition}]
			variant.Definition = described(tool.Unmerged(), tool.Description)
			index.variants = append(index.variants, variant)
		}
	}
	slices.SortStableFunc(index.variants, func(a, b *Variant) int { return strings.Compare(a.Name, b.Name) })
	for _, variant := range index.variants {
		names := []string{variant.Name}
		if variant.tool != nil {
			names = append(names, variant.tool.Full, variant.tool.Original, variant.tool.Short)
		}
		for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
			index.byName[name] = append(index.byName[name], variant)
		}
	}
	index.ranked = sync.OnceValue(func() *ranking { return all.registry.indexes.of(index.documents()) })
	return index
}

func (index *searchIndex) documents() []toolsearch.Document {
	documents := make([]toolsearch.Document, len(index.variants))
	for i, variant := range index.variants {
		documents[i] = toolsearch.Document{Name: variant.Name, Definition: variant.Definition}
		if variant.tool != nil {
			program := variant.First[0].Offer().Program(variant.Servers[0])
			documents[i].Servers = slices.Clone(variant.Servers)
			if !slices.Contains(variant.Servers, program) {
				documents[i].Servers = append(documents[i].Servers, program)
			}
		}
	}
	return documents
}

// indexes has one ranking for all inventories with the same documents. Most changes of a fleet leave those as they are.
type indexes struct {
	byDigest intern.Table[[sha256.Size]byte, ranking]
	// latest outlasts the inventories that a change has replaced.
	latest atomic.Pointer[ranking]
}

type ranking struct {
	build sync.Once
	*toolsearch.Index
}

func (all *indexes) of(documents []toolsearch.Document) *ranking {
	sum := sha256.New()
	for _, d := range documents {
		fmt.Fprintf(sum, "%q%q", d.Name, d.Servers)
		sum.Write(d.Definition.JSON())
	}
	shared := all.byDigest.Share([sha256.Size]byte(sum.Sum(nil)), new(ranking))
	shared.build.Do(func() { shared.Index = toolsearch.NewIndex(documents) })
	all.latest.Store(shared)
	return shared
}

// Query asks for tools. Each of its conditions is optional.
type Query struct {
	// Text is a request in everyday words.
	Text string
	// Name is a listed name or, where no such tool is found, a tool's own.
	Name string
	// Nodes limits the search to the tools of those nodes, unless it is nil.
	Nodes []*fleet.Node
	// Limit is how many are wanted.
	Limit int
}

// Search returns the best tools, or without words the first by name, and counts all that match.
func (s Set) Search(query Query) (found []Variant, total int) {
	all := s.inventory()
	index := all.search()
	var onNodes map[*Variant]*Variant
	matches := index.variants
	if query.Name != "" {
		matches = index.byName[query.Name]
	}
	if query.Nodes != nil {
		onNodes = all.variantsOn(s, query.Nodes)
		matches = slices.DeleteFunc(slices.Clone(matches), func(v *Variant) bool { return onNodes[v] == nil })
	}
	if query.Name != "" && slices.ContainsFunc(matches, func(v *Variant) bool { return v.Name == query.Name }) {
		matches = slices.DeleteFunc(slices.Clone(matches), func(v *Variant) bool { return v.Name != query.Name })
	}
	total = len(matches)
	if strings.ContainsFunc(query.Text, func(r rune) bool { return unicode.IsLetter(r) || unicode.IsDigit(r) }) {
		matches, total = index.best(query, matches)
	}
	for _, variant := range matches[:min(len(matches), query.Limit)] {
		shown := *variant
		if there := onNodes[variant]; there != nil {
			shown.Providers, shown.Servers = there.Providers, there.Servers
		}
		found = append(found, shown)
	}
	return found, total
}

// variantsOn returns the providers and servers that each variant has among these nodes.
func (all *inventory) variantsOn(s Set, nodes []*fleet.Node) map[*Variant]*Variant {
	found := map[*Variant]*Variant{}
	for _, node := range nodes {
		for tool := range s.Tools(node) {
			if variant := all.variants[variantKey{tool.Listing, tool.Definition}]; variant != nil {
				getOrAdd(found, variant).add(node, tool)
			}
		}
	}
	return found
}

// best ranks the candidates.
func (index *searchIndex) best(query Query, candidates []*Variant) (best []*Variant, total int) {
	var keep func(document int) bool
	if len(candidates) < len(index.variants) {
		wanted := make(map[*Variant]bool, len(candidates))
		for _, variant := range candidates {
			wanted[variant] = true
		}
		keep = func(document int) bool { return wanted[index.variants[document]] }
	}
	documents, total := index.ranked().Search(query.Text, keep, query.Limit)
	for _, document := range documents {
		best = append(best, index.variants[document])
	}
	return best, total
}
