package tools

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// One answer stays well within what clients let a model read. A client gets it
// twice, as text and as data.
const (
	contextNodes    = 50
	contextBytes    = 32 << 10
	contextTools    = 100 // of one node
	contextServers  = 20
	contextWarnings = 10
)

var sharedRules = []string{
	"Pass a node's id or name as node_id. A node runs only the tools in its capabilities.",
	"If a tool is not in your list, find it with " + searchTool + " and run it with " + fanOutTool + ".",
	"After OUTCOME_UNKNOWN or RESULT_LOST the call may have taken effect: check before repeating it.",
	"A result with a url describes a file. Anyone who has that url can download the file until it expires.",
}

type contextQuery struct {
	Filter string `json:"filter"`
	Online *bool  `json:"online"`
	Offset uint   `json:"offset"`
}

type contextAnswer struct {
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

// fleetContext asks plugins, and nodes that describe themselves, all at once. It waits for none beyond sharedTimeout.
func (s *Service) fleetContext(
	ctx context.Context, caller *authn.Principal, _ Request, arguments mcp.Object,
) (mcp.Raw, error) {
	query, err := readOwn[contextQuery](ContextTool, arguments)
	if err != nil {
		return nil, err
	}
	for {
		scope := caller.Scope()
		answer := s.describeFleet(ctx, caller, query)
		if scope == caller.Scope() { // or else the credential was edited during the wait
			return answer, nil
		}
	}
}

func (s *Service) describeFleet(ctx context.Context, caller *authn.Principal, query contextQuery) mcp.Raw {
	central := s.central.Load()
	answer := contextAnswer{Nodes: []mcp.Raw{}}
	var entries []*nodeEntry
	var asking sync.WaitGroup
	for _, node := range s.opts.Fleet.Nodes() {
		if !sees(caller, node) || !query.selects(central, caller, node) {
			continue
		}
		answer.TotalNodes++
		if answer.TotalNodes <= query.Offset || len(entries) == contextNodes {
			continue
		}
		entry := describe(central, caller, node)
		entries = append(entries, &entry)
		// A node's own words may name tools that a narrowed caller does not see.
		if link, describes := node.Link.(fleet.SelfDescribing); describes && entry.Online && caller.Scope().AllowsAnyTool() {
			asking.Go(func() { entry.ask(ctx, link) })
		}
	}
	answer.Shared = central.shared(ctx, caller)
	asking.Wait()
	shareRoom(entries)
	size := 0
	for _, entry := range entries {
		encoded := mcp.Encode(entry)
		size += len(encoded)
		if len(answer.Nodes) > 0 && size > contextBytes {
			break
		}
		answer.Nodes = append(answer.Nodes, encoded)
	}
	if next := query.Offset + uint(len(answer.Nodes)); next < answer.TotalNodes {
		answer.Truncated, answer.NextOffset = true, next
		answer.Note = fmt.Sprintf("This shows %d of %d nodes. Call again with a filter, or with offset %d.",
			len(answer.Nodes), answer.TotalNodes, answer.NextOffset)
	}
	return mcp.StructuredResult(mcp.Encode(answer))
}

func (q contextQuery) selects(central *central, caller *authn.Principal, node *fleet.Node) bool {
	if q.Online != nil && node.Link.Status().Online != *q.Online {
		return false
	}
	filter := strings.TrimSpace(q.Filter)
	if tool, isTool := strings.CutPrefix(filter, "tool:"); isTool {
		return central.mayUse(caller, node.Offer().Find(tool))
	}
	filter = strings.ToLower(filter)
	record := node.Record()
	if tag, isTag := strings.CutPrefix(filter, authz.TagPrefix); isTag {
		return slices.Contains(record.Tags, tag)
	}
	return filter == "" || filter == node.ID || strings.Contains(strings.ToLower(record.Name), filter)
}

func describe(central *central, caller *authn.Principal, node *fleet.Node) nodeEntry {
	record, offer := node.Record(), node.Offer()
	entry := nodeEntry{
		NodeID: node.ID, Name: record.Name, Online: node.Link.Status().Online, Tags: record.Tags,
		Version: offer.Version, OS: offer.OS, Arch: offer.Arch, Capabilities: []string{},
	}
	usable := map[string]int{} // by server
	for _, tool := range offer.Tools {
		if !central.mayUse(caller, &tool) {
			continue
		}
		usable[tool.Server]++
		if len(entry.Capabilities) < contextTools {
			entry.Capabilities = append(entry.Capabilities, tool.Name)
		} else {
			entry.MoreTools++
		}
	}
	if entry.Online {
		entry.Context = describeServers(offer.Set, usable, caller.Scope().AllowsAnyTool())
	} else {
		entry.Error = "node is offline"
	}
	return entry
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
		case len(local.DynamicMCP) < contextServers:
			// A server's own words may name tools that this caller does not see.
			if !unrestricted {
				server.Description, server.Error, server.ToolCount = "", "", usable[server.Name]
			}
			local.DynamicMCP = append(local.DynamicMCP, server)
		}
	}
	for _, tool := range set.Rejected {
		if unrestricted && !tool.Central && len(local.Warnings) < contextWarnings {
			local.Warnings = append(local.Warnings,
				warning{tool.Server, fmt.Sprintf("The tool %q is set aside: %s.", tool.Tool, tool.Reason)})
		}
	}
	return local
}
