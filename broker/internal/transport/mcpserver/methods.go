package mcpserver

import (
	"context"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// answer confines a panic to its own message.
func (g *Server) answer(ctx context.Context, x *exchange, out *reply) (answer mcp.Message) {
	defer func() {
		if value := recover(); value != nil {
			answer = mcp.Message{ID: x.ID, Error: rpcError(mcp.CodeInternal, fault.Panicked(ctx, value))}
		}
	}()
	result, err := g.dispatch(ctx, x, out)
	if err != nil {
		return mcp.Message{ID: x.ID, Error: err}
	}
	if x.modern() {
		meta := result.Object("_meta")
		meta.Set(mcp.MetaServerInfo, g.serverInfo)
		result.Set("_meta", meta.JSON())
		if result.Text("resultType") != mcp.InputRequired {
			result.Set("resultType", mcp.Raw(`"complete"`))
		}
	}
	return mcp.Message{ID: x.ID, Result: result.JSON()}
}

func (g *Server) dispatch(ctx context.Context, x *exchange, out *reply) (mcp.Object, *mcp.Error) {
	switch {
	case x.Method == mcp.CallTool || mcp.IsRelayed(x.Method):
		return g.relay(ctx, x, out)
	case x.Method == "tools/list":
		return g.listTools(ctx, x)
	case x.modern():
		switch x.Method {
		case "server/discover":
			return uncached(g.introduction(x, "supportedVersions", mcp.Encode(allVersions))), nil
		case mcp.Listen:
			return g.listen(ctx, x, out)
		}
	case x.Method == "initialize":
		return append(g.introduction(x, "protocolVersion", mcp.Quote(x.version)),
			mcp.Member{Name: "serverInfo", Value: g.serverInfo}), nil
	case x.Method == "ping":
		return nil, nil
	case x.Method == "logging/setLevel" || x.Method == "resources/subscribe" || x.Method == "resources/unsubscribe":
		return nil, g.prefer(ctx, x)
	}
	return nil, mcp.Errorf(mcp.CodeMethodNotFound, "This endpoint has no method %.100q.", x.Method)
}

func (g *Server) introduction(x *exchange, versionField string, version mcp.Raw) mcp.Object {
	description := g.tools(x.caller).Describe(g.endpoint)
	result := mcp.Object{
		{Name: versionField, Value: version}, {Name: "capabilities", Value: description.Capabilities.JSON()},
	}
	if description.Instructions != "" {
		result.Set("instructions", mcp.Quote(description.Instructions))
	}
	return result
}

// presenting returns a server's own serverInfo, with our id in it, or else ours.
func (g *Server) presenting(own mcp.Object) mcp.Raw {
	if mcp.Kind(own.Get("name")) != '"' || mcp.Kind(own.Get("version")) != '"' {
		return g.serverInfo
	}
	own.Set(wire.BrokerIDField, mcp.Quote(g.opts.BrokerID))
	return own.JSON()
}

func (g *Server) listTools(ctx context.Context, x *exchange) (mcp.Object, *mcp.Error) {
	if cursor := x.params.Get("cursor"); !mcp.Absent(cursor) && string(cursor) != `""` {
		return nil, mcp.Errorf(mcp.CodeInvalidParams, "The tool list has one page, so no cursor is valid.")
	}
	view := g.tools(x.caller).List(g.endpoint)
	if err := g.opts.Calls.ReserveResult(ctx, x.caller, &x.room, int64(len(view.Tools))); err != nil {
		return nil, rpcError(mcp.CodeInternal, fault.Public(ctx, err))
	}
	if x.modern() {
		return uncached(mcp.Object{{Name: "tools", Value: view.Tools}}), nil
	}
	x.session.listed.Store(view.Digest)
	return mcp.Object{{Name: "tools", Value: view.LegacyTools}}, nil
}
