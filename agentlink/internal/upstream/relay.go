package upstream

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// relay makes one round of a client's request, and returns a result that belongs to no revision.
func (s *session) relay(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	// A client that named a task could have its messages taken for another credential's.
	params := withoutMeta(mcp.AsObject(call.Extra), mcp.MetaRelatedTask)
	r := request{version: s.version, method: cmp.Or(call.Method, mcp.CallTool), params: params}
	if call.Method == "" {
		r.params = append(mcp.Object{
			{Name: "name", Value: mcp.Quote(call.Tool)}, {Name: "arguments", Value: call.Arguments},
		}, r.params...)
	}
	r.client = &client{
		Client: call.Client, wantsProgress: call.WantProgress, notify: notify, mayAsk: mcp.NameParam(r.method) != "",
	}
	state := r.params.Text("requestState")
	isParked := strings.HasPrefix(state, wire.ParkedPrefix)
	switch {
	case call.IsSharedList(): // like a listing of tools, it serves no credential
		r.client = nil
		return s.request(ctx, r)
	case r.method == wire.Abandon && r.params.Get("requestState") == nil:
		s.abandonAll(call.Credential)
		return mcp.Raw("{}"), nil
	case r.method == wire.Abandon:
		s.abandon(state)
		return mcp.Raw("{}"), nil
	case r.method == mcp.Listen && isParked:
		return mcp.Raw("{}"), s.awaitStale(ctx, state)
	case r.method == mcp.Listen:
		s.lowerLogLevel(call.LogLevel)
		return nil, s.watch(ctx, call.Client, r.params.Array("uris"), notify)
	case isParked:
		return markInputRequired(s.resume(ctx, state, r.params.Object("inputResponses"), notify))
	}
	for _, response := range r.params.Object("inputResponses") {
		// a question in a result cannot be refused
		if refusal := mcp.AsObject(response.Value).Get(wire.Refusal); refusal != nil {
			return nil, errRefusedQuestion(mcp.ParseError(refusal))
		}
	}
	if s.version == mcp.Modern {
		return s.relayModern(ctx, r)
	}
	s.lowerLogLevel(call.LogLevel)
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	asTask := r.method == mcp.CallTool && s.isTaskOnly(call.Tool)
	if asTask || r.client.mayAsk && len(call.Capabilities) > len("{}") {
		return markInputRequired(s.callInteractive(ctx, r, asTask))
	}
	return markInputRequired(s.request(ctx, r))
}

func errRefusedQuestion(refusal *mcp.Error) error {
	return fault.New(fault.Cancelled, "The client did not answer the server's question: %.300s", refusal.Message)
}

// markInputRequired marks a legacy result that holds questions, as a server written for both eras may give.
func markInputRequired(raw mcp.Raw, err error) (mcp.Raw, error) {
	if !bytes.Contains(raw, []byte(`"inputRequests"`)) {
		return raw, err
	}
	result := mcp.AsObject(raw)
	if len(result.Object("inputRequests")) == 0 {
		return raw, err
	}
	result.Set("resultType", mcp.Quote(mcp.InputRequired))
	return result.JSON(), err
}

func (s *session) relayModern(ctx context.Context, r request) (mcp.Raw, error) {
	r.header = s.nameHeaders(r)
	raw, err := s.requestAllowingTask(ctx, r)
	if refusal, ok := errors.AsType[*mcp.Error](err); ok && r.method == mcp.ReadResource &&
		refusal.Code == mcp.CodeInvalidParams && mcp.AsObject(refusal.Data).Get("uri") != nil {
		return nil, &mcp.Error{Code: mcp.CodeResourceNotFound, Message: refusal.Message, Data: refusal.Data}
	}
	result := mcp.AsObject(raw)
	if result == nil {
		return raw, err // the broker names what is wrong with a result
	}
	switch kind := result.Text("resultType"); {
	case kind == mcp.TaskResultType:
		return s.followModernTask(ctx, *r.client, parseTask(result))
	case kind != mcp.InputRequired:
		result.Take("resultType")
	}
	return withoutMeta(result, mcp.MetaServerInfo).JSON(), nil
}

func withoutMeta(object mcp.Object, key string) mcp.Object {
	meta := object.Object("_meta")
	if meta.Take(key) == nil {
		return object
	}
	object.Set("_meta", meta.JSON())
	if len(meta) == 0 {
		object.Take("_meta")
	}
	return object
}

func (s *session) nameHeaders(r request) http.Header {
	if s.http == nil || !r.client.mayAsk {
		return nil
	}
	header := make(http.Header, 8)
	name := r.params.Text(mcp.NameParam(r.method))
	header.Set(mcp.HeaderName, mcp.EncodeHeader(name))
	for _, param := range s.tools.Load().headers[name] {
		if text, ok := param.Value(r.params.Get("arguments")); ok {
			header.Set(param.Name, mcp.EncodeHeader(text))
		}
	}
	return header
}

// lowerLogLevel has a legacy server, whose one level serves all clients, say as much as any has asked for.
func (s *session) lowerLogLevel(level string) {
	if level == "" || s.version == mcp.Modern || s.capabilities.Get("logging") == nil {
		return
	}
	s.logLevelMu.Lock()
	defer s.logLevelMu.Unlock()
	if s.logLevel != "" && mcp.Severity(s.logLevel) <= mcp.Severity(level) {
		return
	}
	// Not the caller's context: by cancelling, one could make the others wait here again and again.
	limited, cancel := context.WithTimeout(s.ctx, noticeTimeout)
	defer cancel()
	// A server that refuses, or does not answer, is not asked again; its call goes on.
	_, _ = s.ownRequest(limited, "logging/setLevel", mcp.Object{{Name: "level", Value: mcp.Quote(level)}})
	s.logLevel = level
}
