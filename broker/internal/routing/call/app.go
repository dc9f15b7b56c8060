package call

import (
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxAppTries is how many nodes one read asks.
const maxAppTries = 3

// appTarget is the resources of /mcp: the MCP Apps, which are pages in which a client shows a tool's result.
type appTarget struct{}

// authorize has nothing to refuse, because the caller's list holds only the apps of tools that it may use.
func (appTarget) authorize(*state) (Permit, error) { return permitAlways, nil }

func (appTarget) approval(*state) (*approval.Call, error) { return nil, nil }

func (appTarget) dispatch(p *Pipeline, c *state) (result mcp.Object, err error) {
	list := c.tools.List(toolset.Endpoint{})
	if c.Method != mcp.ReadResource {
		return mcp.AsObject(catalog.ListViews(c.Method, list.Apps)), nil
	}
	uri := mcp.AsObject(c.Extra).Text("uri")
	if list.AppServers[uri] == nil {
		return nil, catalog.ErrNoView(uri)
	}
	servers := slices.DeleteFunc(slices.Clone(list.AppServers[uri]), func(server toolset.Endpoint) bool {
		return !server.Node.Link.Status().Online
	})
	// A node cannot change when it was paired, so a new node cannot replace another's page.
	slices.SortStableFunc(servers, func(a, b toolset.Endpoint) int {
		return a.Node.Record().PairedAt.Compare(b.Node.Record().PairedAt)
	})
	err = fault.New(fault.NodeOffline, "Every node that has this page is offline.")
	for _, server := range servers[:min(len(servers), maxAppTries)] {
		c.setNode(server.Node)
		if result, err = p.readApp(c, server, uri); err == nil || c.ctx.Err() != nil {
			break
		}
	}
	return result, err
}

// readApp asks one server, and passes on none of the client's notices or questions.
func (p *Pipeline) readApp(c *state, server toolset.Endpoint, uri string) (mcp.Object, error) {
	offered := server.Node.Offer().Tools
	ctx, release := c.caller.BindWhile(c.ctx, func() bool {
		return slices.ContainsFunc(offered, func(tool catalog.Tool) bool {
			return tool.View == uri && c.tools.InScope(server.Node, &tool)
		})
	})
	defer release()
	read := &state{Request: Request{Caller: fleet.Caller{Memory: c.Memory}}, ctx: ctx, caller: c.caller, node: c.node}
	result, err := p.callNode(read, wire.Call{Server: server.Server, Method: c.Method, Extra: c.Extra})
	c.record.ResultBytes += read.record.ResultBytes
	return result, err
}
