package fleettools

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"unicode"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

const (
	maxSearchResults = 25
	maxSearchWords   = 32
)

type searchQuery struct {
	Query  string `json:"query"`
	Tool   string `json:"tool"`
	NodeID string `json:"node_id"`
	Offset uint   `json:"offset"`
}

// variant is a tool as some nodes have it, to the byte.
type variant struct {
	name, server string
	definition   mcp.Object
	toolset.Providers
	score int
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
	selected := b.selectNodes(tools, selectors{cmp.Or(query.NodeID, everyNode)})
	if len(selected.unknown) > 0 {
		return nil, toolset.ErrUnknownNode(query.NodeID)
	}
	variants := variantsOn(tools, selected.nodes, query)
	if query.Tool != "" && len(variants) == 0 {
		return nil, fault.New(fault.NotFound,
			"No node that was asked for has a tool named %.128q. Search with query instead.", query.Tool)
	}
	words := strings.FieldsFunc(strings.ToLower(query.Query), func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r)
	})
	words = words[:min(len(words), maxSearchWords)]
	if len(words) > 0 {
		variants = slices.DeleteFunc(variants, func(v *variant) bool { return !v.match(words) })
	}
	slices.SortStableFunc(variants, func(a, b *variant) int {
		return cmp.Or(b.score-a.score, cmp.Compare(a.name, b.name))
	})

	found := []mcp.Raw{}
	size := 0
	output := map[string]any{"total": len(variants), "truncated": false}
	for _, v := range variants[min(query.Offset, uint(len(variants))):] {
		entry := v.describe()
		size += len(entry)
		if len(found) == maxSearchResults || len(found) > 0 && size > maxResultBytes {
			output["truncated"] = true
			output["next_offset"] = query.Offset + uint(len(found))
			break
		}
		found = append(found, entry)
	}
	output["tools"] = found
	return mcp.StructuredResult(mcp.Encode(output)), nil
}

// variantsOn lists the tools that the caller may use on nodes, and the central ones unless nodes were asked for.
func variantsOn(tools toolset.Set, nodes []*fleet.Node, query searchQuery) (all []*variant) {
	type key struct {
		name       string
		definition *catalog.Definition
	}
	known := map[key]*variant{}
	for _, definition := range tools.PluginDefinitions("") {
		if name := definition.Text("name"); query.NodeID == "" && cmp.Or(query.Tool, name) == name {
			all = append(all, &variant{name: name, definition: definition})
		}
	}
	for _, node := range nodes {
		for tool := range tools.Tools(node) {
			if query.Tool != "" && query.Tool != tool.Name && query.Tool != tool.Full {
				continue
			}
			k := key{tool.Name, tool.Definition}
			if known[k] == nil {
				known[k] = &variant{name: tool.Name, server: tool.Server, definition: tool.Unmerged()}
				all = append(all, known[k])
			}
			known[k].Add(node)
		}
	}
	return all
}

// match scores a word in the name above one in the description, and the whole name above all.
func (v *variant) match(words []string) bool {
	name := strings.ToLower(v.name + " " + v.definition.Text("name"))
	text := strings.ToLower(v.definition.Text("title") + " " + v.definition.Text("description") + " " + v.server)
	for _, word := range words {
		// "files" finds read_file, and "a" or "to" finds nothing by itself.
		if len(word) > 3 {
			word = strings.TrimSuffix(word, "s")
		} else if len(word) < 3 && len(words) > 1 {
			continue
		}
		if strings.Contains(name, word) {
			v.score += 3
		}
		if strings.Contains(text, word) {
			v.score++
		}
	}
	if strings.EqualFold(strings.ReplaceAll(v.name, "-", "_"), strings.Join(words, "_")) {
		v.score += 4 * maxSearchWords
	}
	return v.score > 0
}

func (v *variant) describe() mcp.Raw {
	entry := mcp.Object{{Name: "name", Value: mcp.Quote(v.name)}}
	for _, member := range []string{"title", "description", "inputSchema", "annotations"} {
		if value := v.definition.Get(member); value != nil {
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
	entry.Set("server", mcp.Quote(v.server))
	entry.Set("nodes", mcp.Encode(nodes))
	entry.Set("node_count", mcp.Encode(v.Count))
	return entry.JSON()
}
