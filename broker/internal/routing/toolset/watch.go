package toolset

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/routing/resourceuri"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	// changePause makes a burst of changes, as when a fleet reconnects, cost few notifications.
	changePause = 200 * time.Millisecond
	retryPause  = time.Second
)

// Watch tells one client of changes at an endpoint.
type Watch struct {
	// Context ends when the credential does, or when the caller may no longer use the endpoint.
	Context context.Context
	// End ends it sooner.
	End context.CancelFunc

	registry *Registry
	caller   *authn.Principal
	endpoint Endpoint
	notify   wire.Notify

	mu           sync.Mutex // held while subscribing
	workers      sync.WaitGroup
	stopListener context.CancelFunc
}

// Watch calls notify, from several goroutines, until Close. digest is that of the List that the client knows.
// A server's own notifications begin with Subscribe.
func (s Set) Watch(ctx context.Context, endpoint Endpoint, digest uint64, notify wire.Notify) *Watch {
	w := &Watch{registry: s.registry, caller: s.Caller, endpoint: endpoint, notify: notify, stopListener: func() {}}
	w.Context, w.End = s.Caller.BindUntilExpiry(ctx)
	w.workers.Go(func() { w.followTools(digest) })
	return w
}

// Close returns when notify will not be called again.
func (w *Watch) Close() {
	w.End()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.workers.Wait()
}

func (w *Watch) followTools(known uint64) {
	defer w.End()
	defer fault.LogPanic(w.Context)
	var source []*catalog.Definition
	for {
		fleetChanged := w.registry.opts.Fleet.Changed.Next()
		pluginsChanged := w.registry.pluginsChanged.Next()
		edited := w.caller.Edited()
		tools := w.registry.For(w.caller)
		digest := known
		if w.endpoint.Node == nil {
			digest = tools.List(w.endpoint).Digest
		} else if now := tools.serverDefinitions(w.endpoint); source == nil || !slices.Equal(now, source) {
			source, digest = now, w.registry.serverList(now).Digest // most changes are those of other nodes
		}
		if digest != known {
			known = digest
			w.notify(mcp.ToolsChanged, nil)
		}
		if w.endpoint.Node != nil && tools.server(w.endpoint) == nil || !clock.Sleep(w.Context, changePause) {
			return
		}
		select {
		case <-fleetChanged:
		case <-pluginsChanged:
		case <-edited:
		case <-w.Context.Done():
			return
		}
	}
}

// Subscription is what a client wants to hear from a server, besides list changes.
type Subscription struct {
	URIs     []string
	LogLevel string
	// Session is that of the client's calls.
	Session string
}

// firstTry is how a listener's first attempt went.
type firstTry struct {
	accepted []string
	err      error
}

// source is a server that a client listens to.
type source struct {
	Endpoint
	// uris are the subscribed resources, as the server names them.
	uris []string
	// asked has the client's URIs for each of those. It is nil at the server's own endpoint, where they are the same.
	asked map[string][]string
}

// sources returns the endpoint's own server, or on /mcp those whose resources the client has subscribed to.
func (w *Watch) sources(uris []string) (sources []*source) {
	tools := w.registry.For(w.caller)
	if !w.endpoint.IsFleet() {
		if !tools.MayBrowse(w.endpoint.Node) || len(tools.Describe(w.endpoint).Capabilities) == 1 { // it has only tools
			return nil
		}
		return []*source{{Endpoint: w.endpoint, uris: uris}}
	}
	byServer := map[Endpoint]*source{}
	for _, uri := range uris {
		server, original, ok := tools.subscribable(uri)
		if !ok {
			continue
		}
		s := byServer[server]
		if s == nil {
			s = &source{Endpoint: server, asked: map[string][]string{}}
			byServer[server] = s
			sources = append(sources, s)
		}
		if s.asked[original] == nil {
			s.uris = append(s.uris, original)
		}
		s.asked[original] = append(s.asked[original], uri)
	}
	return sources
}

// forClient turns the server's URIs into the client's. An update may name a part of the subscribed resource.
func (s *source) forClient(originals ...string) (uris []string) {
	if s.asked == nil {
		return originals
	}
	for _, original := range originals {
		if asked := s.asked[original]; asked != nil {
			uris = append(uris, asked...)
		} else {
			uris = append(uris, resourceuri.URI{Node: s.Node.ID, Server: s.Server, Original: original}.String())
		}
	}
	return uris
}

// Subscribe passes on the servers' notifications. It returns the resources that they accepted, and all those of a
// server that cannot be asked just now. After an error the previous subscription still holds.
func (w *Watch) Subscribe(subscription func() Subscription) (accepted []string, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.Context.Err() != nil {
		return nil, nil
	}
	ctx, stop := context.WithCancel(w.Context)
	wanted := subscription()
	sources := w.sources(wanted.URIs)
	tries := make([]chan firstTry, len(sources))
	for i, from := range sources {
		tries[i] = make(chan firstTry, 1)
		w.workers.Go(func() {
			defer close(tries[i])
			crashed := fault.Contain(ctx, func() error {
				w.listen(ctx, from, wanted, tries[i])
				return nil
			})
			if crashed != nil {
				w.End()
			}
		})
	}
	// The previous listeners go on until these have begun.
	for i, from := range sources {
		first := <-tries[i]
		accepted, err = append(accepted, from.forClient(first.accepted...)...), cmp.Or(err, first.err)
	}
	if err != nil {
		stop()
		return nil, err
	}
	w.stopListener()
	w.stopListener = stop
	return accepted, nil
}

// listen keeps an endless call open on the server, whose notices are the server's notifications.
// It pauses while the caller's scope does not allow that.
func (w *Watch) listen(ctx context.Context, from *source, wanted Subscription, tried chan<- firstTry) {
	tools := w.registry.For(w.caller)
	request := wire.Call{
		Server: from.Server, Method: mcp.Listen, Extra: mcp.Encode(map[string][]string{"uris": from.uris}),
		Client: wire.Client{LogLevel: wanted.LogLevel, Session: wanted.Session, Credential: w.caller.ID},
	}
	reportOnce := func(accepted []string, err error) {
		if tried != nil {
			tried <- firstTry{accepted, err}
		}
		tried = nil
	}
	for more := true; more; more = clock.Sleep(ctx, retryPause) {
		allowed := func() bool { return tools.InScope(from.Node, nil) }
		bound, release := w.caller.BindWhile(ctx, allowed)
		acknowledged := false
		onNotice := func(method string, params mcp.Raw) {
			var accepted struct{ URIs []string }
			switch {
			case acknowledged && allowed():
				w.forward(from, method, params)
			case !acknowledged && method == mcp.Acknowledged && json.Unmarshal(params, &accepted) == nil:
				acknowledged = true
				if tried == nil {
					w.notifyGap(from)
				}
				reportOnce(accepted.URIs, nil)
			}
		}
		// It ends only by failing.
		_, err := from.Node.Link.Call(bound, request, fleet.Caller{Share: w.caller.Share(), Notify: onNotice})
		release()
		if fault.Is(err, fault.NodeBusy) {
			reportOnce(nil, err)
		}
		reportOnce(from.uris, nil)
	}
}

// forward passes on a server's notification. On /mcp, FollowLists reports the changes of lists.
func (w *Watch) forward(from *source, method string, params mcp.Raw) {
	switch {
	case from.asked == nil:
		w.notify(method, params)
	case method == mcp.ResourceUpdated:
		update := mcp.AsObject(params)
		for _, uri := range from.forClient(update.Text("uri")) {
			update.Set("uri", mcp.Quote(uri))
			w.notify(method, update.JSON())
		}
	}
}

// notifyGap reports all that may have changed while the server could not be heard.
func (w *Watch) notifyGap(from *source) {
	w.forward(from, mcp.PromptsChanged, nil)
	w.forward(from, mcp.ResourcesChanged, nil)
	for _, uri := range from.uris {
		w.forward(from, mcp.ResourceUpdated, mcp.Encode(map[string]string{"uri": uri}))
	}
}
