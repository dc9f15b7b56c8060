// Package tracecontext carries a W3C trace context as text, for code that passes it on and must not link OpenTelemetry.
package tracecontext

import "context"

// The names of its two parts, as HTTP headers and as members of MCP's _meta.
const (
	ParentKey = "traceparent"
	StateKey  = "tracestate"
)

// Context names the span that further work belongs to. The zero Context is no trace.
type Context struct {
	Parent string `json:"parent"`
	State  string `json:"state,omitempty"`
}

// Map returns the parts that are set, by their names.
func (c Context) Map() map[string]string {
	parts := map[string]string{}
	if c.Parent != "" {
		parts[ParentKey] = c.Parent
	}
	if c.State != "" {
		parts[StateKey] = c.State
	}
	return parts
}

type key struct{}

// With returns a context for work that belongs to trace.
func With(ctx context.Context, trace Context) context.Context {
	if trace.Parent == "" {
		return ctx
	}
	return context.WithValue(ctx, key{}, trace)
}

// From returns what With has set.
func From(ctx context.Context) Context {
	trace, _ := ctx.Value(key{}).(Context)
	return trace
}
