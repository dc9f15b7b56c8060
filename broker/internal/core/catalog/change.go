package catalog

import (
	"bytes"
	"crypto/sha256"
	"fmt"

	"github.com/nexusd/nexusd/internal/mcp"
)

// Change is how a node's tool differs from what the owner has accepted.
type Change struct {
	Before, After *Definition
	// Loosens is set if the tool newly claims to be read-only or harmless.
	Loosens  bool
	Withheld bool
}

// ID is the same for the same change on any node.
func (c *Change) ID() string {
	sum := sha256.Sum256(append(c.Before.canonical(), c.After.canonical()...))
	return fmt.Sprintf("%x", sum[:8])
}

func (d *Definition) canonical() mcp.Raw { return canonical(d.Unmerged().JSON()) }

func (d *Definition) sameAs(other *Definition) bool {
	return d == other || bytes.Equal(d.canonical(), other.canonical())
}

// compare notes how a tool has changed, and keeps its annotations as strict as they were.
func (c *Catalog) compare(tool *Tool, past binding) {
	offered, before := tool.Definition, past.accepted
	if before == nil && past.Accepted != nil {
		before, _ = c.definition(past.Accepted) // if that fails, the stored annotations still hold
	}
	readOnly, destructive := offered.ReadOnly && past.ReadOnly, offered.Destructive || past.Destructive
	change := &Change{
		Before: before, After: offered, Withheld: c.HoldChanged,
		Loosens: readOnly != offered.ReadOnly || destructive != offered.Destructive,
	}
	if change.Loosens {
		if strict, err := c.definition(withHints(offered.Unmerged(), readOnly, destructive)); err == nil {
			tool.Definition = strict
		} else {
			change.Withheld = true
		}
	}
	if before == nil || before.sameAs(offered) {
		if !change.Loosens {
			return
		}
		change.Before = tool.Definition // it was stricter in between
	}
	tool.Change = change
}

func withHints(definition mcp.Object, readOnly, destructive bool) mcp.Raw {
	annotations := definition.Object("annotations")
	annotations.Set("readOnlyHint", mcp.Encode(readOnly))
	annotations.Set("destructiveHint", mcp.Encode(destructive))
	definition.Set("annotations", annotations.JSON())
	return definition.JSON()
}

// Accept returns a Set in which the changed tools that chosen picks count as unchanged, or nil if it picks none.
func (s *Set) Accept(chosen func(*Tool) bool) *Set {
	accept := func(tool *Tool) {
		if tool.Change != nil && chosen(tool) {
			tool.Definition, tool.Change = tool.Change.After, nil
		}
	}
	for tool := range s.All {
		if tool.Change != nil && chosen(tool) {
			return s.edit(accept)
		}
	}
	return nil
}
