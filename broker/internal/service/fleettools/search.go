package fleettools

import (
	"context"
	"math"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const maxSearchResults = 25

type searchQuery struct {
	Query  string `json:"query"`
	Tool   string `json:"tool"`
	NodeID string `json:"node_id"`
	Offset uint   `json:"offset"`
}

type foundNode struct {
	NodeID string `json:"node_id"`
	Name   string `json:"name"`
	Online bool   `json:"online"`
}

// search is fleet_tools.
func (b builtins) search(_ context.Context, tools toolset.Set, _ call.Request, args mcp.Object) (mcp.Raw, error) {
	query, err := decode[searchQuery](toolset.SearchTool, args)
	if err != nil {
		return nil, err
	}
	offset := int(min(query.Offset, math.MaxInt32-maxSearchResults))
	asked := toolset.Query{Text: query.Query, Name: query.Tool, Limit: offset + maxSearchResults}
	if query.NodeID != "" {
		selected := b.selectNodes(tools, selectors{query.NodeID})
		if len(selected.unknown) > 0 {
			return nil, toolset.ErrUnknownNode(query.NodeID)
		}
		asked.Nodes = append([]*fleet.Node{}, selected.nodes...)
	}
	variants, total := tools.Search(asked)
	if query.Tool != "" && total == 0 {
		asked.Text = ""
		if _, named := tools.Search(asked); named == 0 {
			return nil, fault.New(fault.NotFound,
				"No node that was asked for has a tool named %.128q. Search with query instead.", query.Tool)
		}
	}
	found := []mcp.Raw{}
	size := 0
	for _, variant := range variants[min(offset, len(variants)):] {
		entry := describeVariant(variant)
		if size += len(entry); len(found) > 0 && size > maxResultBytes {
			break
		}
		found = append(found, entry)
	}
	next := offset + len(found)
	output := mcp.Object{{Name: "tools", Value: mcp.Array(found)}, {Name: "total", Value: mcp.Encode(total)}}
	output.Set("truncated", mcp.Encode(next < total))
	if next < total {
		output.Set("next_offset", mcp.Encode(next))
	}
	return mcp.StructuredResult(output.JSON()), nil
}

func describeVariant(v toolset.Variant) mcp.Raw {
	entry := mcp.Object{{Name: "name", Value: mcp.Quote(v.Name)}}
	for _, member := range []string{"title", "description", "inputSchema", "annotations"} {
		if value := v.Definition.Get(member); value != nil {
			entry.Set(member, value)
		}
	}
	if v.Count == 0 {
		entry.Set("central", mcp.Raw("true"))
		return entry.JSON()
	}
	nodes := make([]foundNode, len(v.First))
	for i, node := range v.First {
		nodes[i] = foundNode{node.ID, node.Record().Name, node.Link.Status().Online}
	}
	entry.Set("server", mcp.Quote(v.Servers[0]))
	entry.Set("nodes", mcp.Encode(nodes))
	entry.Set("node_count", mcp.Encode(v.Count))
	return entry.JSON()
}
