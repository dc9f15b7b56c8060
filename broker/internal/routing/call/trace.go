package call

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.41.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/tracecontext"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxAttribute bounds the texts that a client chooses.
const maxAttribute = 128

// spanText makes a client's text fit for a span. For one that is not UTF-8, the exporter would drop its whole batch.
func spanText(text string) string {
	return catalog.Clip(strings.ToValidUTF8(text, "\uFFFD"), maxAttribute)
}

// Inbound is what a trace needs of the HTTP request that brought a call.
type Inbound struct {
	Header http.Header
	// Version and ID are those of an MCP request.
	Version string
	ID      mcp.Raw
}

// span is a timed part of a call. It is nil if the broker exports no traces, and its methods then do nothing.
//
// A span gets names, ids and error codes. It never gets arguments, results or URIs, nor an error's text, which may
// quote them.
type span struct {
	trace.Span
	tracer trace.Tracer
	// prompt is for a call's span: the name that the client has asked for, which resolve replaces.
	prompt string
	// ran is for a link's span: when the call ran on the node.
	ran fleet.Interval
}

// startTrace starts the span of the whole call, by OpenTelemetry's conventions for MCP.
func (p *Pipeline) startTrace(c *state) {
	if p.Tracer == nil {
		return
	}
	kind := trace.SpanKindServer
	if c.Via != "" || c.work != nil {
		kind = trace.SpanKindInternal
	}
	parent, links := c.traceParent()
	_, started := p.Tracer.Start(trace.ContextWithSpanContext(context.Background(), parent), c.methodName(),
		trace.WithSpanKind(kind), trace.WithLinks(links...), trace.WithAttributes(c.requestAttributes()...))
	c.span = &span{Span: started, tracer: p.Tracer}
	if c.Method == mcp.GetPrompt {
		c.span.prompt = spanText(mcp.AsObject(c.Extra).Text("name"))
	}
	c.ctx = c.span.within(c.ctx)
}

// traceParent prefers _meta to the HTTP header, which may be a proxy's, and then links to that.
func (c *state) traceParent() (trace.SpanContext, []trace.Link) {
	switch {
	case c.work != nil: // perhaps of an earlier process
		return extract(propagation.MapCarrier(c.work.Call.Trace.Map())), nil
	case c.Inbound.Header == nil:
		return extract(propagation.MapCarrier(tracecontext.From(c.ctx).Map())), nil
	}
	meta := mcp.AsObject(c.Extra).Object("_meta")
	sent := tracecontext.Context{Parent: meta.Text(tracecontext.ParentKey), State: meta.Text(tracecontext.StateKey)}
	inMeta := extract(propagation.MapCarrier(sent.Map()))
	inHeader := extract(propagation.HeaderCarrier(c.Inbound.Header))
	switch {
	case !inMeta.IsValid():
		return inHeader, nil
	case inHeader.IsValid() && inHeader.SpanID() != inMeta.SpanID():
		return inMeta, []trace.Link{{SpanContext: inHeader}}
	}
	return inMeta, nil
}

// enclosingSpan stands for the span that ctx is within, for work without that call's state. It only starts parts.
func (p *Pipeline) enclosingSpan(ctx context.Context) *span {
	if p.Tracer == nil {
		return nil
	}
	parent := extract(propagation.MapCarrier(tracecontext.From(ctx).Map()))
	if !parent.IsValid() {
		return nil
	}
	return &span{Span: trace.SpanFromContext(trace.ContextWithSpanContext(ctx, parent)), tracer: p.Tracer}
}

func extract(carrier propagation.TextMapCarrier) trace.SpanContext {
	return trace.SpanContextFromContext(propagation.TraceContext{}.Extract(context.Background(), carrier))
}

func (c *state) methodName() string {
	if c.Runtime != nil {
		return "node request"
	}
	return cmp.Or(c.Method, mcp.CallTool)
}

// attributes is a list that leaves empty values out.
type attributes []attribute.KeyValue

func (a *attributes) add(key attribute.Key, value string) {
	if value != "" {
		*a = append(*a, key.String(spanText(value)))
	}
}

func (c *state) requestAttributes() (a attributes) {
	if c.Runtime == nil {
		a.add(semconv.McpMethodNameKey, c.methodName())
	}
	if c.Tool != "" {
		a = append(a, semconv.GenAIOperationNameExecuteTool)
		a.add(semconv.GenAIToolNameKey, c.Tool)
	}
	if c.Inbound.Version != "" {
		a = append(a, semconv.NetworkTransportTCP, semconv.NetworkProtocolName("http"))
		a.add(semconv.McpProtocolVersionKey, c.Inbound.Version)
		a.add(semconv.JSONRPCRequestIDKey, cmp.Or(mcp.Unquote(c.Inbound.ID), string(c.Inbound.ID)))
		a.add(semconv.McpSessionIDKey, c.Client.Session) // its tag, since the id itself resumes streams
	}
	a.add("nexusd.credential.id", c.caller.ID)
	a.add("nexusd.credential.name", c.caller.PublicName())
	a.add("nexusd.user.id", c.caller.User().ID)
	a.add("nexusd.via", c.Via)
	return a
}

// endTrace ends the call's span. That is named after its tool or prompt only if there is one, so that a client's typos
// do not each become an operation in the collector.
func (c *state) endTrace(result mcp.Object, err error) {
	if c.span == nil {
		return
	}
	if c.permit != nil && c.Tool != "" {
		c.span.SetName(mcp.CallTool + " " + spanText(c.Tool))
	} else if err == nil && c.Method == mcp.GetPrompt {
		c.span.SetName(mcp.GetPrompt + " " + c.span.prompt)
	}
	var a attributes
	a.add(semconv.GenAIPromptNameKey, c.span.prompt)
	a.add("nexusd.node.id", c.record.NodeID)
	a.add("nexusd.node.name", c.record.Node)
	c.span.SetAttributes(a...)
	if err == nil && result.Flag("isError") {
		c.span.fail("tool_error")
	}
	c.span.end(err)
}

// start starts a part of s. subject may be empty.
func (s *span) start(kind trace.SpanKind, name, subject string, opts ...trace.SpanStartOption) *span {
	if s == nil {
		return nil
	}
	if subject != "" {
		name += " " + subject
	}
	_, started := s.tracer.Start(trace.ContextWithSpan(context.Background(), s.Span), name,
		append(opts, trace.WithSpanKind(kind))...)
	return &span{Span: started, tracer: s.tracer}
}

func (s *span) startApproval() *span { return s.start(trace.SpanKindInternal, "approval", "") }

func (s *span) startGuard(action, guard string) *span {
	return s.start(trace.SpanKindClient, action, guard)
}

func (s *span) startPlugin() *span { return s.start(trace.SpanKindClient, "plugin", "") }

// startLink starts the span of one round on a node.
func (s *span) startLink(server, tool string) *span {
	if s == nil {
		return nil
	}
	var a attributes
	a.add("nexusd.server.name", server)
	a.add("nexusd.server.tool", tool)
	return s.start(trace.SpanKindClient, "link", "", trace.WithAttributes(a...))
}

// timed has the node report when the call ran.
func (s *span) timed(caller fleet.Caller) fleet.Caller {
	if s != nil && s.IsRecording() {
		caller.Ran = &s.ran
	}
	return caller
}

// end ends the span, with the code of err if that is not nil.
func (s *span) end(err error) {
	if s == nil {
		return
	}
	if refused, ok := errors.AsType[*mcp.Error](err); ok {
		code := strconv.Itoa(refused.Code)
		s.SetAttributes(semconv.RPCResponseStatusCode(code))
		s.fail(code)
	} else if err != nil && fault.Status(fault.CodeOf(err)) != 0 {
		s.fail(string(fault.CodeOf(err)))
	} else if err != nil { // a node or a plugin has made the code up, perhaps from an argument
		s.fail(semconv.ErrorTypeOther.Value.AsString())
	}
	if !s.ran.End.IsZero() {
		server := s.start(trace.SpanKindInternal, "server", "", trace.WithTimestamp(s.ran.Start))
		server.End(trace.WithTimestamp(s.ran.End))
	}
	s.End()
}

func (s *span) fail(errorType string) {
	s.SetAttributes(semconv.ErrorTypeKey.String(errorType))
	s.SetStatus(codes.Error, "")
}

// traceContext returns what makes other work a part of s.
func (s *span) traceContext() tracecontext.Context {
	if s == nil {
		return tracecontext.Context{}
	}
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(trace.ContextWithSpan(context.Background(), s.Span), carrier)
	return tracecontext.Context{Parent: carrier[tracecontext.ParentKey], State: carrier[tracecontext.StateKey]}
}

// within returns a context in which plugins, and the calls that they make, are parts of s.
func (s *span) within(ctx context.Context) context.Context {
	return tracecontext.With(ctx, s.traceContext())
}

// passTrace makes the server's work a part of link. It changes only the round that is about to leave, so approvals,
// questions' states and stored jobs never see a traceparent of ours.
func (c *state) passTrace(link *span, round *wire.Call) {
	passed := link.traceContext()
	if passed.Parent == "" {
		return
	}
	params := mcp.AsObject(round.Extra)
	meta := params.Object("_meta")
	meta.Set(tracecontext.ParentKey, mcp.Quote(passed.Parent))
	// With approval it stays as the owner saw it: it is free text, which a repeated call or a header could change.
	if !c.caller.Scope().Approve && c.demands == nil {
		if meta.Take(tracecontext.StateKey); passed.State != "" {
			meta.Set(tracecontext.StateKey, mcp.Quote(passed.State))
		}
	}
	params.Set("_meta", meta.JSON())
	round.Extra = params.JSON()
}
