package admin

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// maxNamedNodes bounds the nodes that the description of a tool or a change names.
const maxNamedNodes = 100

// Tool is a tool of /mcp, as a user sees it.
type Tool struct {
	toolset.Entry
	// Calls counts those of the last day.
	Calls int
	// LeftOut is set if the full list of a credential for everything has no room for it.
	LeftOut bool
}

// ToolInfo describes a Tool.
type ToolInfo struct {
	Name string `json:"name"`
	// Original is what its server calls it.
	Original string   `json:"original,omitempty"`
	Servers  []string `json:"servers,omitempty"`
	// Nodes has the names of the first nodes, and is empty for a built-in tool or a plugin's.
	Nodes     []string `json:"nodes"`
	NodeCount int      `json:"node_count"`
	// Bytes is the size of its definition in a list.
	Bytes int `json:"bytes"`
	Calls int `json:"recent_calls"`
	// Description is an admin's, if it replaces the tool's own.
	Description string `json:"description,omitempty"`
	Hidden      bool   `json:"hidden"`
	Featured    bool   `json:"featured"`
	Changed     bool   `json:"changed"`
	Withheld    bool   `json:"withheld"`
	LeftOut     bool   `json:"left_out"`
}

// Info merges the nodes' definitions, so it is not for tools that will not be shown.
func (t Tool) Info() ToolInfo {
	return ToolInfo{
		Name: t.Name, Original: t.Original, Servers: t.Servers, Nodes: firstNames(t.Nodes), NodeCount: len(t.Nodes),
		Bytes: len(t.Definition().JSON()), Calls: t.Calls, Description: t.Description,
		Hidden: t.Hidden, Featured: t.Featured, Changed: t.Changed, Withheld: t.Withheld, LeftOut: t.LeftOut,
	}
}

func firstNames(nodes []*fleet.Node) []string {
	names := make([]string, min(len(nodes), maxNamedNodes))
	for i := range names {
		names[i] = nodes[i].Record().Name
	}
	return names
}

// viewer is the caller whose tools the actor is shown. One who inspects but cannot call is shown what is shared.
func (s *Session) viewer() *authn.Principal {
	if s.Allows(authz.Change, s.User().ID) {
		return s.actor
	}
	return authn.AnyAdmin()
}

// Tools lists the actor's tools of /mcp, also those that are withheld. Those that are hidden, and the counts of
// everybody's calls, are for an actor who may inspect the broker.
func (s *Session) Tools() (tools []Tool) {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return nil
	}
	leftOut := map[string]bool{}
	for _, omitted := range s.OmittedTools(false) {
		for _, name := range omitted.Tools {
			leftOut[name] = true
		}
	}
	now, inspects := time.Now(), s.Allows(authz.Inspect, "")
	for _, entry := range parts.Calls.Tools.Entries(s.viewer()) {
		tool := Tool{Entry: entry, LeftOut: leftOut[entry.Name]}
		if inspects {
			tool.Calls = parts.Trend.ToolCalls(now, entry.Key())
		}
		if inspects || !entry.Hidden {
			tools = append(tools, tool)
		}
	}
	return tools
}

// Tool finds one of Tools.
func (s *Session) Tool(name string) (Tool, error) {
	for _, tool := range s.Tools() {
		if tool.Name == name {
			return tool, nil
		}
	}
	return Tool{}, fault.New(fault.UnknownTool,
		`No node or plugin has a tool named %.128q; disabled nodes do not count. "nexusd tool list" shows them.`, name)
}

// OmittedTools lists, by server, the tools for which the full or the compact list of a credential for everything has
// no room.
func (s *Session) OmittedTools(compact bool) []toolset.Omitted {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return nil
	}
	return parts.Calls.Tools.For(s.viewer()).List(toolset.Endpoint{Compact: compact}).Omitted
}

// EditTool renames, describes, hides or features a tool.
func (s *Session) EditTool(name string, edit catalog.Edit) (Tool, error) {
	parts, err := s.open(authz.Administer, "")
	if err != nil {
		return Tool{}, err
	}
	if _, err := s.Tool(name); err != nil {
		return Tool{}, err
	}
	if err := parts.Calls.Tools.Curate(s.actor, name, edit); err != nil {
		return Tool{}, err
	}
	if edit.Name != nil {
		name = *edit.Name
	}
	return s.Tool(name)
}

// ToolPreview is what a credential is told when it connects and lists the tools.
type ToolPreview struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	// Endpoint is the path that it opens.
	Endpoint     string `json:"endpoint"`
	Instructions string `json:"instructions"`
	// Tools is the array that tools/list answers with, and Bytes its size.
	Tools   mcp.Raw           `json:"tools"`
	Bytes   int               `json:"bytes"`
	Omitted []toolset.Omitted `json:"omitted,omitempty"`
}

// PreviewTools asks for the list just as the credential's own request would.
func (s *Session) PreviewTools(idOrName string) (ToolPreview, error) {
	credential, err := s.Credential(idOrName)
	if err != nil {
		return ToolPreview{}, err
	}
	parts, err := s.open(authz.View, credential.UserID)
	if err != nil {
		return ToolPreview{}, err
	}
	caller, ok := parts.Credentials.Lookup(credential.ID)
	if !ok {
		return ToolPreview{}, fault.New(fault.Conflict,
			"%q has expired, or its user is disabled, so it sees nothing.", credential.Name)
	}
	for _, node := range parts.Calls.Tools.For(caller).Nodes() {
		if credential.UserID != s.User().ID && !s.actor.Actor().SeesInside(node.Record().Authz()) {
			return ToolPreview{}, fault.New(fault.Forbidden,
				"%q reaches a node that is not shared, so only its own user sees its tools.", credential.Name)
		}
	}
	path := "/mcp"
	var endpoint toolset.Endpoint
	if credential.ForOneServer() {
		var nodeID string
		nodeID, endpoint.Server = credential.Server()
		node, err := s.FindNode(nodeID)
		if err != nil {
			return ToolPreview{}, err
		}
		endpoint.Node, path = node.Node, credential.Resource
	}
	tools := parts.Calls.Tools.For(caller)
	list := tools.List(endpoint)
	return ToolPreview{
		ID: credential.ID, Name: credential.Name, Endpoint: path, Instructions: tools.Describe(endpoint).Instructions,
		Tools: list.Tools, Bytes: len(list.Tools), Omitted: list.Omitted,
	}, nil
}

// Call calls a tool with the actor's own rights.
func (s *Session) Call(ctx context.Context, request call.Request) (mcp.Object, error) {
	parts, err := s.openOwn(authz.Change)
	if err != nil {
		return nil, err
	}
	return parts.Calls.Call(ctx, s.actor, request)
}
