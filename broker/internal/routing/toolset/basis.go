package toolset

import (
	"hash/maphash"
	"iter"
	"reflect"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/mcp"
)

// basis is all that an inventory is made from: what a caller's rights come to at one time. It names no caller, so those
// whose rights come to the same share one inventory, and none can learn from it what another may use.
type basis struct {
	revision uint64
	plugins  *plugins
	// space is that of the user's personal nodes, whose names come first. It is empty if they have none.
	space string
	nodes []offered // by name
	// builtins and ofPlugins are the central tools that the caller may use on /mcp.
	builtins, ofPlugins []mcp.Object
}

// offered is a node that the caller sees.
type offered struct {
	node  *fleet.Node
	offer *fleet.Offer
	// denied has a byte for each of the offer's tools, which is 1 if the scope lacks it. It is empty if none is.
	denied string
}

func (s Set) basis(revision uint64) basis {
	b := basis{
		revision: revision, plugins: s.plugins, space: s.registry.opts.Fleet.SpaceOf(s.Caller.Scope().UserID()),
		ofPlugins: s.pluginDefinitions(""),
	}
	b.builtins = slices.DeleteFunc(s.registry.opts.Builtins(s.Caller), func(tool mcp.Object) bool {
		return !s.MayUseBuiltin(tool.Text("name"))
	})
	nodes := s.Nodes()
	b.nodes = make([]offered, len(nodes))
	for i, node := range nodes {
		offer := node.Offer()
		b.nodes[i] = offered{node, offer, s.denied(node, offer.Tools)}
	}
	return b
}

func (s Set) denied(node *fleet.Node, tools []catalog.Tool) string {
	scope := s.scopeOn(node)
	if scope.AllowsAnyTool() {
		return ""
	}
	var denied []byte
	for i := range tools {
		if scope.AllowsTool(&tools[i]) {
			continue
		}
		if denied == nil {
			denied = make([]byte, len(tools))
		}
		denied[i] = 1
	}
	return string(denied)
}

// inScope yields a node's tools that are in the scope, but for those that a plugin's tool hides.
func (b *basis) inScope(on offered) iter.Seq[*catalog.Tool] {
	return func(yield func(*catalog.Tool) bool) {
		for i := range on.offer.Tools {
			tool := &on.offer.Tools[i]
			if (on.denied == "" || on.denied[i] == 0) && !b.plugins.hide(tool) && !yield(tool) {
				return
			}
		}
	}
}

func (b *basis) hasBuiltin(name string) bool {
	return slices.ContainsFunc(b.builtins, func(tool mcp.Object) bool { return tool.Text("name") == name })
}

// digest is the same for equal bases.
func (b *basis) digest() uint64 {
	var sum maphash.Hash
	sum.SetSeed(digestSeed)
	maphash.WriteComparable(&sum, b.revision)
	maphash.WriteComparable(&sum, b.plugins)
	maphash.WriteComparable(&sum, b.space)
	for _, on := range b.nodes {
		maphash.WriteComparable(&sum, on)
	}
	for _, tool := range slices.Concat(b.builtins, b.ofPlugins) {
		for _, member := range tool {
			_, _ = sum.Write(member.Value) // it never fails
		}
	}
	return sum.Sum64()
}

func (b *basis) equal(other *basis) bool {
	return b.revision == other.revision && b.plugins == other.plugins && b.space == other.space &&
		slices.Equal(b.nodes, other.nodes) &&
		reflect.DeepEqual(b.builtins, other.builtins) && reflect.DeepEqual(b.ofPlugins, other.ofPlugins)
}
