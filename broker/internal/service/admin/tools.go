package admin

import (
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// maxNamedNodes bounds the nodes that the description of a tool or a change names.
const maxNamedNodes = 100

// Tool is a tool of /mcp, as the owner sees it.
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
	// Description is the owner's, if it replaces the tool's own.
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

// Tools lists every tool of /mcp, also those that are hidden or withheld.
func (s *Session) Tools() (tools []Tool) {
	leftOut := map[string]bool{}
	for _, omitted := range s.OmittedTools(false) {
		for _, name := range omitted.Tools {
			leftOut[name] = true
		}
	}
	now := time.Now()
	for _, entry := range s.parts.Calls.Tools.Entries() {
		tools = append(tools, Tool{entry, s.parts.Trend.ToolCalls(now, entry.Key()), leftOut[entry.Name]})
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
	return s.parts.Calls.Tools.For(s.parts.Credentials.Local()).List(toolset.Endpoint{Compact: compact}).Omitted
}

// EditTool renames, describes, hides or features a tool.
func (s *Session) EditTool(name string, edit catalog.Edit) (Tool, error) {
	if _, err := s.Tool(name); err != nil {
		return Tool{}, err
	}
	if err := s.parts.Calls.Tools.Curate(s.actor, name, edit); err != nil {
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
	caller, ok := s.parts.Credentials.Lookup(credential.ID)
	if !ok {
		return ToolPreview{}, fault.New(fault.Conflict, "%q has expired, so it sees nothing.", credential.Name)
	}
	path := "/mcp"
	var endpoint toolset.Endpoint
	if credential.ForOneServer() {
		var nodeID string
		nodeID, endpoint.Server = credential.Server()
		if endpoint.Node, err = s.FindNode(nodeID); err != nil {
			return ToolPreview{}, err
		}
		path = credential.Resource
	}
	tools := s.parts.Calls.Tools.For(caller)
	list := tools.List(endpoint)
	return ToolPreview{
		ID: credential.ID, Name: credential.Name, Endpoint: path, Instructions: tools.Describe(endpoint).Instructions,
		Tools: list.Tools, Bytes: len(list.Tools), Omitted: list.Omitted,
	}, nil
}
