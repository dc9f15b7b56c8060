package call

import (
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/directory"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxAppTries is how many nodes one read asks.
const maxAppTries = 3

// appTarget is the reading of an MCP App on /mcp: a page in which a client shows a tool's result. It keeps the URI that
// the tool's definition has.
type appTarget struct{}

// appServers returns the servers that have a page for a tool that the caller may use there.
func appServers(tools toolset.Set, uri string) []toolset.Endpoint {
	servers := slices.Clone(tools.List(toolset.Endpoint{}).AppServers[uri])
	if len(servers) > 0 || !hasScheme(uri, "ui") || !tools.Unnarrowed(nil) {
		return servers
	}
	// An attached server announces no pages. They are among its resources.
	for _, node := range tools.Nodes() {
		for tool := range tools.Tools(node) {
			if tool.View == uri && tools.Unnarrowed(node) && directory.Find(node, tool.Server).Resources {
				servers = append(servers, toolset.Endpoint{Node: node, Server: tool.Server})
				break
			}
		}
	}
	return servers
}

// authorize has nothing to refuse, because appServers finds only the apps of tools that the caller may use.
func (appTarget) authorize(*state) (Permit, error) { return permitAlways, nil }

func (appTarget) approval(*state) (*approval.Call, error) { return nil, nil }

func (appTarget) dispatch(p *Pipeline, c *state) (result mcp.Object, err error) {
	uri := mcp.AsObject(c.Extra).Text("uri")
	servers := slices.DeleteFunc(appServers(c.tools, uri), func(server toolset.Endpoint) bool {
		return !server.Node.Link.Status().Online
	})
	// A node cannot change when it was paired, so a new node cannot replace another's page.
	slices.SortStableFunc(servers, func(a, b toolset.Endpoint) int {
		return a.Node.Record().PairedAt.Compare(b.Node.Record().PairedAt)
	})
	err = fault.New(fault.NodeOffline, "Every node that has this page is offline.")
	for _, server := range servers[:min(len(servers), maxAppTries)] {
		c.setNode(server.Node)
		c.record.Subject, c.demands = server.Server, nil
		if err := p.guard(c); err != nil { // the stages could not, since they did not know the node
			return nil, err
		}
		if err := p.approve(c); err != nil {
			return nil, err
		}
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
	silent := p.Jobs.New(c.caller, job.Client{})
	read := &state{Request: Request{Job: silent, Memory: c.Memory}, ctx: ctx, caller: c.caller, node: c.node}
	read.row, read.span = silent.First(), c.span
	params := mcp.Object{{Name: "uri", Value: mcp.Quote(uri)}}
	result, err := p.callNode(read, wire.Call{Server: server.Server, Method: c.Method, Extra: params.JSON()})
	c.record.ResultBytes += read.record.ResultBytes
	return result, err
}
