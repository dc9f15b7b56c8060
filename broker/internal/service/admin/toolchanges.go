package admin

import (
	"bytes"
	"cmp"
	"encoding/json"
	"slices"

	udiff "github.com/aymanbagabas/go-udiff"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/internal/bounds"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// ToolChange describes how a tool differs from the definition that was accepted.
type ToolChange struct {
	// ID names these two definitions, so that AcceptTool can refuse a later change.
	ID     string `json:"id"`
	Name   string `json:"name"`
	Server string `json:"server,omitempty"`
	// Nodes has the names of the first nodes.
	Nodes     []string `json:"nodes"`
	NodeCount int      `json:"node_count"`
	// Loosens is set if the tool newly claims to be read-only or harmless.
	Loosens  bool    `json:"loosens"`
	Withheld bool    `json:"withheld"`
	Before   mcp.Raw `json:"before"`
	After    mcp.Raw `json:"after"`
	// Diff is a unified diff, in which invisible characters are escaped.
	Diff string `json:"diff"`
}

// ToolChanges lists the changes that have not been accepted, on the nodes of which the actor sees everything.
func (s *Session) ToolChanges() []fleet.ToolChange {
	return fleet.ToolChangesOn(s.nodesWhere(s.actor.Actor().SeesInside))
}

func (s *Session) nodesWhere(wanted func(authz.Node) bool) (nodes []*fleet.Node) {
	for _, node := range s.Nodes() {
		if wanted(node.Record().Authz()) {
			nodes = append(nodes, node.Node)
		}
	}
	return nodes
}

// AcceptTool accepts the change of a tool that has this id, or with a nil id all of its changes. It returns how many
// are left.
func (s *Session) AcceptTool(name string, id *string) (waiting int, err error) {
	if err := s.Check(authz.Change, s.User().ID); err != nil {
		return 0, err
	}
	var only string
	if id != nil {
		if only = *id; only == "" { // an unset shell variable must not accept what nobody has read
			return 0, fault.New(fault.InvalidArgument, "The change's id is empty.")
		}
	}
	err = fleet.AcceptTool(s.actor, s.nodesWhere(s.actor.Actor().Accepts), name, only)
	for _, change := range s.ToolChanges() {
		if change.Name != name {
			continue
		}
		waiting++
		if err != nil && (only == "" || only == change.ID) { // it waits on a node that others use
			return 0, cmp.Or(s.Check(authz.Administer, ""), err)
		}
	}
	return waiting, err
}

// DescribeChange compares the definitions.
func DescribeChange(c fleet.ToolChange) ToolChange {
	return ToolChange{
		ID: c.ID, Name: c.Name, Server: c.Server, Nodes: firstNames(c.Nodes), NodeCount: len(c.Nodes),
		Loosens: c.Loosens, Withheld: c.Withheld, Before: c.Before, After: c.After,
		Diff: udiff.Unified("accepted", "offered", layOut(c.Before), layOut(c.After)),
	}
}

// layOut puts each value of a definition on a line, with the members in order. It cuts nothing, since a person
// accepts all of it.
func layOut(definition mcp.Raw) string {
	const maxIndented = 16 // each level widens every line
	indent := "  "
	if bounds.DeeperThan(definition, maxIndented) {
		indent = ""
	}
	sorted := jsontext.Value(slices.Clone(definition))
	if sorted.Compact(jsontext.ReorderRawObjects(true), jsontext.PreserveRawStrings(false)) == nil {
		definition = mcp.Raw(sorted)
	}
	var lines bytes.Buffer
	_ = json.Indent(&lines, []byte(approval.Legible(definition)), "", indent) // the catalog has parsed it
	return lines.String() + "\n"
}
