package toolset

import (
	"context"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/directory"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// startTimeout is how long a request waits for a server's first start.
const startTimeout = 10 * time.Second

// Endpoint is where an MCP client connects. The zero Endpoint is /mcp.
type Endpoint struct {
	// Path is set for a plugin's own endpoint.
	Path string
	// Node and Server are set for /nodes/NODE/SERVER/mcp, which presents one server as it is.
	Node   *fleet.Node
	Server string
	// Compact is set for /mcp?list=compact, which differs from /mcp only in what it lists.
	Compact bool
}

// IsFleet reports whether the endpoint is /mcp.
func (e Endpoint) IsFleet() bool { return e.Path == "" && e.Node == nil }

// ID is the same for the same endpoint, also after a node is renamed.
func (e Endpoint) ID() string {
	if e.Node == nil {
		return e.Path
	}
	return e.Node.ID + "/" + e.Server
}

// FindServer returns the endpoint of a server. A server of which the caller may use nothing is not found. One that has
// never come up is unavailable, since a client keeps the capabilities that it is first told.
func (s Set) FindServer(ctx context.Context, nodeName, name string) (Endpoint, error) {
	nodes := s.registry.opts.Fleet
	node := s.Find(nodeName)
	endpoint := Endpoint{Node: node, Server: name}
	var timeout <-chan time.Time
	for {
		changed := nodes.Changed.Next()
		server := s.server(endpoint)
		switch {
		case server == nil:
			return Endpoint{}, fault.New(fault.NotFound,
				"There is no server %.100q on a node %.100q. %s on /mcp names them, under dynamic_mcp.",
				name, nodeName, ContextTool)
		case server.Status == wire.ServerReady || server.Capabilities != "" || server.ToolCount > 0:
			return endpoint, nil
		case server.Status != wire.ServerStarting || !node.Link.Status().Online:
			return Endpoint{}, fault.New(fault.ServerUnavailable,
				"The server %.100q has never come up. %s on /mcp says more.", name, ContextTool)
		case timeout == nil:
			timeout = time.After(startTimeout)
		}
		select {
		case <-changed:
			continue
		case <-timeout:
		case <-ctx.Done():
		}
		return Endpoint{}, fault.New(fault.ServerUnavailable,
			"The server %.100q is still starting. Try again shortly.", name)
	}
}

// HasServer reports whether the endpoint is that of a server, of which the caller may use something.
func (s Set) HasServer(endpoint Endpoint) bool { return s.server(endpoint) != nil }

// server returns nil unless the endpoint is a server's, and the caller may use some of it.
func (s Set) server(endpoint Endpoint) *catalog.Server {
	if !s.Sees(endpoint.Node) || !s.Unnarrowed(endpoint.Node) && len(s.serverTools(endpoint)) == 0 {
		return nil
	}
	servers := endpoint.Node.Offer().Servers
	if at := slices.IndexFunc(servers, func(s catalog.Server) bool { return s.Name == endpoint.Server }); at >= 0 {
		return &servers[at]
	}
	return nil
}

func (s Set) serverTools(endpoint Endpoint) (usable []*catalog.Tool) {
	if !s.Sees(endpoint.Node) {
		return nil
	}
	for tool := range endpoint.Node.Offer().All {
		if tool.Server == endpoint.Server && s.MayUseAtServer(endpoint.Node, tool) {
			usable = append(usable, tool)
		}
	}
	return usable
}

// MayUseAtServer is MayUse for a server's own endpoint, which also has the tools that central ones hide on /mcp.
func (s Set) MayUseAtServer(node *fleet.Node, tool *catalog.Tool) bool {
	switch {
	case tool == nil || !tool.Available():
		return false
	case tool.Name != "" && !s.plugins.hide(tool):
		return s.scopeOn(node).AllowsTool(tool)
	}
	return s.scopeOn(node).AllowsShadowedTool(tool) && (!node.Record().CallsBack() || s.mayCallBack(node, tool))
}

// mayCallBack checks an AgentDock's copy of a central tool. The node answers it by calling the plugins back with its
// own token, so it would pass their data to a caller who may not have it.
func (s Set) mayCallBack(node *fleet.Node, tool *catalog.Tool) bool {
	// A per-user plugin would answer with the data of the node's user.
	isOthers := node.Record().UserID != s.Caller.User().ID
	if tool.Original == ContextTool {
		withheld := func(source ContextSource) bool {
			return source.Access(s.Caller) == authz.NoAccess || source.PerUser && isOthers
		}
		return !slices.ContainsFunc(s.plugins.sources, withheld) && !s.registry.curation(ContextTool).Hidden
	}
	needed := authz.WriteAccess
	if tool.ReadOnly {
		needed = authz.ReadAccess
	}
	original := s.PluginTool("", tool.Original)
	return original == nil || s.PluginAccess(original) >= needed && (!original.PerUser || !isOthers)
}

// ParamHeaders lists the headers that a modern call of a tool must have at an endpoint.
func (s Set) ParamHeaders(endpoint Endpoint, name string) []mcp.ParamHeader {
	if !s.Sees(endpoint.Node) {
		return nil
	}
	if tool := endpoint.Node.Offer().FindOriginal(endpoint.Server, name); s.MayUseAtServer(endpoint.Node, tool) {
		return tool.Headers
	}
	return nil
}

// Description is what an endpoint says of itself when a client initializes.
type Description struct {
	Capabilities mcp.Object
	Instructions string
	// Info is the server's own serverInfo, or nil for the broker's.
	Info mcp.Object
}

// Describe advertises only what is relayed. A caller that is narrowed to some tools gets tools, the reading of their
// links, and none of the server's own text, which may name others. /mcp advertises what the fleet may yet get, since a
// client keeps the capabilities that it is first told.
func (s Set) Describe(endpoint Endpoint) Description {
	listChanged := mcp.Raw(`{"listChanged":true}`)
	d := Description{Capabilities: mcp.Object{{Name: "tools", Value: listChanged}}}
	if endpoint.IsFleet() {
		d.Instructions = s.List(endpoint).instructions
	}
	if !s.Unnarrowed(endpoint.Node) {
		if endpoint.IsFleet() || directory.Find(endpoint.Node, endpoint.Server).Resources {
			d.Capabilities.Set("resources", mcp.Raw("{}"))
		}
		return d
	}
	if endpoint.IsFleet() {
		d.Capabilities.Set("prompts", listChanged)
		d.Capabilities.Set("resources", mcp.Raw(`{"listChanged":true,"subscribe":true}`))
		d.Capabilities.Set("completions", mcp.Raw("{}"))
	}
	server := s.server(endpoint)
	if server == nil {
		return d
	}
	d.Instructions = server.Instructions
	d.Info = mcp.AsObject(mcp.Raw(server.Info))
	own := mcp.AsObject(mcp.Raw(server.Capabilities))
	subscribe := own.Object("resources").Flag("subscribe")
	for _, relayed := range []mcp.Member{
		{Name: "prompts", Value: listChanged},
		{Name: "resources", Value: mcp.Encode(map[string]bool{"listChanged": true, "subscribe": subscribe})},
		{Name: "completions", Value: mcp.Raw("{}")},
		{Name: "logging", Value: mcp.Raw("{}")},
	} {
		if own.Object(relayed.Name) != nil {
			d.Capabilities = append(d.Capabilities, relayed)
		}
	}
	return d
}

// CheckMethod refuses prompts, resources and the like at an endpoint where the caller has only tools.
func (s Set) CheckMethod(endpoint Endpoint, method string) *mcp.Error {
	switch {
	case endpoint.Path != "":
		return mcp.Errorf(mcp.CodeMethodNotFound, "This endpoint has no method %.100q. It serves tools only.", method)
	case !s.Unnarrowed(endpoint.Node) || !endpoint.IsFleet() && s.server(endpoint) == nil:
		return mcp.Errorf(mcp.CodeMethodNotFound,
			"This endpoint has no method %.100q for a credential that is narrowed to some tools, or to reading.",
			method)
	}
	return nil
}
