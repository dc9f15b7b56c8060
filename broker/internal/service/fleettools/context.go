package fleettools

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// One result stays well within what clients let a model read. A client gets it twice, as text and as data.
const (
	maxResultBytes     = 32 << 10
	maxContextNodes    = 50
	maxContextTools    = 100 // of one node
	maxContextServers  = 20
	maxContextWarnings = 10
	maxOverviewText    = 160
)

// partTimeout is how long one plugin or node may delay agentdock_context.
const partTimeout = 2 * time.Second

type contextQuery struct {
	Filter string `json:"filter"`
	Online *bool  `json:"online"`
	Offset uint   `json:"offset"`
}

type contextOutput struct {
	Nodes      []mcp.Raw `json:"nodes"`
	Shared     mcp.Raw   `json:"shared"`
	TotalNodes uint      `json:"total_nodes"`
	Truncated  bool      `json:"truncated"`
	NextOffset uint      `json:"next_offset,omitempty"`
	Note       string    `json:"note,omitempty"`
}

type nodeEntry struct {
	NodeID       string   `json:"node_id"`
	Name         string   `json:"name"`
	Description  string   `json:"description,omitempty"`
	Online       bool     `json:"online"`
	Version      string   `json:"version,omitempty"`
	OS           string   `json:"os,omitempty"`
	Arch         string   `json:"arch,omitempty"`
	Tags         []string `json:"tags,omitempty"`
	Capabilities []string `json:"capabilities"`
	MoreTools    int      `json:"capabilities_omitted,omitempty"`
	Context      any      `json:"context,omitempty"`
	Error        string   `json:"error,omitempty"`

	local mcp.Raw // its own context, before it is fitted
}

// nodeContext has the shape of an AgentDock's own context.
type nodeContext struct {
	Skills     []string         `json:"skills"`
	DynamicMCP []catalog.Server `json:"dynamic_mcp"`
	Rules      []string         `json:"rules"`
	Warnings   []warning        `json:"warnings,omitempty"`
}

type warning struct {
	Source  string `json:"source"`
	Message string `json:"message"`
}

// describeFleet is agentdock_context. It asks plugins, and nodes that describe themselves, all at once.
func (b builtins) describeFleet(
	ctx context.Context, tools toolset.Set, _ call.Request, args mcp.Object,
) (mcp.Raw, error) {
	query, err := decode[contextQuery](toolset.ContextTool, args)
	if err != nil {
		return nil, err
	}
	for {
		scope := tools.Caller.Scope()
		losses := b.pipeline.Fleet.Losses(scope)
		output := query.run(ctx, tools)
		// The caller may have lost something during the wait.
		if scope == tools.Caller.Scope() && losses == b.pipeline.Fleet.Losses(scope) {
			return output, nil
		}
	}
}

func (q contextQuery) run(ctx context.Context, tools toolset.Set) mcp.Raw {
	output := contextOutput{Nodes: []mcp.Raw{}}
	var entries []*nodeEntry
	var asking sync.WaitGroup
	for _, node := range tools.Nodes() {
		if !q.selects(tools, node) {
			continue
		}
		output.TotalNodes++
		if output.TotalNodes <= q.Offset || len(entries) == maxContextNodes {
			continue
		}
		entry := describeNode(tools, node)
		if q.Filter == "" {
			entry.abridge()
		}
		entries = append(entries, entry)
		// A node's own text may name tools that a narrowed caller does not see.
		link, describes := node.Link.(fleet.SelfDescribing)
		if describes && entry.Online && tools.Unnarrowed(node) {
			asking.Go(func() { entry.ask(ctx, link) })
		}
	}
	output.Shared = sharedContext(ctx, tools)
	asking.Wait()
	fitLocalContexts(entries)
	size := 0
	for _, entry := range entries {
		encoded := mcp.Encode(entry)
		size += len(encoded)
		if len(output.Nodes) > 0 && size > maxResultBytes {
			break
		}
		output.Nodes = append(output.Nodes, encoded)
	}
	if next := q.Offset + uint(len(output.Nodes)); next < output.TotalNodes {
		output.Truncated = true
		output.NextOffset = next
		output.Note = fmt.Sprintf("This shows %d of %d nodes. Call again with a filter, or with offset %d.",
			len(output.Nodes), output.TotalNodes, output.NextOffset)
	}
	return mcp.StructuredResult(mcp.Encode(output))
}

func (q contextQuery) selects(tools toolset.Set, node *fleet.Node) bool {
	if q.Online != nil && node.Link.Status().Online != *q.Online {
		return false
	}
	filter := strings.TrimSpace(q.Filter)
	if tool, isTool := strings.CutPrefix(filter, "tool:"); isTool {
		return tools.MayUse(node, node.Offer().Find(tool))
	}
	filter = strings.ToLower(filter)
	record := node.Record()
	if tag, isTag := strings.CutPrefix(filter, authz.TagPrefix); isTag {
		return slices.Contains(record.Tags, tag)
	}
	return filter == "" || filter == node.ID || strings.Contains(strings.ToLower(record.Name), filter)
}

func describeNode(tools toolset.Set, node *fleet.Node) *nodeEntry {
	record := node.Record()
	offer := node.Offer()
	entry := &nodeEntry{
		NodeID: node.ID, Name: record.Name, Online: node.Link.Status().Online, Tags: record.Tags,
		Version: offer.Version, OS: offer.OS, Arch: offer.Arch, Capabilities: []string{},
		Description: record.Description,
	}
	usable := map[string]int{} // by server
	for tool := range tools.Tools(node) {
		usable[tool.Server]++
		if len(entry.Capabilities) < maxContextTools {
			entry.Capabilities = append(entry.Capabilities, tool.Name)
		} else {
			entry.MoreTools++
		}
	}
	if entry.Online {
		entry.Context = describeServers(offer.Set, usable, tools.Unnarrowed(node))
	} else {
		entry.Error = "node is offline"
	}
	return entry
}

// abridge keeps the start of each server's description, which is often a whole manual. A filter shows more of it.
func (e *nodeEntry) abridge() {
	if local, ok := e.Context.(*nodeContext); ok {
		for i, server := range local.DynamicMCP {
			local.DynamicMCP[i].Description = catalog.Clip(server.Description, maxOverviewText)
		}
	}
}

func describeServers(set *catalog.Set, usable map[string]int, unrestricted bool) *nodeContext {
	local := &nodeContext{Skills: []string{}, DynamicMCP: []catalog.Server{}, Rules: []string{}}
	for _, server := range set.Servers {
		switch {
		case usable[server.Name] == 0 && !unrestricted:
		case server.Name == wire.BuiltinServer:
			if server.Description != "" {
				local.Rules = append(local.Rules, server.Description)
			}
		case len(local.DynamicMCP) < maxContextServers:
			// A server's own text may name tools that this caller does not see.
			if !unrestricted {
				server.Description = ""
				server.Error = ""
				server.Warning = ""
				server.ToolCount = usable[server.Name]
			}
			local.DynamicMCP = append(local.DynamicMCP, server)
		}
	}
	for _, tool := range set.Rejected {
		if unrestricted && !tool.Central && len(local.Warnings) < maxContextWarnings {
			local.Warnings = append(local.Warnings,
				warning{tool.Server, fmt.Sprintf("The tool %q is set aside: %s.", tool.Tool, tool.Reason)})
		}
	}
	return local
}

// minLocalBytes is what a node's own context gets on a crowded page.
const minLocalBytes = 256

func (e *nodeEntry) ask(ctx context.Context, link fleet.SelfDescribing) {
	ctx, cancel := context.WithTimeout(ctx, partTimeout)
	defer cancel()
	var err error
	e.Context = nil
	if e.local, err = link.LocalContext(ctx); err != nil {
		e.Error = fault.Public(ctx, err).Message
	}
}

// fitLocalContexts divides what a page has left among the nodes' own contexts, so that a wordy node cannot push another
// off it.
func fitLocalContexts(entries []*nodeEntry) {
	budget := maxResultBytes
	for _, entry := range entries {
		budget -= len(mcp.Encode(entry)) + len(`,"context":,"truncated":true`)
	}
	sharing := slices.DeleteFunc(slices.Clone(entries), func(entry *nodeEntry) bool { return entry.local == nil })
	slices.SortFunc(sharing, func(a, b *nodeEntry) int { return cmp.Compare(len(a.local), len(b.local)) })
	for i, entry := range sharing {
		fitted := fitLocal(entry.local, max(budget/(len(sharing)-i), minLocalBytes))
		entry.Context = fitted
		budget -= len(fitted)
	}
}

func fitLocal(local mcp.Raw, budget int) mcp.Raw {
	if len(local) <= budget {
		return local
	}
	const maxCuts = 64
	for cuts := 0; len(local) > budget; cuts++ {
		local = shorten(local, len(local)-budget)
		if cuts == maxCuts {
			local = mcp.Raw(`{"skills":[],"dynamic_mcp":[],"rules":[]}`)
		}
	}
	members := mcp.AsObject(local)
	members.Set("truncated", mcp.Raw("true"))
	return members.JSON()
}

// shorten takes excess bytes, or at most about half, off the end of the longest list in a value.
func shorten(value mcp.Raw, excess int) mcp.Raw {
	if items, _ := mcp.ParseArrayUpTo(value, len(value)); mcp.Kind(value) == '[' {
		for excess = min(excess, len(value)/2); excess > 0 && len(items) > 0; items = items[:len(items)-1] {
			excess -= len(items[len(items)-1]) + 1
		}
		return mcp.Array(items)
	}
	members := mcp.AsObject(value)
	if len(members) == 0 {
		return mcp.Raw("null")
	}
	longest := slices.MaxFunc(members, func(a, b mcp.Member) int { return cmp.Compare(len(a.Value), len(b.Value)) })
	members.Set(longest.Name, shorten(longest.Value, excess))
	return members.JSON()
}

// sharedContext asks all plugins at once. Their rules and warnings add up; of any other member, the first plugin's
// counts.
func sharedContext(ctx context.Context, tools toolset.Set) mcp.Raw {
	late := fault.New(fault.PluginUnavailable, "The plugin did not answer in time.")
	ctx, cancel := context.WithTimeoutCause(ctx, partTimeout, late)
	defer cancel()
	parts := make([]mcp.Raw, len(tools.ContextSources()))
	var asking sync.WaitGroup
	for i, source := range tools.ContextSources() {
		level := source.Access(tools.Caller)
		if level == authz.NoAccess {
			continue
		}
		asking.Go(func() {
			err := fault.Contain(ctx, func() (err error) {
				parts[i], err = source.Part(ctx, tools.Caller, level)
				return err
			})
			if err != nil {
				parts[i] = mcp.Encode(map[string][]warning{"warnings": {{source.Name, fault.Public(ctx, err).Error()}}})
			}
		})
	}
	asking.Wait()

	// The broker has no rules of its own: its instructions, descriptions and errors say what a model needs.
	shared := mcp.Object{{Name: "rules", Value: mcp.Raw("[]")}}
	for _, part := range parts {
		members := mcp.AsObject(part)
		for _, member := range members {
			if member.Name == "rules" || member.Name == "warnings" {
				shared.Set(member.Name, mcp.Array(append(shared.Array(member.Name), members.Array(member.Name)...)))
			} else if shared.Get(member.Name) == nil {
				shared.Set(member.Name, member.Value)
			}
		}
	}
	return shared.JSON()
}
