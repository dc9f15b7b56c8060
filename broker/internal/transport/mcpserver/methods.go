package mcpserver

import (
	"context"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// answer confines a panic to its own message.
func (s *Server) answer(ctx context.Context, x *exchange, out *reply) (answer mcp.Message) {
	defer func() {
		if value := recover(); value != nil {
			answer = mcp.Message{ID: x.ID, Error: rpcError(mcp.CodeInternal, fault.Panicked(ctx, value))}
		}
	}()
	result, err := s.dispatch(ctx, x, out)
	if err != nil {
		return mcp.Message{ID: x.ID, Error: err}
	}
	if x.modern() {
		meta := result.Object("_meta")
		meta.Set(mcp.MetaServerInfo, s.serverInfo)
		result.Set("_meta", meta.JSON())
		if result.Text("resultType") != mcp.InputRequired {
			result.Set("resultType", mcp.Raw(`"complete"`))
		}
	}
	return mcp.Message{ID: x.ID, Result: result.JSON()}
}

func (s *Server) dispatch(ctx context.Context, x *exchange, out *reply) (mcp.Object, *mcp.Error) {
	switch {
	case x.Method == mcp.CallTool || mcp.IsRelayed(x.Method):
		return s.relay(ctx, x, out)
	case x.Method == "tools/list":
		return s.listTools(ctx, x)
	case x.modern() && x.Method == "server/discover":
		return markPrivate(s.handshakeResult(x, "supportedVersions", mcp.Encode(allVersions))), nil
	case x.modern() && x.Method == mcp.Listen:
		return s.listen(ctx, x, out)
	case x.modern(): // the remaining methods are the legacy era's
	case x.Method == "initialize":
		return append(s.handshakeResult(x, "protocolVersion", mcp.Quote(x.version)),
			mcp.Member{Name: "serverInfo", Value: s.serverInfo}), nil
	case x.Method == "ping":
		return nil, nil
	case x.Method == "logging/setLevel" || x.Method == "resources/subscribe" || x.Method == "resources/unsubscribe":
		return nil, s.setPreference(ctx, x)
	}
	return nil, mcp.Errorf(mcp.CodeMethodNotFound, "This endpoint has no method %.100q.", x.Method)
}

func (s *Server) handshakeResult(x *exchange, versionField string, version mcp.Raw) mcp.Object {
	description := s.tools(x.caller).Describe(s.endpoint)
	result := mcp.Object{{Name: versionField, Value: version}}
	result.Set("capabilities", description.Capabilities.JSON())
	if description.Instructions != "" {
		result.Set("instructions", mcp.Quote(description.Instructions))
	}
	return result
}

func (s *Server) listTools(ctx context.Context, x *exchange) (mcp.Object, *mcp.Error) {
	if cursor := x.params.Get("cursor"); !mcp.Absent(cursor) && string(cursor) != `""` {
		return nil, mcp.Errorf(mcp.CodeInvalidParams, "The tool list has one page, so no cursor is valid.")
	}
	list := s.tools(x.caller).List(s.endpoint)
	if err := s.opts.Calls.ReserveResult(ctx, x.caller, &x.resultMemory, int64(len(list.Tools))); err != nil {
		return nil, internalError(ctx, err)
	}
	if x.modern() {
		return markPrivate(mcp.Object{{Name: "tools", Value: list.Tools}}), nil
	}
	x.session.Listed.Store(list.Digest)
	return mcp.Object{{Name: "tools", Value: list.LegacyTools}}, nil
}
