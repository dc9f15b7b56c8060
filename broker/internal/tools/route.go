package tools

import (
	"fmt"
	"strings"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/broker/internal/access"
	"github.com/nexusd/nexusd/broker/internal/catalog"
	"github.com/nexusd/nexusd/broker/internal/fleet"
)

// maxSuggested bounds the nodes that an error names.
const maxSuggested = 20

// sees and mayUse are the whole of authorization. Calls, lists, the context and
// error messages all ask them, so what cannot be used cannot be seen.
func sees(caller *access.Principal, node *fleet.Node) bool {
	record := node.Record()
	return record.Enabled && caller.Scope.AllowsNode(record.ID, record.Tags)
}

func (c *central) mayUse(caller *access.Principal, tool *catalog.Tool) bool {
	return tool != nil && caller.Scope.AllowsTool(tool.Name, tool.ReadOnly) && !c.takes(tool.Name)
}

func errUnknownTool(name string) error {
	return fault.New(fault.UnknownTool, "There is no tool named %.128q. List the tools again.", name)
}

// route finds where a call goes. With an error it still returns the node that
// was asked for, which is for the audit log only.
func (s *Service) route(caller *access.Principal, name string, nodeID mcp.Raw) (*fleet.Node, *catalog.Tool, error) {
	wanted := mcp.Unquote(nodeID)
	node, _ := s.opts.Fleet.Find(wanted)
	visible := node != nil && sees(caller, node)
	if visible {
		if tool := node.Offer().Find(name); s.central.Load().mayUse(caller, tool) {
			return node, tool, nil
		}
	}

	providers := s.View(caller, "").providers[name]
	switch {
	case providers == nil:
		return node, nil, errUnknownTool(name)
	case wanted == "":
		return node, nil, fault.New(fault.InvalidArgument, "%s needs a node_id, as a string. %s", name, providers)
	case !visible:
		return node, nil, fault.New(fault.UnknownNode, "There is no node %.100q. %s", wanted, providers)
	default:
		return node, nil, fault.New(fault.NotFound, "The node %.100q does not have %s. %s", wanted, name, providers)
	}
}

// suggestOthers adds to a failure where else the tool could run.
func (s *Service) suggestOthers(caller *access.Principal, name string, failure *fault.Error) error {
	if providers := s.View(caller, "").providers[name]; providers != nil && providers.count > 1 {
		return fault.New(failure.Code, "%s %s", failure.Message, providers)
	}
	return failure
}

// providers are the nodes on which a caller may use a tool.
type providers struct {
	first []*fleet.Node
	count int
}

func (p *providers) add(node *fleet.Node) {
	if p.count++; p.count <= maxSuggested {
		p.first = append(p.first, node)
	}
}

func (p *providers) String() string {
	names := make([]string, len(p.first))
	for i, node := range p.first {
		names[i] = fmt.Sprintf("%q", node.Record().Name)
		if !node.Link.Status().Online {
			names[i] += " (offline)"
		}
	}
	if more := p.count - len(p.first); more > 0 {
		names = append(names, fmt.Sprintf("and %d more, which %s lists", more, ContextTool))
	}
	return "Nodes that have this tool: " + strings.Join(names, ", ") + "."
}
