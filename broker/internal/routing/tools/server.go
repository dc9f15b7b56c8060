package tools

import (
	"context"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// startTimeout is how long a request waits for a server's first start.
const startTimeout = 10 * time.Second

// Place is an MCP endpoint. The zero Place is /mcp.
type Place struct {
	// Endpoint is the path of a plugin's own.
	Endpoint string
	// Node and Server are set for one that presents a single server as it is.
	Node   *fleet.Node
	Server string
}

// ID is the same for the same endpoint, also after a node is renamed.
func (p Place) ID() string {
	if p.Node == nil {
		return p.Endpoint
	}
	return p.Node.ID + "/" + p.Server
}

// FindServer returns the endpoint of a server. One of which the caller may use nothing is not found.
// One that has never come up is unavailable, since a client keeps the capabilities that it is first told.
func (s *Service) FindServer(ctx context.Context, caller *authn.Principal, nodeName, name string) (Place, error) {
	node, _ := s.opts.Fleet.Find(nodeName)
	var timeout <-chan time.Time
	for place := (Place{Node: node, Server: name}); node != nil; {
		changed, server := s.opts.Fleet.Changed.Next(), s.serverAt(caller, place)
		if server == nil {
			break
		}
		if server.Status == wire.ServerReady || server.Capabilities != "" || server.ToolCount > 0 {
			return place, nil
		}
		if server.Status != wire.ServerStarting || !node.Link.Status().Online {
			return Place{}, fault.New(fault.ServerUnavailable,
				"The server %.100q has never come up. %s on /mcp says more.", name, ContextTool)
		}
		if timeout == nil {
			timeout = time.After(startTimeout)
		}
		select {
		case <-changed:
			continue
		case <-timeout:
		case <-ctx.Done():
		}
		return Place{}, fault.New(fault.ServerUnavailable,
			"The server %.100q is still starting. Try again shortly.", name)
	}
	return Place{}, fault.New(fault.NotFound,
		`There is no server %.100q on a node %.100q. %s on /mcp names them, under dynamic_mcp.`, name, nodeName,
		ContextTool)
}

func (s *Service) serverAt(caller *authn.Principal, place Place) *catalog.Server {
	offer := place.Node.Offer()
	at := slices.IndexFunc(offer.Servers, func(server catalog.Server) bool { return server.Name == place.Server })
	if at < 0 || !sees(caller, place.Node) || !caller.Scope().AllowsAnyTool() && len(s.toolsAt(caller, place)) == 0 {
		return nil
	}
	return &offer.Servers[at]
}

// toolsAt lists the tools of a server that the caller may use there.
func (s *Service) toolsAt(caller *authn.Principal, place Place) (usable []*catalog.Tool) {
	offer, central := place.Node.Offer(), s.central.Load()
	for _, tools := range [][]catalog.Tool{offer.Tools, offer.Shadowed} {
		for i := range tools {
			tool := &tools[i]
			if tool.Server == place.Server && central.allowsAtServer(caller, place.Node, tool) {
				usable = append(usable, tool)
			}
		}
	}
	return usable
}

// allowsAtServer judges a tool at its server's own endpoint, which also has those that central tools hide on /mcp.
func (c *central) allowsAtServer(caller *authn.Principal, node *fleet.Node, tool *catalog.Tool) bool {
	if tool.Name != "" && !c.takes(tool.Name) {
		return caller.Scope().AllowsTool(tool)
	}
	return caller.Scope().AllowsShadowedTool(tool) && (!node.Record().CallsBack() || c.allowsCallBack(caller, tool))
}

// allowsCallBack judges an AgentDock's copy of a central tool. The node answers it by calling the plugins back
// with its own token, so it would pass their data to a caller who may not have it.
func (c *central) allowsCallBack(caller *authn.Principal, tool *catalog.Tool) bool {
	if tool.Original == ContextTool {
		withheld := func(sharer Sharer) bool { return sharer.Access(caller) == authz.NoAccess }
		return !slices.ContainsFunc(c.sharers, withheld)
	}
	needed := authz.WriteAccess
	if tool.ReadOnly {
		needed = authz.ReadAccess
	}
	original := c.find("", tool.Original)
	return original == nil || original.Access(caller) >= needed
}

func (s *Service) toolAt(caller *authn.Principal, place Place, original string) *catalog.Tool {
	for _, tool := range s.toolsAt(caller, place) {
		if tool.Original == original && sees(caller, place.Node) {
			return tool
		}
	}
	return nil
}

// ParamHeaders lists the headers that a modern call of a tool must have at a place.
func (s *Service) ParamHeaders(caller *authn.Principal, place Place, name string) []mcp.ParamHeader {
	if place.Node != nil {
		if tool := s.toolAt(caller, place, name); tool != nil {
			return tool.Headers
		}
	}
	return nil
}

// Greeting is what an endpoint says of itself.
type Greeting struct {
	Capabilities mcp.Object
	Instructions string
	// Info is the server's own serverInfo, or nil for the broker's.
	Info mcp.Object
}

var changesList = mcp.Raw(`{"listChanged":true}`)

// Greeting advertises only what is relayed. A narrowed caller gets tools alone, and none of the
// server's own words, which may name others.
func (s *Service) Greeting(caller *authn.Principal, place Place) Greeting {
	greeting := Greeting{Capabilities: mcp.Object{{Name: "tools", Value: changesList}}}
	if place == (Place{}) {
		greeting.Instructions = instructions
		if s.hasApps(caller) {
			greeting.Capabilities.Set("resources", mcp.Raw("{}"))
		}
	}
	if place.Node == nil || !caller.Scope().AllowsAnyTool() {
		return greeting
	}
	server := s.serverAt(caller, place)
	if server == nil {
		return greeting
	}
	greeting.Instructions, greeting.Info = server.Instructions, mcp.AsObject(mcp.Raw(server.Info))
	own := mcp.AsObject(mcp.Raw(server.Capabilities))
	resources := mcp.Encode(map[string]bool{
		"listChanged": true, "subscribe": own.Object("resources").Flag("subscribe"),
	})
	for _, relayed := range []mcp.Member{
		{Name: "prompts", Value: changesList}, {Name: "resources", Value: resources},
		{Name: "completions", Value: mcp.Raw("{}")}, {Name: "logging", Value: mcp.Raw("{}")},
	} {
		if own.Object(relayed.Name) != nil {
			greeting.Capabilities = append(greeting.Capabilities, relayed)
		}
	}
	return greeting
}

// CheckBeyondTools refuses prompts, resources and the like where a caller has tools only.
func (s *Service) CheckBeyondTools(caller *authn.Principal, place Place, method string) *mcp.Error {
	switch {
	case place.Node == nil:
		return mcp.Errorf(mcp.CodeMethodNotFound,
			"This endpoint has no method %.100q. "+
				"It serves tools only; /nodes/NODE/SERVER/mcp has the rest of a server.", method)
	case !caller.Scope().AllowsAnyTool() || s.serverAt(caller, place) == nil:
		return mcp.Errorf(mcp.CodeMethodNotFound,
			"This endpoint has no method %.100q for a credential that is narrowed to some tools, or to reading.",
			method)
	}
	return nil
}
