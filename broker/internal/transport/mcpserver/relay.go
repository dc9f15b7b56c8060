package mcpserver

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// metaError is the key of _meta under which a failed result carries our fault.
	metaError = "nexusd/error"
	// defaultLogLevel is for a legacy client that has named none.
	defaultLogLevel = "info"
)

// relay serves a tool call, or another request that goes to a server.
func (s *Server) relay(ctx context.Context, x *exchange, out *reply) (mcp.Object, *mcp.Error) {
	request, refusal := s.requestOf(x, out)
	if refusal != nil {
		return nil, refusal
	}
	if !x.modern() {
		// A legacy client cancels by a notification; a dropped connection is no cancel.
		request.Connection = ctx
		var done func()
		ctx, done = s.inFlight.track(ctx, x)
		defer done()
	}

	result, err := s.opts.Calls.Call(ctx, x.caller, request)
	if err == nil {
		return adaptResult(result, x.Method, x.version), nil
	}
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		if x.modern() && refused.Code == mcp.CodeResourceNotFound {
			refused = &mcp.Error{Code: mcp.CodeInvalidParams, Message: refused.Message, Data: refused.Data}
		}
		return nil, refused
	}
	x.cancelled = errors.Is(err, errCancelled)
	failure := fault.Public(out.r.Context(), err)
	switch {
	case failure.Code == fault.UnknownTool:
		return nil, rpcError(mcp.CodeInvalidParams, failure)
	case x.Method != mcp.CallTool:
		return nil, rpcError(mcp.CodeInternal, failure)
	default: // As a result, the failure reaches the model, which can often mend it.
		meta := mcp.Member{Name: "_meta", Value: mcp.Encode(map[string]*fault.Error{metaError: failure})}
		return mcp.AsObject(mcp.ErrorResult(failure.Error(), meta)), nil
	}
}

func (s *Server) requestOf(x *exchange, out *reply) (request call.Request, refusal *mcp.Error) {
	request = call.Request{Endpoint: s.endpoint, Client: wire.Client{Session: x.session.Tag}}
	if x.Method == mcp.CallTool {
		request.Tool = x.params.Text("name")
		request.Arguments = x.params.Get("arguments")
		if request.Tool == "" {
			return request, mcp.Errorf(mcp.CodeInvalidParams, `tools/call needs the "name" of a tool.`)
		}
	} else {
		request.Method = x.Method
	}
	if x.modern() {
		// Whatever routes by a header must not act on another value than the server does.
		for _, param := range s.tools(x.caller).ParamHeaders(s.endpoint, request.Tool) {
			text, wanted := param.Value(request.Arguments)
			sent := out.r.Header.Values(param.Name)
			if wanted != (len(sent) > 0) || wanted && mcp.DecodeHeader(sent[0]) != text {
				return request, headerMismatch(param.Name)
			}
		}
		request.Questions = call.Questions{
			AsResults: true, State: x.params.Get("requestState"), Responses: x.params.Get("inputResponses"),
		}
		if declared := relayable(x.meta.Object(mcp.MetaCapabilities)); len(declared) > 0 {
			request.Client.Capabilities = declared.JSON()
		}
	} else if x.session.Capabilities != nil && out.canStream {
		request.Client.Capabilities = x.session.Capabilities
		request.Questions.Ask = func(ctx context.Context, method string, params mcp.Raw) (mcp.Raw, *mcp.Error) {
			return s.inFlight.ask(ctx, x, out, method, params)
		}
	}
	if out.canStream {
		token := x.meta.Get("progressToken")
		request.WantProgress = !mcp.Absent(token)
		request.Client.LogLevel = s.logLevel(x)
		if request.WantProgress || request.Client.LogLevel != "" {
			request.Notify = newNotifier(out, token, request.Client.LogLevel)
		}
	}
	request.Extra = x.forwarded()
	request.Memory = &x.resultMemory
	return request, nil
}

// logLevel is empty if the client gets no log messages with this request.
func (s *Server) logLevel(x *exchange) string {
	switch {
	case s.endpoint.Node == nil || s.tools(x.caller).Describe(s.endpoint).Capabilities.Get("logging") == nil:
	case !x.modern():
		return cmp.Or(s.preferences.Get(x.session.Key(s.endpoint.ID())).LogLevel, defaultLogLevel)
	case mcp.Severity(x.meta.Text(mcp.MetaLogLevel)) > 0:
		return x.meta.Text(mcp.MetaLogLevel)
	}
	return ""
}

// relayable leaves out of a client's capabilities the tasks, which we do not relay.
func relayable(capabilities mcp.Object) mcp.Object {
	extensions := capabilities.Object("extensions")
	if extensions.Take("io.modelcontextprotocol/tasks") != nil {
		capabilities.Set("extensions", extensions.JSON())
	}
	capabilities.Take("tasks")
	return capabilities
}

// forwarded returns the params that concern the server rather than this
// hop. We offer no tasks, so a call that asks for one is a plain call.
func (x *exchange) forwarded() mcp.Raw {
	if x.Method == mcp.CallTool {
		x.params = withoutMembers(x.params, "name", "arguments")
	}
	x.params = withoutMembers(x.params, "_meta", "task", "requestState", "inputResponses")
	x.meta = withoutMembers(x.meta, "progressToken", mcp.MetaVersion, mcp.MetaCapabilities, mcp.MetaClientInfo,
		mcp.MetaLogLevel)
	if len(x.meta) > 0 {
		x.params.Set("_meta", x.meta.JSON())
	}
	if len(x.params) == 0 {
		return nil
	}
	return x.params.JSON()
}

var separators = strings.NewReplacer("_", "", "-", "")

// withoutMembers removes members however they are spelt. Many decoders ignore letter
// case, and some separators: to them "Name" would choose another tool than the
// one that was authorized.
func withoutMembers(object mcp.Object, names ...string) mcp.Object {
	return slices.DeleteFunc(object, func(m mcp.Member) bool {
		bare := separators.Replace(m.Name)
		return slices.ContainsFunc(names, func(name string) bool {
			return strings.EqualFold(bare, strings.TrimPrefix(name, "_"))
		})
	})
}
