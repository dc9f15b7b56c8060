package tools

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
	// changePause makes a burst of changes, as when a fleet returns, cost few notifications.
	changePause = 200 * time.Millisecond
	retryPause  = time.Second
)

// Watch tells one client of changes at a place.
type Watch struct {
	// Context ends when the credential does, or the place is no longer the caller's.
	Context context.Context

	service *Service
	caller  *authn.Principal
	place   Place
	notify  wire.Notify
	end     context.CancelFunc

	mu           sync.Mutex // held while subscribing
	workers      sync.WaitGroup
	stopListener context.CancelFunc
}

// Watch calls notify, from several goroutines, until Close. listed is the Digest of the
// tools that the client knows. A server's own notifications begin with Subscribe.
func (s *Service) Watch(
	ctx context.Context, caller *authn.Principal, place Place, listed uint64, notify wire.Notify,
) *Watch {
	w := &Watch{service: s, caller: caller, place: place, notify: notify, stopListener: func() {}}
	w.Context, w.end = caller.BindUntilExpiry(ctx)
	w.workers.Go(func() { w.followTools(listed) })
	return w
}

// Close returns when notify will not be called again.
func (w *Watch) Close() {
	w.end()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.workers.Wait()
}

func (w *Watch) followTools(listed uint64) {
	defer w.end()
	defer fault.LogPanic(w.Context)
	for s := w.service; ; {
		nodes, plugins, edited := s.opts.Fleet.Changed.Next(), s.centralChanged.Next(), w.caller.Edited()
		if digest := s.View(w.caller, w.place).Digest; digest != listed {
			listed = digest
			w.notify(mcp.ToolsChanged, nil)
		}
		if w.place.Node != nil && s.serverAt(w.caller, w.place) == nil || !clock.Sleep(w.Context, changePause) {
			return
		}
		select {
		case <-nodes:
		case <-plugins:
		case <-edited:
		case <-w.Context.Done():
			return
		}
	}
}

// Wishes are what a client wants of a server besides list changes.
type Wishes struct {
	URIs     []string
	LogLevel string
	// Session is that of the client's calls.
	Session string
}

// beginning is how a listener's first try went.
type beginning struct {
	accepted []string
	err      error
}

// Subscribe passes on the server's notifications. It returns the resources that the server took,
// or all of them if it cannot be asked just now. After an error the last wishes still hold.
func (w *Watch) Subscribe(wishes func() Wishes) (accepted []string, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	// tools only
	if w.Context.Err() != nil || w.place.Node == nil || len(w.service.Greeting(w.caller, w.place).Capabilities) == 1 {
		return nil, nil
	}
	ctx, stop := context.WithCancel(w.Context)
	wanted, begun := wishes(), make(chan beginning, 1)
	w.workers.Go(func() {
		defer close(begun)
		crashed := fault.Contain(ctx, func() error {
			w.listen(ctx, wanted, begun)
			return nil
		})
		if crashed != nil {
			w.end()
		}
	})
	// The last listener goes on until this one has begun.
	first := <-begun
	if first.err == nil {
		stop, w.stopListener = w.stopListener, stop
	}
	stop()
	return first.accepted, first.err
}

func (w *Watch) listen(ctx context.Context, wanted Wishes, begun chan<- beginning) {
	ctx, release := w.caller.BindWhile(ctx, func() bool { return allowsOnNode(w.caller, w.place.Node, nil) })
	defer release()
	uris := wanted.URIs
	call := wire.Call{
		Server: w.place.Server, Method: mcp.Listen, Extra: mcp.Encode(map[string][]string{"uris": uris}),
		Client: wire.Client{LogLevel: wanted.LogLevel, Session: wanted.Session, Credential: w.caller.ID},
	}
	begin := func(accepted []string, err error) {
		if begun != nil {
			begun <- beginning{accepted, err}
		}
		begun = nil
	}
	for more := true; more; more = clock.Sleep(ctx, retryPause) {
		acknowledged := false
		// it ends only by failing
		_, err := w.place.Node.Link.Call(ctx, call, fleet.Caller{Notify: func(method string, params mcp.Raw) {
			var taken struct{ URIs []string }
			switch {
			case acknowledged:
				w.notify(method, params)
			case method != mcp.Acknowledged || json.Unmarshal(params, &taken) != nil:
			case begun != nil:
				acknowledged = true
				begin(taken.URIs, nil)
			default:
				acknowledged = true
				w.afterGap(uris)
			}
		}})
		if fault.Is(err, fault.NodeBusy) {
			begin(nil, err)
		}
		begin(uris, nil)
	}
}

// afterGap reports all that may have changed while the server could not be heard.
func (w *Watch) afterGap(uris []string) {
	w.notify(mcp.PromptsChanged, nil)
	w.notify(mcp.ResourcesChanged, nil)
	for _, uri := range uris {
		w.notify(mcp.ResourceUpdated, mcp.Encode(map[string]string{"uri": uri}))
	}
}
