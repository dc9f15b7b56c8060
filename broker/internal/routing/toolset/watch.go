package toolset

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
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
	for {
		fleetChanged := w.registry.opts.Fleet.Changed.Next()
		pluginsChanged := w.registry.pluginsChanged.Next()
		edited := w.caller.Edited()
		tools := w.registry.For(w.caller)
		if digest := tools.List(w.endpoint).Digest; digest != known {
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

// Subscribe passes on the server's notifications. It returns the resources that the server accepted, or all of them if
// the server cannot be asked just now. After an error the previous subscription still holds.
func (w *Watch) Subscribe(subscription func() Subscription) (accepted []string, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.Context.Err() != nil || w.endpoint.Node == nil ||
		len(w.registry.For(w.caller).Describe(w.endpoint).Capabilities) == 1 { // it has only tools
		return nil, nil
	}
	ctx, stop := context.WithCancel(w.Context)
	wanted := subscription()
	tried := make(chan firstTry, 1)
	w.workers.Go(func() {
		defer close(tried)
		crashed := fault.Contain(ctx, func() error {
			w.listen(ctx, wanted, tried)
			return nil
		})
		if crashed != nil {
			w.End()
		}
	})
	// The previous listener goes on until this one has begun.
	first := <-tried
	if first.err == nil {
		stop, w.stopListener = w.stopListener, stop
	}
	stop()
	return first.accepted, first.err
}

// listen keeps an endless call open on the server, whose notices are the server's notifications.
func (w *Watch) listen(ctx context.Context, wanted Subscription, tried chan<- firstTry) {
	tools := w.registry.For(w.caller)
	ctx, release := w.caller.BindWhile(ctx, func() bool { return tools.InScope(w.endpoint.Node, nil) })
	defer release()
	request := wire.Call{
		Server: w.endpoint.Server, Method: mcp.Listen, Extra: mcp.Encode(map[string][]string{"uris": wanted.URIs}),
		Client: wire.Client{LogLevel: wanted.LogLevel, Session: wanted.Session, Credential: w.caller.ID},
	}
	reportOnce := func(accepted []string, err error) {
		if tried != nil {
			tried <- firstTry{accepted, err}
		}
		tried = nil
	}
	for more := true; more; more = clock.Sleep(ctx, retryPause) {
		acknowledged := false
		onNotice := func(method string, params mcp.Raw) {
			var accepted struct{ URIs []string }
			switch {
			case acknowledged:
				w.notify(method, params)
			case method == mcp.Acknowledged && json.Unmarshal(params, &accepted) == nil:
				acknowledged = true
				if tried == nil {
					w.notifyGap(wanted.URIs)
				}
				reportOnce(accepted.URIs, nil)
			}
		}
		_, err := w.endpoint.Node.Link.Call(ctx, request, fleet.Caller{Notify: onNotice}) // it ends only by failing
		if fault.Is(err, fault.NodeBusy) {
			reportOnce(nil, err)
		}
		reportOnce(wanted.URIs, nil)
	}
}

// notifyGap reports all that may have changed while the server could not be heard.
func (w *Watch) notifyGap(uris []string) {
	w.notify(mcp.PromptsChanged, nil)
	w.notify(mcp.ResourcesChanged, nil)
	for _, uri := range uris {
		w.notify(mcp.ResourceUpdated, mcp.Encode(map[string]string{"uri": uri}))
	}
}
