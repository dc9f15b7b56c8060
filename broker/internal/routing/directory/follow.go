package directory

import (
	"context"
	"sync"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	retryPause = time.Second
	// linger keeps a client that reconnects from costing a new call on every server.
	linger = time.Minute
	// listenTimeout is how long a follower waits for the servers' streams to open.
	listenTimeout = time.Second
)

type follower struct {
	changed func(server Server, notification string)
}

// listener is the one stream on which a server reports its changes.
type listener struct {
	stop context.CancelFunc
	// tried is closed when the stream has opened, or failed to, for the first time.
	tried chan struct{}
}

// Follow calls changed, which must not block, whenever a server's list changes, until stop is called.
// The follower must call Servers after each change of the fleet, or new servers are not heard.
func (d *Directory) Follow(changed func(server Server, notification string)) (stop func()) {
	f := &follower{changed}
	timeout, cancel := context.WithTimeout(d.ctx, listenTimeout)
	defer cancel()
	for _, l := range d.addFollower(f) {
		select {
		case <-l.tried:
		case <-timeout.Done():
		}
	}
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		delete(d.followers, f)
		if d.idle == nil {
			d.idle = time.AfterFunc(linger, d.stopIfIdle)
		}
		d.idle.Reset(linger)
	}
}

// addFollower returns the listeners that it had to start.
func (d *Directory) addFollower(f *follower) []*listener {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.followers[f] = struct{}{}
	d.update()
	d.listening = true
	return d.updateListeners()
}

func (d *Directory) stopIfIdle() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.listening = len(d.followers) > 0
	d.updateListeners()
}

// updateListeners needs d.mu.
func (d *Directory) updateListeners() (started []*listener) {
	for server, state := range d.states {
		switch {
		case !d.listening:
			state.stopListener()
		case state.listener == nil:
			ctx, stop := context.WithCancel(d.ctx)
			l := &listener{stop, make(chan struct{})}
			state.listener = l
			started = append(started, l)
			d.workers.Go(func() { d.listen(ctx, server, sync.OnceFunc(func() { close(l.tried) })) })
		}
	}
	return started
}

func (s *serverState) stopListener() {
	if s.listener != nil {
		s.listener.stop()
		s.listener = nil
	}
}

func (d *Directory) listen(ctx context.Context, server Server, tried func()) {
	defer fault.LogPanic(ctx)
	for more := true; more; more = clock.Sleep(ctx, retryPause) {
		acknowledged := false
		onNotice := func(method string, _ mcp.Raw) {
			switch {
			case method == mcp.Acknowledged && !acknowledged:
				acknowledged = true
				d.catchUp(server)
				tried()
			case method == mcp.PromptsChanged && server.Prompts, method == mcp.ResourcesChanged && server.Resources:
				d.invalidate(server, method)
			}
		}
		if server.unavailable() == nil {
			request := wire.Call{Server: server.Name, Method: mcp.Listen}
			_, _ = server.Node.Link.Call(ctx, request, fleet.Caller{Notify: onNotice}) // it ends only by failing
		}
		tried()
	}
}

// catchUp finds out whether the lists that clients have seen changed while the server could not be heard.
func (d *Directory) catchUp(server Server) {
	d.mu.Lock()
	defer d.mu.Unlock()
	state := d.states[server]
	if state == nil {
		return
	}
	for method, l := range state.lists {
		if l.refresh != nil {
			l.refresh.outdated = true
		}
		d.startRefresh(server, method, l).announce = true
		if l.listing.Next != nil { // the rest of it is not kept, so it cannot be compared
			d.announce(server, kinds[method].changed)
		}
	}
}

func (d *Directory) invalidate(server Server, notification string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	state := d.states[server]
	if state == nil {
		return
	}
	for method, l := range state.lists {
		if kinds[method].changed == notification {
			l.expires = time.Time{}
			if l.refresh != nil {
				l.refresh.outdated = true
			}
		}
	}
	d.announce(server, notification)
}

// announce needs d.mu.
func (d *Directory) announce(server Server, notification string) {
	for f := range d.followers {
		f.changed(server, notification)
	}
}
