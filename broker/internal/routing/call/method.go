package call

import (
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/routing/directory"
	"github.com/nexusd/nexusd/internal/mcp"
)

// resolveMethod picks the target of a request about prompts or resources.
func (p *Pipeline) resolveMethod(c *state) target {
	params := mcp.AsObject(c.Extra)
	switch {
	case !c.Endpoint.IsFleet():
		return p.resolveAtServer(c, params)
	case mcp.IsList(c.Method):
		return listTarget{}
	case c.Method == mcp.ReadResource:
		return p.resolveResource(c, params)
	case c.Method == mcp.GetPrompt:
		return p.resolvePrompt(c, params)
	case params.Object("ref").Text("type") == "ref/prompt":
		return p.resolvePromptCompletion(c, params)
	case params.Object("ref").Text("type") == "ref/resource":
		return p.resolveTemplateCompletion(c, params)
	}
	return refuse(mcp.Errorf(mcp.CodeInvalidParams, `%s needs a "ref" to a prompt or a resource.`, mcp.Complete))
}

// resolveAtServer passes a request on as it is, unless it is about the links that a narrowed caller may read.
func (p *Pipeline) resolveAtServer(c *state, params mcp.Object) target {
	narrowed := !c.tools.Unnarrowed(c.Endpoint.Node)
	switch {
	case !directory.Find(c.Endpoint.Node, c.Endpoint.Server).Resources:
	case c.Method == mcp.ReadResource && (narrowed || c.isOwnLink(params.Text("uri"))):
		return p.resolveResource(c, params)
	case narrowed && (c.Method == mcp.ListResources || c.Method == mcp.ListTemplates):
		return fixedTarget{result: mcp.Object{{Name: directory.Member(c.Method), Value: mcp.Array(nil)}}}
	}
	return resolveServer(c)
}

// fixedTarget is a request whose answer resolve has found without a server.
type fixedTarget struct {
	result  mcp.Object
	refusal error
}

func refuse(err error) fixedTarget { return fixedTarget{refusal: err} }

func (t fixedTarget) authorize(*state) (Permit, error) { return permitAlways, t.refusal }

func (fixedTarget) approval(*state) (*approval.Call, error) { return nil, nil }

func (t fixedTarget) dispatch(*Pipeline, *state) (mcp.Object, error) { return t.result, nil }

// completion answers a completion/complete.
func completion(values []string) fixedTarget {
	const maxValues = 100 // as MCP says
	return fixedTarget{result: mcp.Object{{Name: "completion", Value: mcp.Encode(map[string]any{
		"values": append([]string{}, values[:min(len(values), maxValues)]...),
		"total":  len(values), "hasMore": len(values) > maxValues,
	})}}}
}

// route addresses the call to a server, with params that are in that server's terms. Of the client's own it keeps
// only _meta: a server that ignores letter case could take a "URI" for the "uri" that was authorized.
func (c *state) route(server directory.Server, params ...mcp.Member) nodeTarget {
	if meta := mcp.AsObject(c.Extra).Get("_meta"); meta != nil {
		params = append(params, mcp.Member{Name: "_meta", Value: meta})
	}
	c.setNode(server.Node)
	c.record.Subject = server.Name
	c.Extra = mcp.Object(params).JSON()
	return nodeTarget{atServer: true, server: server.Name}
}
