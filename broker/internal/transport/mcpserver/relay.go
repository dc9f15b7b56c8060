package mcpserver

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/routing/call"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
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
	client := job.Client{Tasks: s.taskPolicy(x), ProgressToken: x.progressToken()}
	request, refusal := s.requestOf(x, out, client)
	if refusal != nil {
		return nil, refusal
	}
	if !x.modern() {
		client.Session, client.RequestID = x.session.Tag, bytes.Clone(x.ID) // or the job would keep the whole request
	}
	if out.canStream && client.Tasks != job.TaskAtOnce {
		client.Listener = &x.stream
	}
	request.Job = s.opts.Calls.Jobs.New(x.caller, client)
	s.openCallStream(x, out, request.Job, client.RequestID, client.ProgressToken)
	if client.Tasks != job.NeverTask {
		return s.callAsTask(ctx, x, request)
	}
	if !x.modern() {
		// A legacy client cancels by a notification; a dropped connection is no cancel.
		request.Connection = ctx
		var done func()
		ctx, done = s.inFlight.track(ctx, x, s.opts.Cluster)
		defer done()
	}
	result, err := s.opts.Calls.Call(ctx, x.caller, request)
	x.cancelled = errors.Is(err, errCancelled)
	return x.answerOf(out.r.Context(), x.Method, result, err)
}

// answerOf turns the outcome of a request of this method into its answer.
func (x *exchange) answerOf(ctx context.Context, method string, result mcp.Object, err error) (mcp.Object, *mcp.Error) {
	if err == nil {
		return adaptResult(result, method, x.version), nil
	}
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		if x.modern() && refused.Code == mcp.CodeResourceNotFound {
			refused = &mcp.Error{Code: mcp.CodeInvalidParams, Message: refused.Message, Data: refused.Data}
		}
		return nil, refused
	}
	failure := fault.Public(ctx, err)
	switch {
	case failure.Code == fault.UnknownTool:
		return nil, rpcError(mcp.CodeInvalidParams, failure)
	case method != mcp.CallTool:
		return nil, rpcError(mcp.CodeInternal, failure)
	default: // As a result, the failure reaches the model, which can often mend it.
		meta := mcp.Member{Name: "_meta", Value: mcp.Encode(map[string]*fault.Error{metaError: failure})}
		return mcp.AsObject(mcp.ErrorResult(failure.Error(), meta)), nil
	}
}

// progressToken is nil if the client wants no progress. One that is as long as no id may be counts as none.
func (x *exchange) progressToken() mcp.Raw {
	if token := x.meta.Get("progressToken"); !mcp.Absent(token) && len(token) <= maxID {
		return bytes.Clone(token)
	}
	return nil
}

func (s *Server) requestOf(x *exchange, out *reply, client job.Client) (request call.Request, refusal *mcp.Error) {
	request = call.Request{Endpoint: s.endpoint, Client: wire.Client{Session: x.session.Tag}, ReadsLinks: true}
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
	} else if out.canStream || client.Tasks == job.TaskAtOnce {
		request.Client.Capabilities = x.session.Capabilities
	}
	request.Client.Tasks = client.Tasks == job.TaskIfLong
	// A task shows its progress when it is polled.
	request.WantProgress = out.canStream && client.ProgressToken != nil || client.Tasks != job.NeverTask
	if out.canStream {
		request.Client.LogLevel = s.logLevel(x)
		x.stream.logLevel = request.Client.LogLevel
	}
	request.Extra = x.forwarded()
	request.Memory = &x.resultMemory
	request.Inbound = call.Inbound{Header: out.r.Header, Version: x.version, ID: x.ID}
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

// relayable leaves out of a client's capabilities the tasks, which the broker serves itself.
func relayable(capabilities mcp.Object) mcp.Object {
	extensions := capabilities.Object("extensions")
	if extensions.Take(mcp.TasksExtension) != nil {
		capabilities.Set("extensions", extensions.JSON())
	}
	capabilities.Take("tasks")
	return capabilities
}

// forwarded returns the params that concern the server rather than this hop.
func (x *exchange) forwarded() mcp.Raw {
	if x.Method == mcp.CallTool {
		x.params = withoutMembers(x.params, "name", "arguments")
	}
	x.params = withoutMembers(x.params, "_meta", "task", "requestState", "inputResponses")
	x.meta = withoutMembers(x.meta, "progressToken", mcp.MetaVersion, mcp.MetaCapabilities, mcp.MetaClientInfo,
		mcp.MetaLogLevel, wire.MetaCopy) // the last would show the owner a false origin
	if len(x.meta) > 0 {
		x.params.Set("_meta", x.meta.JSON())
	}
	if len(x.params) == 0 {
		return nil
	}
	return x.params.JSON()
}

var separators = strings.NewReplacer("_", "", "-", "")

// withoutMembers removes members however they are spelt. Many decoders ignore letter case, and some separators: to them
// "Name" would choose another tool than the one that was authorized.
func withoutMembers(object mcp.Object, names ...string) mcp.Object {
	return slices.DeleteFunc(object, func(m mcp.Member) bool {
		bare := separators.Replace(m.Name)
		return slices.ContainsFunc(names, func(name string) bool {
			return strings.EqualFold(bare, strings.TrimPrefix(name, "_"))
		})
	})
}

func isAtLevel(message mcp.Object, level string) bool {
	return level != "" && mcp.Severity(message.Text("level")) >= mcp.Severity(level)
}

// markPrivate marks a modern result as the caller's own and, unless its server
// says otherwise, as one that can change at any time.
func markPrivate(result mcp.Object) mcp.Object {
	if mcp.Kind(result.Get("ttlMs")) != '0' {
		result.Set("ttlMs", mcp.Raw("0"))
	}
	result.Set("cacheScope", mcp.Raw(`"private"`))
	return result
}

// adaptResult adds what the client's revision demands, converts what it lacks, and changes nothing else.
func adaptResult(result mcp.Object, method, version string) mcp.Object {
	cacheable := method == mcp.ReadResource || strings.HasSuffix(method, "/list")
	switch {
	case version == mcp.Modern && cacheable && result.Get("resultType") == nil:
		return markPrivate(result)
	case version == mcp.Modern:
		return result
	case cacheable:
		result.Take("ttlMs")
		result.Take("cacheScope")
	default:
		adaptMessages(&result, version, asResourceOrText)
	}
	if data := result.Get("structuredContent"); data != nil && mcp.Kind(data) != '{' {
		result.Take("structuredContent")
		content := result.Array("content")
		startsWithData := len(content) > 0 && mcp.AsObject(content[0]).Text("text") == string(data)
		if !mcp.Absent(data) && !startsWithData {
			result.Set("content", mcp.Array(append(content, mcp.TextBlock(string(data)))))
		}
	}
	adaptContent(&result, version)
	return result
}
