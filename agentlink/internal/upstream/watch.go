package upstream

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/agentlink/fault"
	"github.com/nexusd/nexusd/agentlink/mcp"
	"github.com/nexusd/nexusd/agentlink/wire"
)

const maxSubscriptions = 1024

// watcher is a client that waits for a server's notifications.
type watcher struct {
	client wire.Client
	uris   []string
	notify wire.Notify
}

// subscription is the server's one subscription to a resource, for all watchers of it.
type subscription struct {
	users  int // guarded by session.mu
	cancel context.CancelFunc
	// begun ends when the server has taken it, with no cause, or has not.
	begun context.Context
	done  chan struct{}
}

// watch passes on the server's notifications until ctx or the session ends.
func (s *session) watch(ctx context.Context, client wire.Client, uris []mcp.Raw, notify wire.Notify) error {
	w, accepted := &watcher{client: client, notify: notify}, []mcp.Raw{}
	var subscriptions []*subscription
	for _, uri := range uris {
		if sub := s.subscribe(mcp.Unquote(uri)); sub != nil {
			defer s.unsubscribe(sub)
			w.uris, subscriptions = append(w.uris, mcp.Unquote(uri)), append(subscriptions, sub)
		}
	}
	s.mu.Lock()
	s.watchers = append(s.watchers, w)
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.watchers = slices.DeleteFunc(slices.Clone(s.watchers), func(other *watcher) bool { return other == w })
	}()
	for i, sub := range subscriptions {
		select {
		case <-sub.begun.Done():
		case <-ctx.Done():
			return ctx.Err()
		}
		if context.Cause(sub.begun) == context.Canceled { //nolint:errorlint // the very value that no cause gives
			accepted = append(accepted, mcp.Quote(w.uris[i]))
		}
	}
	notify(mcp.Acknowledged, mcp.Object{{Name: "uris", Value: mcp.Array(accepted)}}.JSON())
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-s.ctx.Done():
		return fault.New(fault.ServerUnavailable, "The MCP server has stopped.")
	}
}

func (s *session) broadcast(method string, params mcp.Object) {
	s.mu.Lock()
	watchers := s.watchers
	s.mu.Unlock()
	// An update may name a part of the resource that was subscribed to.
	covers := func(uri string) bool {
		rest, ok := strings.CutPrefix(params.Text("uri"), uri)
		return ok && (rest == "" || strings.HasSuffix(uri, "/") || strings.ContainsAny(rest[:1], "/#?"))
	}
	for _, w := range watchers {
		if (method != mcp.ResourceUpdated || slices.ContainsFunc(w.uris, covers)) && (method != mcp.LogMessage || s.mayOverhear(w.client)) {
			w.notify(method, params.JSON())
		}
	}
}

// subscribe returns nil if the server takes no more.
func (s *session) subscribe(uri string) *subscription {
	s.mu.Lock()
	defer s.mu.Unlock()
	earlier := s.subscriptions[uri]
	if earlier != nil && earlier.users > 0 {
		earlier.users++
		return earlier
	}
	if len(s.subscriptions) >= maxSubscriptions || s.ctx.Err() != nil || !s.capabilities.Object("resources").Flag("subscribe") {
		return nil
	}
	ctx, cancel := context.WithCancel(s.ctx)
	begun, begin := context.WithCancelCause(context.Background())
	sub := &subscription{users: 1, cancel: cancel, begun: begun, done: make(chan struct{})}
	s.subscriptions[uri] = sub
	s.workers.Go(func() {
		defer close(sub.done)
		if earlier != nil {
			<-earlier.done // or its unsubscribe could come after our subscribe
		}
		s.hold(ctx, uri, begin)
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.subscriptions[uri] == sub {
			delete(s.subscriptions, uri)
		}
	})
	return sub
}

func (s *session) unsubscribe(sub *subscription) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sub.users--; sub.users == 0 {
		sub.cancel()
	}
}

var errNotSubscribed = fault.New(fault.NotFound, "The server did not take the subscription.")

// hold keeps the server subscribed to a resource until ctx ends.
func (s *session) hold(ctx context.Context, uri string, begin context.CancelCauseFunc) {
	defer begin(errNotSubscribed)
	if s.version == mcp.Modern {
		wanted := mcp.Encode(map[string][]string{"resourceSubscriptions": {uri}})
		taken := sync.OnceFunc(func() { begin(nil) })
		for {
			_, err := s.request(ctx, request{version: s.version, method: mcp.Listen, params: mcp.Object{{Name: "notifications", Value: wanted}}, acknowledged: taken})
			if begin(errNotSubscribed); isRefusal(err) || !sleep(ctx, relistenAfter, nil) {
				return
			}
			// The stream was down for a moment.
			taken = sync.OnceFunc(func() { s.broadcast(mcp.ResourceUpdated, mcp.Object{{Name: "uri", Value: mcp.Quote(uri)}}) })
		}
	}
	send := func(ctx context.Context, method string) error {
		ctx, cancel := context.WithTimeout(ctx, callPatience)
		defer cancel()
		_, err := s.request(ctx, request{version: s.version, method: method, params: mcp.Object{{Name: "uri", Value: mcp.Quote(uri)}}})
		return err
	}
	if send(s.ctx, "resources/subscribe") == nil {
		begin(nil)
		<-ctx.Done()
		_ = send(s.ctx, "resources/unsubscribe") // updates that nobody wants are dropped
	}
}
