package agentdock

import (
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// A read is answered from what the node has at hand. A change may have to start a server.
const readTimeout, changeTimeout = 8 * time.Second, time.Minute

// Call implements fleet.Link. The node is presented as an MCP server whose resources are its views.
func (p *peer) Call(ctx context.Context, call wire.Call, caller fleet.Caller) (mcp.Raw, error) {
	switch params := mcp.AsObject(call.Extra); call.Method {
	case "":
		arguments := mcp.Object{{Name: "tool", Value: mcp.Quote(call.Tool)}, {Name: "arguments", Value: call.Arguments}}
		trace := slices.DeleteFunc(params.Object("_meta"), func(m mcp.Member) bool {
			return m.Name != "traceparent" && m.Name != "tracestate" || mcp.Kind(m.Value) != '"'
		})
		return p.invoke(ctx, &request{
			credential: call.Credential, operation: callTool, arguments: arguments.JSON(), trace: trace, caller: caller,
		})
	case mcp.ReadResource:
		return p.readView(ctx, call.Credential, params.Text("uri"), caller)
	case mcp.ListResources, mcp.ListTemplates:
		return catalog.ListViews(call.Method, p.node.Offer().Views), nil
	case mcp.Listen:
		return nil, p.listen(ctx, caller)
	}
	return nil, mcp.Errorf(mcp.CodeMethodNotFound, "An AgentDock has no method %.100q.", call.Method)
}

// listen has nothing to tell but the link's end, after which the views may be others.
func (p *peer) listen(ctx context.Context, caller fleet.Caller) error {
	c, err := p.link()
	if err != nil {
		return err
	}
	if caller.Notify != nil {
		caller.Notify(mcp.Acknowledged, mcp.Raw("{}"))
	}
	select {
	case <-c.ctx.Done():
		return p.offline()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// readView replaces the node's _meta, so that its page may load nothing from anywhere.
func (p *peer) readView(ctx context.Context, credential, uri string, caller fleet.Caller) (mcp.Raw, error) {
	views := p.node.Offer().Views
	at := slices.IndexFunc(views, func(view wire.View) bool { return view.URI == uri })
	if at < 0 {
		return nil, catalog.ErrNoView(uri)
	}
	result, err := p.invoke(ctx, &request{
		credential: credential, operation: readResource, arguments: mcp.Encode(map[string]string{"uri": uri}),
		timeout: readTimeout, caller: caller,
	})
	if err != nil {
		return nil, err
	}
	for _, raw := range mcp.AsObject(result).Array("contents") {
		if content := mcp.AsObject(raw); content.Text("uri") == uri && content.Text("mimeType") == views[at].MIMEType && content.Text("text") != "" {
			ui := map[string]any{
				"csp": mcp.Raw(`{"connectDomains":[],"resourceDomains":[]}`), "prefersBorder": true,
				"domain": p.hub.PublicURL,
			}
			return mcp.Encode(map[string][]map[string]any{
				"contents": {
					{
						"uri": uri, "mimeType": views[at].MIMEType, "text": content.Get("text"),
						"_meta": map[string]any{"ui": ui},
					},
				},
			}), nil
		}
	}
	return nil, fault.New(fault.InvalidResult, "The node did not answer with the view that it had announced.")
}

// Request implements fleet.Link. The node takes a path literally, and its query apart.
func (p *peer) Request(ctx context.Context, credential, method, target string, body mcp.Raw) (mcp.Raw, error) {
	parsed, err := url.ParseRequestURI(target)
	if err != nil {
		return nil, fault.New(fault.InvalidArgument, "A node request needs a path, with an optional query.")
	}
	if mcp.Absent(body) {
		body = nil
	} else if !json.Valid(body) {
		return nil, fault.New(fault.InvalidArgument, "The body of a node request must be JSON.")
	}
	r := &request{credential: credential, operation: requestRuntime, timeout: changeTimeout,
		arguments: mcp.Encode(struct {
			Method string     `json:"method"`
			Path   string     `json:"path"`
			Query  url.Values `json:"query,omitempty"`
			Body   mcp.Raw    `json:"body,omitempty"`
		}{method, parsed.Path, parsed.Query(), body})}
	if method != http.MethodGet {
		return p.invoke(ctx, r)
	}
	r.timeout = readTimeout
	answer, err := p.invoke(ctx, r)
	if fault.Is(err, fault.OutcomeUnknown) {
		err = fault.New(fault.Unavailable, "The node %q did not answer. Try again.", p.node.Record().Name)
	}
	return answer, err
}
