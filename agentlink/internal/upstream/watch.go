package upstream

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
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
	// users counts the watchers by credential. It and the next two are guarded by session.mu.
	users map[string]int
	// last is the credential that left last. The subscription counts as its own until it has ended.
	last  string
	ended bool

	cancel context.CancelFunc
	// begun ends when the server has answered: without a cause if it accepted the subscription.
	begun context.Context
	done  chan struct{}
}

// watch passes on the server's notifications until ctx or the session ends.
func (s *session) watch(ctx context.Context, client wire.Client, uris []mcp.Raw, notify wire.Notify) error {
	w := &watcher{client: client, notify: notify}
	var subscriptions []*subscription
	for _, uri := range uris {
		if sub := s.subscribe(client.Credential, mcp.Unquote(uri)); sub != nil {
			defer s.unsubscribe(client.Credential, sub)
			w.uris = append(w.uris, mcp.Unquote(uri))
			subscriptions = append(subscriptions, sub)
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
	var accepted []mcp.Raw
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

// broadcast passes on a list's change or a resource's update.
func (s *session) broadcast(method string, params mcp.Object) {
	// An update may name a part of the resource that was subscribed to.
	covers := func(uri string) bool {
		rest, ok := strings.CutPrefix(params.Text("uri"), uri)
		return ok && (rest == "" || strings.HasSuffix(uri, "/") || strings.ContainsAny(rest[:1], "/#?"))
	}
	s.notifyWatchers(method, params, func(w *watcher) bool {
		return method != mcp.ResourceUpdated || slices.ContainsFunc(w.uris, covers)
	})
	if method != mcp.ResourceUpdated && s.opts.listChanged != nil {
		s.opts.listChanged(method, params)
	}
}

func (s *session) notifyWatchers(method string, params mcp.Object, wants func(*watcher) bool) {
	s.mu.Lock()
	watchers := s.watchers
	s.mu.Unlock()
	for _, w := range watchers {
		if wants(w) {
			w.notify(method, params.JSON())
		}
	}
}

// subscribe returns nil if the server takes no more from this credential.
func (s *session) subscribe(credential, uri string) *subscription {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil || !s.capabilities.Object("resources").Flag("subscribe") {
		return nil
	}
	earlier := s.subscriptions[uri]
	isNew := earlier == nil || earlier.users[credential] == 0
	if isNew && !s.subscribedBy.Take(maxSubscriptions, credential, 1) {
		return nil
	}
	if earlier != nil && len(earlier.users) > 0 {
		earlier.users[credential]++
		return earlier
	}
	s.served.add(credential) // the server may log the URI
	ctx, cancel := context.WithCancel(s.ctx)
	begun, begin := context.WithCancelCause(context.Background())
	sub := &subscription{users: map[string]int{credential: 1}, cancel: cancel, begun: begun, done: make(chan struct{})}
	s.subscriptions[uri] = sub
	s.workers.Go(func() {
		defer close(sub.done)
		if earlier != nil {
			<-earlier.done // or its unsubscribe could come after our subscribe
		}
		s.keepSubscribed(ctx, credential, uri, begin)
		s.mu.Lock()
		defer s.mu.Unlock()
		sub.ended = true
		if len(sub.users) == 0 {
			s.subscribedBy.Release(sub.last, 1)
		}
		if s.subscriptions[uri] == sub {
			delete(s.subscriptions, uri)
		}
	})
	return sub
}

func (s *session) unsubscribe(credential string, sub *subscription) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sub.users[credential]--
	if sub.users[credential] > 0 {
		return
	}
	delete(sub.users, credential)
	if len(sub.users) > 0 || sub.ended {
		s.subscribedBy.Release(credential, 1)
	}
	if len(sub.users) == 0 {
		sub.last = credential
		sub.cancel()
	}
}

var errNotSubscribed = fault.New(fault.NotFound, "The server did not take the subscription.")

// keepSubscribed keeps the server subscribed to a resource until ctx ends.
func (s *session) keepSubscribed(ctx context.Context, credential, uri string, begin context.CancelCauseFunc) {
	defer begin(errNotSubscribed)
	if s.version == mcp.Modern {
		wanted := mcp.Encode(map[string][]string{"resourceSubscriptions": {uri}})
		taken := sync.OnceFunc(func() { begin(nil) })
		for {
			_, err := s.request(ctx, request{
				version: s.version, credential: credential, method: mcp.Listen, acknowledged: taken,
				params: mcp.Object{{Name: "notifications", Value: wanted}},
			})
			begin(errNotSubscribed)
			if isRefusal(err) || !sleep(ctx, relistenAfter, nil) {
				return
			}
			// The stream was down for a moment.
			taken = sync.OnceFunc(func() {
				s.broadcast(mcp.ResourceUpdated, mcp.Object{{Name: "uri", Value: mcp.Quote(uri)}})
			})
		}
	}
	send := func(method string) error {
		ctx, cancel := context.WithTimeout(s.ctx, callTimeout)
		defer cancel()
		params := mcp.Object{{Name: "uri", Value: mcp.Quote(uri)}}
		_, err := s.request(ctx, request{version: s.version, credential: credential, method: method, params: params})
		return err
	}
	if send("resources/subscribe") == nil {
		begin(nil)
		<-ctx.Done()
		_ = send("resources/unsubscribe") // updates that nobody wants are dropped
	}
}
