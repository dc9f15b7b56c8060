package tools

import (
	"fmt"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxSuggested bounds the nodes that an error names.
const maxSuggested = 20

// sees and mayUse are the whole of authorization. Calls, lists, the context and
// error messages all ask them, so what cannot be used cannot be seen.
func sees(caller *authn.Principal, node *fleet.Node) bool {
	record := node.Record()
	return record.Enabled && caller.Scope().AllowsNode(record.ID, record.Tags)
}

func (c *central) mayUse(caller *authn.Principal, tool *catalog.Tool) bool {
	return tool != nil && caller.Scope().AllowsTool(tool) && !c.takes(tool.Name)
}

func errUnknownTool(name string) error {
	return fault.New(fault.UnknownTool, "There is no tool named %.128q. List the tools again.", name)
}

// address finds where a request goes, and gives a tool its own name and arguments. With
// an error it still returns the node that was asked for, which is for the audit log only.
func (s *Service) address(
	caller *authn.Principal, request Request, arguments mcp.Object,
) (node *fleet.Node, call wire.Call, tool *catalog.Tool, err error) {
	node = request.Node
	switch {
	case request.Method != "":
		if refusal := s.CheckBeyondTools(caller, request.Place, request.Method); refusal != nil {
			return node, call, nil, refusal
		}
		return node, wire.Call{Server: request.Server, Method: request.Method}, nil, nil
	case node != nil:
		tool = s.toolAt(caller, request.Place, request.Tool)
		if tool == nil {
			err = errUnknownTool(request.Tool)
		}
	case request.on != nil:
		// A model may copy ours from the list, where the tool's own has another name.
		node, tool, err = s.route(caller, request.Tool, request.on.ID)
		if err == nil && (tool.NodeIDAlias() == "" || arguments.Get(tool.NodeIDAlias()) != nil) {
			arguments.Take(catalog.NodeID)
		}
	default:
		node, tool, err = s.route(caller, request.Tool, mcp.Unquote(arguments.Take(catalog.NodeID)))
	}
	if err != nil {
		return node, call, nil, err
	}
	for i := range arguments {
		if own, renamed := tool.Aliases[arguments[i].Name]; renamed && request.Node == nil {
			arguments[i].Name = own
		}
	}
	return node, wire.Call{Server: tool.Server, Tool: tool.Original, Arguments: arguments.JSON()}, tool, nil
}

func (s *Service) route(caller *authn.Principal, name, wanted string) (*fleet.Node, *catalog.Tool, error) {
	node, _ := s.opts.Fleet.Find(wanted)
	visible := node != nil && sees(caller, node)
	if visible {
		if tool := node.Offer().Find(name); s.central.Load().mayUse(caller, tool) {
			return node, tool, nil
		}
	}

	providers := s.View(caller, Place{}).providers[name]
	switch {
	case providers == nil:
		return node, nil, errUnknownTool(name)
	case wanted == "":
		return node, nil, fault.New(fault.InvalidArgument, "%s needs a node_id, as a string. %s", name, providers)
	case !visible:
		return node, nil, fault.New(fault.UnknownNode, "There is no node %.100q. %s", wanted, providers)
	}
	if listed := s.listedAs(caller, node, name); len(listed) > 0 {
		return node, nil, fault.New(fault.NotFound,
			"The node %q has %s as %s. Call one of those.", node.Record().Name, name, strings.Join(listed, ", "))
	}
	return node, nil, fault.New(fault.NotFound, "The node %q does not have %s. %s", node.Record().Name, name, providers)
}

// listedAs returns the names under which the caller may use a node's tools that their servers call original.
func (s *Service) listedAs(caller *authn.Principal, node *fleet.Node, original string) (names []string) {
	for _, tool := range node.Offer().Tools {
		if tool.Original == original && s.central.Load().mayUse(caller, &tool) {
			names = append(names, tool.Name)
		}
	}
	return names
}

// suggestOthers adds to a failure where else the tool could run.
func (s *Service) suggestOthers(caller *authn.Principal, name string, failure *fault.Error) error {
	if providers := s.View(caller, Place{}).providers[name]; providers != nil && providers.count > 1 {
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
	p.count++
	if p.count <= maxSuggested {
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
