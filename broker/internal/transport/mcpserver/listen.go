package mcpserver

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"net/http"
	"slices"
	"sync"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/session"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// notificationFilter is the notifications that a client gets, in the modern era's form.
type notificationFilter struct {
	Tools     bool     `json:"toolsListChanged,omitempty"`
	Prompts   bool     `json:"promptsListChanged,omitempty"`
	Resources bool     `json:"resourcesListChanged,omitempty"`
	URIs      []string `json:"resourceSubscriptions,omitempty"`
}

// within drops what the endpoint does not offer this caller.
func (f notificationFilter) within(capabilities mcp.Object) notificationFilter {
	f.Prompts = f.Prompts && capabilities.Object("prompts").Flag("listChanged")
	f.Resources = f.Resources && capabilities.Object("resources").Flag("listChanged")
	if !capabilities.Object("resources").Flag("subscribe") {
		f.URIs = nil
	}
	return f
}

func (f notificationFilter) has(method string) bool {
	return method == mcp.ToolsChanged && f.Tools || method == mcp.PromptsChanged && f.Prompts ||
		method == mcp.ResourcesChanged && f.Resources || method == mcp.ResourceUpdated && len(f.URIs) > 0
}

// listen serves the modern era's subscriptions/listen, and answers it only when it ends.
func (s *Server) listen(ctx context.Context, x *exchange, out *reply) (mcp.Object, *mcp.Error) {
	var wanted notificationFilter
	asked := x.params.Get("notifications")
	if !out.canStream || mcp.WiderThan(asked, mcp.MaxMembers, mcp.MaxMembers) || json.Unmarshal(asked, &wanted) != nil {
		return nil, mcp.Errorf(mcp.CodeInvalidParams,
			`%s needs an object in "notifications", and a client that accepts text/event-stream.`, mcp.Listen)
	}
	if err := session.CheckURIs(wanted.URIs); err != nil {
		return nil, rpcError(mcp.CodeInvalidParams, fault.Public(ctx, err))
	}
	wanted = wanted.within(s.tools(x.caller).Describe(s.endpoint).Capabilities)
	withSubscriptionID := func(params mcp.Object) mcp.Object {
		meta := params.Object("_meta")
		meta.Set(mcp.MetaSubscription, x.ID)
		params.Set("_meta", meta.JSON())
		return params
	}
	acknowledged := make(chan struct{})
	listed := s.tools(x.caller).List(s.endpoint).Digest
	watch, closeStream, err := s.openStream(ctx, x.caller, rand.Text(), listed, func(method string, params mcp.Raw) {
		<-acknowledged
		if wanted.has(method) {
			out.notifyOf(method, withSubscriptionID(mcp.AsObject(params)))
		}
	})
	if err != nil {
		return nil, internalError(ctx, err)
	}
	defer closeStream()
	if wanted.Prompts || wanted.Resources {
		watch.FollowLists(s.opts.Calls.Directory, false)
	}
	accepted := wanted
	accepted.URIs, err = watch.Subscribe(func() toolset.Subscription { return toolset.Subscription{URIs: wanted.URIs} })
	if err != nil {
		wanted = notificationFilter{}
		close(acknowledged)
		return nil, internalError(ctx, err)
	}
	out.notifyOf(mcp.Acknowledged, withSubscriptionID(mcp.Object{{Name: "notifications", Value: mcp.Encode(accepted)}}))
	close(acknowledged)
	<-watch.Context.Done()
	return withSubscriptionID(nil), nil
}

// serveStream answers a legacy session's GET.
func (s *Server) serveStream(w http.ResponseWriter, r *http.Request, sess *session.Session) {
	key := sess.Key(s.endpoint.ID())
	offered := s.tools(sess.Caller).Describe(s.endpoint).Capabilities
	wanted := notificationFilter{Tools: true, Prompts: true, Resources: true}.within(offered)
	out := newReply(w, r, s.opts.KeepAlive)
	defer out.stop()
	notify := func(method string, raw mcp.Raw) {
		params := mcp.AsObject(raw)
		asked := s.preferences.Get(key)
		if method == mcp.ToolsChanged {
			sess.SetListed(s.tools(sess.Caller).List(s.endpoint).Digest)
		}
		if wanted.has(method) || method == mcp.ResourceUpdated && len(asked.URIs) > 0 ||
			method == mcp.LogMessage && isAtLevel(params, asked.LogLevel) {
			out.notifyOf(method, params)
		}
	}
	s.takeStream(r.Context(), sess)
	listed := sess.Listing().Digest
	watch, closeStream, err := s.openStream(r.Context(), sess.Caller, key, listed, notify)
	if err == nil {
		if wanted.Prompts || wanted.Resources {
			watch.FollowLists(s.opts.Calls.Directory, listed == 0) // after a restart, what it has listed is unknown
		}
		if _, err = watch.Subscribe(s.subscriptionOf(s.keyOf(sess))); err == nil {
			out.keepAlive()
			<-watch.Context.Done()
		}
		closeStream()
	}
	out.stop()
	if err != nil && !out.started {
		refuseWith(w, r, err)
	}
}

// setPreference serves the requests by which a legacy session sets its state.
func (s *Server) setPreference(ctx context.Context, x *exchange) *mcp.Error {
	if refusal := s.tools(x.caller).CheckMethod(s.endpoint, x.Method); refusal != nil {
		return refusal
	}
	offered := s.tools(x.caller).Describe(s.endpoint).Capabilities
	key := x.session.Key(s.endpoint.ID())
	level, uri := x.params.Text("level"), x.params.Text("uri")
	isLevel, subscribes := x.Method == "logging/setLevel", x.Method == "resources/subscribe"
	switch {
	case isLevel && offered.Get("logging") == nil, !isLevel && !offered.Object("resources").Flag("subscribe"):
		return mcp.Errorf(mcp.CodeMethodNotFound, "This server has no method %q.", x.Method)
	case x.session == noSession:
		return mcp.Errorf(mcp.CodeInvalidRequest,
			"%s needs the %s header that initialize gave.", x.Method, mcp.HeaderSession)
	case isLevel && mcp.Severity(level) == 0, !isLevel && uri == "":
		return mcp.Errorf(mcp.CodeInvalidParams, `%s needs a "uri", or a known "level".`, x.Method)
	case subscribes && s.endpoint.IsFleet() && !s.tools(x.caller).MaySubscribe(uri):
		return mcp.Errorf(mcp.CodeResourceNotFound, "There is no resource %.200q whose server reports updates.", uri)
	}
	unsubscribe := func(p *session.Preference) {
		p.URIs = slices.DeleteFunc(p.URIs, func(other string) bool { return other == uri })
	}
	err := s.preferences.Change(x.caller.ID, key, func(p *session.Preference) {
		if isLevel {
			p.LogLevel = level
			return
		}
		unsubscribe(p)
		if subscribes {
			p.URIs = append(p.URIs, uri)
		}
	})
	if err == nil {
		stream := s.resubscribe(ctx, s.keyOf(x.session))
		if stream.Failure != nil {
			err = stream.Failure
		}
		if subscribes && !slices.Contains(stream.Accepted, uri) && stream.Open {
			if err = cmp.Or(s.preferences.Change(x.caller.ID, key, unsubscribe), err); err == nil {
				return mcp.Errorf(mcp.CodeResourceNotFound,
					"The server did not take the subscription to that resource.")
			}
		}
	}
	if err != nil {
		return internalError(ctx, err)
	}
	return nil
}

// endSession serves a legacy session's DELETE.
func (s *Server) endSession(w http.ResponseWriter, r *http.Request, sess *session.Session) {
	ctx, key := context.WithoutCancel(r.Context()), s.keyOf(sess) // a client may hang up as soon as it has asked
	err := s.sessions.Delete(sess)
	s.endOwnPart(key)
	endSession.Gather(ctx, s.opts.Cluster, key)
	err = cmp.Or(err, s.cancelJobs(ctx, s.awaited(ctx, sess.Caller, sess.Tag, nil)))
	reset := func(p *session.Preference) { p.LogLevel, p.URIs = "", nil }
	if err := cmp.Or(err, s.preferences.Change(sess.Caller.ID, key.Key, reset)); err != nil {
		refuseWith(w, r, err)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

const maxStreams = 256 // of one credential

// streams are the open responses that carry notifications.
type streams struct {
	mu      sync.Mutex
	byKey   map[string]*toolset.Watch
	usage   fair.Usage
	stopped bool
}

// openStream starts a watch, which replaces any other under the same key.
// listed is the digest of the tool list that the client knows.
func (s *Server) openStream(
	ctx context.Context, caller *authn.Principal, key string, listed uint64, notify wire.Notify,
) (_ *toolset.Watch, closeStream func(), err error) {
	all, share := s.streams, caller.Share()
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.stopped {
		return nil, nil, errStopping
	}
	if earlier := all.byKey[key]; earlier != nil {
		earlier.End()
	}
	if all.usage.Held(share) >= maxStreams {
		return nil, nil, fault.New(fault.RateLimited,
			"This credential, or its user, has %d streams open, which is the limit.", maxStreams)
	}
	opened := s.tools(caller).Watch(ctx, s.endpoint, listed, notify)
	all.byKey[key] = opened
	all.usage.Add(share, 1)
	return opened, func() {
		opened.Close()
		all.mu.Lock()
		defer all.mu.Unlock()
		all.usage.Release(share, 1)
		if all.byKey[key] == opened {
			delete(all.byKey, key)
		}
	}, nil
}

func (s *streams) find(key string) *toolset.Watch {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.byKey[key]
}

func (s *streams) end(key string) {
	if open := s.find(key); open != nil {
		open.End()
	}
}

// EndStreams ends the responses that never end by themselves, so that they do not hold up a stop. It first waits for
// the legacy calls, or for ctx: a client that cannot reopen its session's stream in time gives up its calls too.
func (s *Server) EndStreams(ctx context.Context) {
	s.inFlight.awaitNone(ctx)
	s.streams.mu.Lock()
	defer s.streams.mu.Unlock()
	s.streams.stopped = true
	for _, open := range s.streams.byKey {
		open.End()
	}
}

var errTooManyOpen = fault.New(fault.RateLimited,
	"This credential, or its user, has too many requests open. Nothing was run; "+
		"try again when some have been answered.")

// openMessages counts those that have not been answered. Small ones reserve no memory, so this is their only bound.
type openMessages struct {
	limit int64

	mu    sync.Mutex
	usage fair.Usage
}

func (o *openMessages) take(credential string, count int) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.usage.Take(o.limit, credential, int64(count))
}

func (o *openMessages) release(credential string, count int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.usage.Release(credential, int64(count))
}
