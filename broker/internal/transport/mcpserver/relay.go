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
)

const (
	// MetaError is the key of _meta under which a failed result carries our fault.
	MetaError = "nexusd/error"
	// defaultLogLevel is for a legacy client that has named none.
	defaultLogLevel = "info"
)

// relay serves a tool call, or another request that goes to a server.
func (g *Server) relay(ctx context.Context, x *exchange, out *reply) (mcp.Object, *mcp.Error) {
	request, refusal := g.requestOf(x, out)
	if refusal != nil {
		return nil, refusal
	}
	if !x.modern() {
		// A legacy client cancels by a notification; a dropped connection is no cancel.
		request.Connection = ctx
		var done func()
		ctx, done = g.running.track(ctx, x.caller, x.keyFor(x.ID))
		defer done()
	}

	result, err := g.opts.Calls.Call(ctx, x.caller, request)
	if err == nil {
		return fitResult(result, x.Method, x.version), nil
	}
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		return nil, fitError(refused, x.version)
	}
	x.withdrawn = errors.Is(err, errWithdrawn)
	switch failure := fault.Public(out.r.Context(), err); {
	case failure.Code == fault.UnknownTool:
		return nil, rpcError(mcp.CodeInvalidParams, failure)
	case x.Method != mcp.CallTool:
		return nil, rpcError(mcp.CodeInternal, failure)
	default: // As a result, the failure reaches the model, which can often mend it.
		meta := mcp.Member{Name: "_meta", Value: mcp.Encode(map[string]*fault.Error{MetaError: failure})}
		return mcp.AsObject(mcp.ErrorResult(failure.Error(), meta)), nil
	}
}

func (g *Server) requestOf(x *exchange, out *reply) (request call.Request, refusal *mcp.Error) {
	request.Endpoint = g.endpoint
	if x.Method != mcp.CallTool {
		request.Method = x.Method
	} else if request.Tool, request.Arguments = x.params.Text("name"), x.params.Get("arguments"); request.Tool == "" {
		return request, mcp.Errorf(mcp.CodeInvalidParams, `tools/call needs the "name" of a tool.`)
	}
	if x.modern() {
		if refusal := g.checkParamHeaders(x, out, request); refusal != nil {
			return request, refusal
		}
		request.Questions = call.Questions{
			AsResults: true, State: x.params.Get("requestState"), Responses: x.params.Get("inputResponses"),
		}
		if declared := relayable(x.meta.Object(mcp.MetaCapabilities)); len(declared) > 0 {
			request.Client.Capabilities = declared.JSON()
		}
	} else if request.Client.Session = x.session.tag; x.session.capabilities != nil && out.canStream() {
		request.Client.Capabilities = x.session.capabilities
		request.Questions.Ask = func(ctx context.Context, method string, params mcp.Raw) (mcp.Raw, *mcp.Error) {
			return g.running.ask(ctx, x, out, method, params)
		}
	}
	if token := x.meta.Get("progressToken"); out.canStream() {
		request.WantProgress, request.Client.LogLevel = !mcp.Absent(token), g.logLevel(x)
		if request.WantProgress || request.Client.LogLevel != "" {
			request.Notify = noticeSender(out, token, request.Client.LogLevel)
		}
	}
	request.Extra, request.Memory = x.forwarded(), &x.room
	return request, nil
}

// logLevel is empty if the client gets no log messages with this request.
func (g *Server) logLevel(x *exchange) string {
	if g.endpoint.Node == nil || g.tools(x.caller).Describe(g.endpoint).Capabilities.Get("logging") == nil {
		return ""
	}
	if !x.modern() {
		return cmp.Or(g.preferences.get(g.keyOf(x.session)).LogLevel, defaultLogLevel)
	}
	if level := x.meta.Text(mcp.MetaLogLevel); mcp.Severity(level) > 0 {
		return level
	}
	return ""
}

// checkParamHeaders keeps whatever routes by a header from acting on another value than the server does.
func (g *Server) checkParamHeaders(x *exchange, out *reply, request call.Request) *mcp.Error {
	for _, param := range g.tools(x.caller).ParamHeaders(g.endpoint, request.Tool) {
		text, wanted := param.Value(request.Arguments)
		if sent := out.r.Header.Values(param.Name); wanted != (len(sent) > 0) || wanted && mcp.DecodeHeader(sent[0]) != text {
			return headerMismatch(param.Name)
		}
	}
	return nil
}

// relayable leaves out of a client's capabilities the tasks, which we do not relay.
func relayable(capabilities mcp.Object) mcp.Object {
	if extensions := capabilities.Object("extensions"); extensions.Take("io.modelcontextprotocol/tasks") != nil {
		capabilities.Set("extensions", extensions.JSON())
	}
	capabilities.Take("tasks")
	return capabilities
}

// forwarded returns the params that concern the server rather than this
// hop. We offer no tasks, so a call that asks for one is a plain call.
func (x *exchange) forwarded() mcp.Raw {
	if x.Method == mcp.CallTool {
		x.params = without(x.params, "name", "arguments")
	}
	x.params = without(x.params, "_meta", "task", "requestState", "inputResponses")
	x.meta = without(x.meta, "progressToken", mcp.MetaVersion, mcp.MetaCapabilities, mcp.MetaClientInfo,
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

// without removes members however they are spelt. Many decoders ignore letter
// case, and some separators: to them "Name" would choose another tool than the
// one that was authorized.
func without(object mcp.Object, names ...string) mcp.Object {
	return slices.DeleteFunc(object, func(m mcp.Member) bool {
		bare := separators.Replace(m.Name)
		return slices.ContainsFunc(names, func(name string) bool {
			return strings.EqualFold(bare, strings.TrimPrefix(name, "_"))
		})
	})
}
