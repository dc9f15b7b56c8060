package fleettools

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	everyNode    = "*"
	maxSelectors = 10_000
	// maxSelector is how much of a selector a row repeats. It holds any node's name.
	maxSelector = 4 * authn.MaxName
)

// selectors are node ids, names, tag:NAME or "*". One string stands for a list of one, as models write it.
type selectors []string

func (s *selectors) UnmarshalJSON(raw []byte) error {
	if mcp.Kind(raw) == '"' {
		raw = mcp.Array([]mcp.Raw{raw})
	}
	if mcp.WiderThan(raw, maxSelectors) {
		return fault.New(fault.InvalidArgument, "nodes must be a list of up to %d.", maxSelectors)
	}
	return json.Unmarshal(raw, (*[]string)(s))
}

func normalize(selector string) string { return strings.ToLower(strings.TrimSpace(selector)) }

// selection is what selectors find among the nodes that a caller sees.
type selection struct {
	nodes   []*fleet.Node        // by name
	named   map[*fleet.Node]bool // those that were selected by id or name
	unknown []string
}

func (b builtins) selectNodes(tools toolset.Set, asked selectors) selection {
	found := selection{named: map[*fleet.Node]bool{}}
	seen := map[string]bool{}
	for _, text := range asked {
		selector := normalize(text)
		node, _ := b.pipeline.Fleet.Find(selector)
		switch {
		case seen[selector] || selector == everyNode || strings.HasPrefix(selector, authz.TagPrefix):
		case tools.Sees(node):
			found.named[node] = true
		default:
			found.unknown = append(found.unknown, text)
		}
		seen[selector] = true
	}
	for _, node := range tools.Nodes() {
		tagged := slices.ContainsFunc(node.Record().Tags, func(tag string) bool { return seen[authz.TagPrefix+tag] })
		if seen[everyNode] || found.named[node] || tagged {
			found.nodes = append(found.nodes, node)
		}
	}
	return found
}

// rowsFor has a row for each node that was named, for each node in a group that has the tool under any name, and for
// each group that has no such node.
func (b builtins) rowsFor(tools toolset.Set, in callInput) (rows []*job.Row, err error) {
	switch {
	case in.Tool == "" || slices.Contains(toolset.BuiltinNames(), in.Tool):
		return nil, fault.New(fault.InvalidArgument, "tool must name a tool that %s finds.", toolset.SearchTool)
	case !mcp.Absent(in.Arguments) && mcp.Kind(in.Arguments) != '{':
		return nil, fault.New(fault.InvalidArgument, "arguments must be a JSON object.")
	case tools.PluginTool("", in.Tool).UsableBy(tools.Caller):
		return []*job.Row{{}}, nil // it runs once, on no node
	}
	providers := tools.Providers(in.Tool)
	if providers == nil {
		return nil, fault.New(fault.NotFound,
			"There is no tool named %.128q. %s finds those that exist.", in.Tool, toolset.SearchTool)
	}
	fail := func(selector string, err *fault.Error) {
		rows = append(rows, &job.Row{NodeID: catalog.Clip(selector, maxSelector), Status: job.Failed, Error: err})
	}
	found := b.selectNodes(tools, in.Nodes)
	hasRow := map[string]bool{} // by tag
	for _, node := range found.nodes {
		hasTool := tools.MayUse(node.Offer().Find(in.Tool)) || len(tools.ListedAs(node, in.Tool)) > 0
		if hasTool || found.named[node] {
			rows = append(rows, &job.Row{NodeID: node.ID, Name: node.Record().Name, Node: node})
		}
		for _, tag := range node.Record().Tags {
			hasRow[tag] = hasRow[tag] || hasTool
		}
	}
	for _, name := range found.unknown {
		fail(name, toolset.ErrUnknownNode(name))
	}
	if len(rows) == 0 {
		return nil, fault.New(fault.InvalidArgument,
			`nodes selects no node that has %s; give ids, names, tag:NAME or "*". %s`, in.Tool, providers)
	}
	for _, text := range in.Nodes {
		if tag, isTag := strings.CutPrefix(normalize(text), authz.TagPrefix); isTag && !hasRow[tag] {
			hasRow[tag] = true
			fail(text, fault.New(fault.NotFound, "%.100q selects no node that has %s.", text, in.Tool))
		}
	}
	return rows, nil
}
