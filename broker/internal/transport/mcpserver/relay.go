package mcpserver

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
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
	} else if x.session.Capabilities != nil && out.canStream {
		request.Client.Capabilities = x.session.Capabilities
		request.Questions.Ask = func(ctx context.Context, method string, params mcp.Raw) (mcp.Raw, *mcp.Error) {
			return s.inFlight.ask(ctx, x, out, method, adaptQuestion(params, x.version))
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

// newNotifier returns a function that sends a call's progress, under the client's own token,
// and its log messages. It drops progress that is malformed or does not rise, as MCP demands.
func newNotifier(out *reply, token mcp.Raw, logLevel string) wire.Notify {
	last := math.Inf(-1)
	return func(method string, raw mcp.Raw) {
		params := mcp.AsObject(raw)
		progress, err := strconv.ParseFloat(string(params.Get("progress")), 64)
		switch {
		case method == mcp.Progress && !mcp.Absent(token) && err == nil && progress > last:
			last = progress
			params.Set("progressToken", token)
		case method != mcp.LogMessage || !isAtLevel(params, logLevel):
			return
		}
		out.notifyOf(method, params)
	}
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

var errCancelled = fault.New(fault.Cancelled, "The client cancelled the call.")

// inFlight joins a legacy client's separate POSTs: a cancel to its call, and an answer to its question.
type inFlight struct {
	mu        sync.Mutex
	calls     map[messageKey][]*authn.Binding
	questions map[messageKey]chan mcp.Message
}

type messageKey struct{ caller, session, id string }

func (x *exchange) keyFor(id mcp.Raw) messageKey {
	return messageKey{x.caller.ID, x.session.ID, string(id)}
}

func (r *inFlight) endSession(id string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for key, calls := range r.calls {
		if key.session == id {
			for _, call := range calls {
				call.Cancel(errCancelled)
			}
		}
	}
}

// track returns a context that outlasts the request's, and that the client's cancel ends, until done is called.
func (r *inFlight) track(request context.Context, x *exchange) (_ context.Context, done func()) {
	key := x.keyFor(x.ID)
	call := x.caller.NewBinding(context.WithoutCancel(request))
	r.mu.Lock()
	defer r.mu.Unlock()
	r.calls[key] = append(r.calls[key], call)
	return call, func() {
		call.Release()
		r.mu.Lock()
		defer r.mu.Unlock()
		r.calls[key] = slices.DeleteFunc(r.calls[key], func(other *authn.Binding) bool { return other == call })
		if len(r.calls[key]) == 0 {
			delete(r.calls, key)
		}
	}
}

// ask sends a question on the response of the call that caused it.
func (r *inFlight) ask(
	ctx context.Context, x *exchange, out *reply, method string, params mcp.Raw,
) (mcp.Raw, *mcp.Error) {
	id := mcp.Quote("nexusd-" + rand.Text())
	answer := make(chan mcp.Message, 1)
	r.mu.Lock()
	r.questions[x.keyFor(id)] = answer
	r.mu.Unlock()
	defer r.takeQuestion(x.keyFor(id))
	out.notify(mcp.Message{ID: id, Method: method, Params: params})
	select {
	case got := <-answer:
		if got.Error == nil && mcp.Kind(got.Result) != '{' {
			got.Error = mcp.Errorf(mcp.CodeInternal, "The client's answer is not an object.")
		}
		return got.Result, got.Error
	case <-time.After(wire.QuestionTimeout):
	case <-out.r.Context().Done():
	case <-ctx.Done():
	}
	out.notifyOf(mcp.Cancelled, mcp.Object{{Name: "requestId", Value: id}})
	return nil, mcp.Errorf(mcp.CodeInternal, "The client has left, or did not answer in time.")
}

func (r *inFlight) takeQuestion(key messageKey) chan mcp.Message {
	r.mu.Lock()
	defer r.mu.Unlock()
	answer := r.questions[key]
	delete(r.questions, key)
	return answer
}

// receive takes a legacy client's notification or response.
func (r *inFlight) receive(x *exchange) {
	switch {
	case x.modern():
	case x.Method == mcp.Cancelled:
		r.mu.Lock()
		defer r.mu.Unlock()
		// Some clients have several calls under one id. Stopping the wrong one is worse than stopping none.
		if calls := r.calls[x.keyFor(x.params.Get("requestId"))]; len(calls) == 1 {
			calls[0].Cancel(errCancelled)
		}
	case x.Method == "":
		if answer := r.takeQuestion(x.keyFor(x.ID)); answer != nil {
			answer <- x.Message
		}
	}
}
