package gateway

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/broker/internal/tools"
)

// MetaError is the key of _meta under which a failed result carries our fault.
const MetaError = "nexusd/error"

var capabilities = mcp.Raw(`{"tools":{}}`)

func (g *Gateway) notice(x *exchange) {
	if x.Method == "notifications/cancelled" && !x.modern() {
		g.sessions.cancel(x.keyFor(x.params.Get("requestId")))
	}
}

func (g *Gateway) answer(ctx context.Context, x *exchange, out *reply) mcp.Message {
	result, err := g.dispatch(ctx, x, out)
	if err != nil {
		return mcp.Message{ID: x.ID, Error: err}
	}
	if x.modern() {
		meta := result.Object("_meta")
		meta.Set(mcp.MetaServerInfo, g.serverInfo)
		result.Set("_meta", meta.JSON())
		result.Set("resultType", mcp.Raw(`"complete"`))
	}
	return mcp.Message{ID: x.ID, Result: result.JSON()}
}

func (g *Gateway) dispatch(ctx context.Context, x *exchange, out *reply) (mcp.Object, *mcp.Error) {
	switch {
	case x.Method == "tools/call":
		return g.callTool(ctx, x, out)
	case x.Method == "tools/list":
		return g.listTools(x)
	case x.Method == "server/discover" && x.modern():
		return uncached(g.introduction("supportedVersions", mcp.Encode(allVersions))), nil
	case x.Method == "initialize" && !x.modern():
		return append(g.introduction("protocolVersion", mcp.Quote(x.version)), mcp.Member{Name: "serverInfo", Value: g.serverInfo}), nil
	case x.Method == "ping" && !x.modern():
		return nil, nil
	}
	return nil, mcp.Errorf(mcp.CodeMethodNotFound, "This endpoint has no method %.100q. It serves tools only.", x.Method)
}

func (g *Gateway) introduction(versionField string, version mcp.Raw) mcp.Object {
	result := mcp.Object{{Name: versionField, Value: version}, {Name: "capabilities", Value: capabilities}}
	if g.endpoint == "" {
		result.Set("instructions", mcp.Quote(tools.Instructions))
	}
	return result
}

// uncached marks a modern result as the caller's own, and as one that can change
// at any time.
func uncached(result mcp.Object) mcp.Object {
	result.Set("ttlMs", mcp.Raw("0"))
	result.Set("cacheScope", mcp.Raw(`"private"`))
	return result
}

func (g *Gateway) listTools(x *exchange) (mcp.Object, *mcp.Error) {
	if cursor := x.params.Get("cursor"); !mcp.Absent(cursor) && string(cursor) != `""` {
		return nil, mcp.Errorf(mcp.CodeInvalidParams, "The tool list has one page, so no cursor is valid.")
	}
	view := g.opts.Tools.View(x.caller, g.endpoint)
	if x.modern() {
		return uncached(mcp.Object{{Name: "tools", Value: view.Tools}}), nil
	}
	return mcp.Object{{Name: "tools", Value: view.LegacyTools}}, nil
}

func (g *Gateway) callTool(ctx context.Context, x *exchange, out *reply) (mcp.Object, *mcp.Error) {
	request := tools.Request{Endpoint: g.endpoint, Tool: mcp.Unquote(x.params.Take("name")), Arguments: x.params.Take("arguments")}
	if request.Tool == "" {
		return nil, mcp.Errorf(mcp.CodeInvalidParams, `tools/call needs the "name" of a tool.`)
	}
	if token := x.meta.Take("progressToken"); !mcp.Absent(token) && out.canStream() {
		request.Progress = progressSender(out, token)
	}
	request.Extra = x.forwarded()
	if !x.modern() {
		// A legacy client cancels by a notification; a dropped connection is no cancel.
		request.Connection = ctx
		var done func()
		ctx, done = g.sessions.track(x.keyFor(x.ID))
		defer done()
	}

	result, err := g.opts.Tools.Call(ctx, x.caller, request)
	if err == nil {
		return fitResult(result, x.version), nil
	}
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		return nil, refused
	}
	x.withdrawn = errors.Is(err, errWithdrawn)
	failure := fault.Public(err)
	if failure.Code == fault.UnknownTool {
		return nil, rpcError(mcp.CodeInvalidParams, failure)
	}
	// As a result, the failure reaches the model, which can often mend it.
	meta := mcp.Member{Name: "_meta", Value: mcp.Encode(map[string]*fault.Error{MetaError: failure})}
	return mcp.AsObject(mcp.ErrorResult(failure.Error(), meta)), nil
}

// forwarded returns the params that concern the tool's server rather than this
// hop. We offer no tasks, so a call that asks for one is a plain call.
func (x *exchange) forwarded() mcp.Raw {
	x.params = without(x.params, "name", "arguments", "_meta", "task")
	x.meta = without(x.meta, "progressToken", mcp.MetaVersion, mcp.MetaCapabilities, mcp.MetaClientInfo, mcp.MetaLogLevel)
	if len(x.meta) > 0 {
		x.params.Set("_meta", x.meta.JSON())
	}
	if len(x.params) == 0 {
		return nil
	}
	return x.params.JSON()
}

var separators = strings.NewReplacer("_", "", "-", "")

// without removes members however they are spelt. Many decoders ignore letter
// case, and some separators: to them "Name" would choose another tool than the
// one that was authorized.
func without(object mcp.Object, names ...string) mcp.Object {
	return slices.DeleteFunc(object, func(m mcp.Member) bool {
		bare := separators.Replace(m.Name)
		return slices.ContainsFunc(names, func(name string) bool { return strings.EqualFold(bare, strings.TrimPrefix(name, "_")) })
	})
}
