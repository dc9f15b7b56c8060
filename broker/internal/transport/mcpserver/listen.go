package mcpserver

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
)

// interest is the notifications that a client gets, in the modern era's form.
type interest struct {
	Tools     bool     `json:"toolsListChanged,omitempty"`
	Prompts   bool     `json:"promptsListChanged,omitempty"`
	Resources bool     `json:"resourcesListChanged,omitempty"`
	URIs      []string `json:"resourceSubscriptions,omitempty"`
}

// within drops what the endpoint does not offer this caller.
func (i interest) within(capabilities mcp.Object) interest {
	i.Prompts, i.Resources = i.Prompts && capabilities.Get("prompts") != nil, i.Resources &&
		capabilities.Get("resources") != nil
	if !capabilities.Object("resources").Flag("subscribe") {
		i.URIs = nil
	}
	return i
}

func (i interest) has(method string) bool {
	return method == mcp.ToolsChanged && i.Tools || method == mcp.PromptsChanged && i.Prompts ||
		method == mcp.ResourcesChanged && i.Resources || method == mcp.ResourceUpdated && len(i.URIs) > 0
}

// listen serves the modern era's subscriptions/listen, and answers it only when it ends.
func (g *Server) listen(ctx context.Context, x *exchange, out *reply) (mcp.Object, *mcp.Error) {
	var wanted interest
	asked := x.params.Get("notifications")
	if mcp.WiderThan(asked, mcp.MaxMembers, mcp.MaxMembers) || json.Unmarshal(asked, &wanted) != nil ||
		!out.canStream() {
		return nil, mcp.Errorf(mcp.CodeInvalidParams,
			`%s needs an object in "notifications", and a client that accepts text/event-stream.`, mcp.Listen)
	}
	if err := checkURIs(wanted.URIs); err != nil {
		return nil, rpcError(mcp.CodeInvalidParams, fault.Public(ctx, err))
	}
	wanted = wanted.within(g.tools(x.caller).Describe(g.endpoint).Capabilities)
	tagged := func(params mcp.Object) mcp.Object {
		meta := params.Object("_meta")
		meta.Set(mcp.MetaSubscription, x.ID)
		params.Set("_meta", meta.JSON())
		return params
	}
	acknowledged, listed := make(chan struct{}), g.tools(x.caller).List(g.endpoint).Digest
	watch, closeIt, err := g.streams.open(ctx, x.caller.ID, "", func(ctx context.Context) *toolset.Watch {
		return g.tools(x.caller).Watch(ctx, g.endpoint, listed, func(method string, params mcp.Raw) {
			<-acknowledged
			if wanted.has(method) {
				out.notify(mcp.Message{Method: method, Params: tagged(mcp.AsObject(params)).JSON()}.JSON())
			}
		})
	})
	if err != nil {
		return nil, rpcError(mcp.CodeInternal, fault.Public(ctx, err))
	}
	defer closeIt()
	accepted := wanted
	if accepted.URIs, err = watch.Subscribe(func() toolset.Subscription { return toolset.Subscription{URIs: wanted.URIs} }); err != nil {
		wanted = interest{}
		close(acknowledged)
		return nil, rpcError(mcp.CodeInternal, fault.Public(ctx, err))
	}
	out.notify(mcp.Message{
		Method: mcp.Acknowledged,
		Params: tagged(mcp.Object{{Name: "notifications", Value: mcp.Encode(accepted)}}).JSON(),
	}.JSON())
	close(acknowledged)
	<-watch.Context.Done()
	return tagged(nil), nil
}

// serveStream answers a legacy session's GET.
func (g *Server) serveStream(w http.ResponseWriter, r *http.Request, caller *authn.Principal, s *session) {
	key := g.keyOf(s)
	wanted := interest{Tools: true, Prompts: true, Resources: true}.within(g.tools(caller).Describe(g.endpoint).
		Capabilities)
	out := newReply(w, r, g.opts.KeepAlive)
	defer out.stop()
	watch, closeIt, err := g.streams.open(r.Context(), caller.ID, key, func(ctx context.Context) *toolset.Watch {
		return g.tools(caller).Watch(ctx, g.endpoint, s.listed.Load(), func(method string, raw mcp.Raw) {
			params, asked := mcp.AsObject(raw), g.preferences.get(key)
			if method == mcp.ToolsChanged {
				s.listed.Store(g.tools(caller).List(g.endpoint).Digest)
			}
			if wanted.has(method) || method == mcp.ResourceUpdated && len(asked.URIs) > 0 ||
				method == mcp.LogMessage && isAtLevel(params, asked.LogLevel) {
				out.notify(mcp.Message{Method: method, Params: params.JSON()}.JSON())
			}
		})
	})
	if err == nil {
		if _, err = watch.Subscribe(g.subscriptionOf(s)); err == nil {
			out.keepAlive()
			<-watch.Context.Done()
		}
		closeIt()
	}
	out.stop()
	if err != nil && !out.started {
		refuseWith(w, r, err)
	}
}

func (g *Server) subscriptionOf(s *session) func() toolset.Subscription {
	return func() toolset.Subscription {
		asked := g.preferences.get(g.keyOf(s))
		return toolset.Subscription{URIs: asked.URIs, LogLevel: asked.LogLevel, Session: s.tag}
	}
}

// prefer serves the requests by which a legacy session sets its state.
func (g *Server) prefer(ctx context.Context, x *exchange) *mcp.Error {
	if refusal := g.tools(x.caller).CheckMethod(g.endpoint, x.Method); refusal != nil {
		return refusal
	}
	offered, key := g.tools(x.caller).Describe(g.endpoint).Capabilities, g.keyOf(x.session)
	level, uri, isLevel := x.params.Text("level"), x.params.Text("uri"), x.Method == "logging/setLevel"
	switch {
	case isLevel && offered.Get("logging") == nil, !isLevel && !offered.Object("resources").Flag("subscribe"):
		return mcp.Errorf(mcp.CodeMethodNotFound, "This server has no method %q.", x.Method)
	case x.session == noSession:
		return mcp.Errorf(mcp.CodeInvalidRequest,
			"%s needs the %s header that initialize gave.", x.Method, mcp.HeaderSession)
	case isLevel && mcp.Severity(level) == 0, !isLevel && uri == "":
		return mcp.Errorf(mcp.CodeInvalidParams, `%s needs a "uri", or a known "level".`, x.Method)
	}
	without := func(p *preference) {
		p.URIs = slices.DeleteFunc(p.URIs, func(other string) bool { return other == uri })
	}
	subscribes := x.Method == "resources/subscribe"
	err := g.preferences.change(x.caller.ID, key, func(p *preference) {
		if isLevel {
			p.LogLevel = level
		} else if without(p); subscribes {
			p.URIs = append(p.URIs, uri)
		}
	})
	if open := g.streams.find(key); err == nil && open != nil {
		var accepted []string
		accepted, err = open.Subscribe(g.subscriptionOf(x.session))
		if subscribes && !slices.Contains(accepted, uri) && open.Context.Err() == nil {
			if err = cmp.Or(g.preferences.change(x.caller.ID, key, without), err); err == nil {
				return mcp.Errorf(mcp.CodeResourceNotFound,
					"The server did not take the subscription to that resource.")
			}
		}
	}
	if err != nil {
		return rpcError(mcp.CodeInternal, fault.Public(ctx, err))
	}
	return nil
}

// endSession serves a legacy session's DELETE.
func (g *Server) endSession(s *session) error {
	err := g.sessions.delete(s)
	g.running.endSession(s.id)
	if open := g.streams.find(g.keyOf(s)); open != nil {
		open.end()
	}
	reset := func(p *preference) { p.LogLevel, p.URIs = "", nil }
	return cmp.Or(err, g.preferences.change(s.caller.ID, g.keyOf(s), reset))
}
