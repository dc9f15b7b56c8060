package upstream

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/group"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	maxInstances = 16
	// instanceIdleTimeout is long, since a process may hold its credential's state, such as a browser's tabs.
	instanceIdleTimeout = 30 * time.Minute
)

// instances runs a server once for each credential. The main server then only lists
// the tools and reports changes, so that what all credentials see depends on none of them.
type instances struct {
	main    *Server
	workers group.Group

	mu           sync.Mutex
	byCredential map[string]*instance
	stopping     []*instance
}

type instance struct {
	*Server
	credential string
	stop       context.CancelFunc
	done       chan struct{}
	// Guarded by instances.mu.
	users    int
	lastUsed time.Time
}

// run stops idle instances until ctx ends, and then all.
func (all *instances) run(ctx context.Context) {
	for sleep(ctx, time.Minute, nil) {
		all.stopIdle(time.Now().Add(-instanceIdleTimeout))
	}
	all.mu.Lock()
	all.workers.Close()
	for _, one := range all.byCredential {
		all.remove(one)
	}
	all.mu.Unlock()
	all.workers.Wait()
}

func (all *instances) stopIdle(since time.Time) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, one := range all.byCredential {
		if one.idle() && one.lastUsed.Before(since) {
			all.remove(one)
		}
	}
}

// remove needs all.mu.
func (all *instances) remove(one *instance) {
	one.stop()
	delete(all.byCredential, one.credential)
	all.stopping = append(all.stopping, one)
}

func (one *instance) idle() bool {
	return one.users == 0 && !one.hasParked(func(string) bool { return true })
}

func (one *instance) hasParked(matches func(state string) bool) bool {
	session, _ := one.current()
	if session == nil {
		return false
	}
	session.mu.Lock()
	defer session.mu.Unlock()
	for state := range session.parked {
		if matches(state) {
			return true
		}
	}
	return false
}

func (all *instances) call(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	one := all.use(call)
	if one == nil && !needsInstance(call) {
		return all.main.call(ctx, call, notify)
	}
	if one == nil {
		session, err := all.main.ready(ctx)
		if err != nil {
			return nil, err
		}
		one, err = all.start(call.Credential, session.version == mcp.Modern)
		if err != nil {
			return nil, err
		}
	}
	defer all.release(one)
	return one.call(ctx, call, notify)
}

// needsInstance is false for what passes nothing of a client's to the server.
func needsInstance(call wire.Call) bool {
	if call.Method == mcp.Listen {
		return call.LogLevel != "" || len(mcp.AsObject(call.Extra).Array("uris")) > 0
	}
	return call.Method != wire.Abandon
}

// use returns the running instance that a call is for, if any. It stays until release.
func (all *instances) use(call wire.Call) *instance {
	all.mu.Lock()
	defer all.mu.Unlock()
	one := all.byCredential[call.Credential]
	if call.Method == mcp.Listen && !needsInstance(call) {
		one = all.parking(mcp.AsObject(call.Extra).Text("requestState"))
	}
	if one != nil {
		one.users++
	}
	return one
}

// parking finds the instance of a parked call, whose watch names no credential. It needs all.mu.
func (all *instances) parking(state string) *instance {
	for _, one := range all.byCredential {
		if one.hasParked(func(other string) bool { return other == state }) {
			return one
		}
	}
	return nil
}

func (all *instances) release(one *instance) {
	all.mu.Lock()
	defer all.mu.Unlock()
	one.users--
	one.lastUsed = time.Now()
}

// start is use for a credential that may have no instance yet.
func (all *instances) start(credential string, modern bool) (*instance, error) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if one := all.byCredential[credential]; one != nil {
		one.users++
		return one, nil
	}
	if len(all.byCredential) >= maxInstances && !all.removeLongestIdle() {
		return nil, fault.New(fault.NodeBusy,
			"The MCP server %q runs once for each of %d other credentials, which is the limit, and all are in use. "+
				"The call did not run; try again later.", all.main.config.Name, maxInstances)
	}
	ctx, stop := context.WithCancel(context.Background())
	one := &instance{
		Server: all.newServer(credential), credential: credential, stop: stop, done: make(chan struct{}), users: 1,
	}
	earlier := slices.Clone(all.stopping)
	started := all.workers.Go(func() {
		defer all.forget(one)
		for _, other := range earlier { // they count until they have ended
			<-other.done
		}
		if ctx.Err() == nil {
			one.run(ctx, modern)
		}
	})
	if !started {
		stop()
		return nil, all.main.stopped(false)
	}
	all.byCredential[credential] = one
	return one, nil
}

func (all *instances) forget(one *instance) {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.stopping = slices.DeleteFunc(all.stopping, func(other *instance) bool { return other == one })
	close(one.done)
}

// removeLongestIdle needs all.mu.
func (all *instances) removeLongestIdle() (removed bool) {
	var oldest *instance
	for _, one := range all.byCredential {
		if one.idle() && (oldest == nil || one.lastUsed.Before(oldest.lastUsed)) {
			oldest = one
		}
	}
	if oldest != nil {
		all.remove(oldest)
	}
	return oldest != nil
}

func (all *instances) newServer(credential string) *Server {
	opts := all.main.opts
	opts.Changed = func() {}
	// The credential's streams that want only list changes stay with the main server.
	opts.listChanged = func(method string, params mcp.Object) {
		if session, _ := all.main.current(); session != nil {
			session.tell(method, params, func(w *watcher) bool { return w.client.Credential == credential })
		}
	}
	return newServer(all.main.config, opts, all.main.retired)
}
