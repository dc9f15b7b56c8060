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

// instancePool runs a server once for each credential. The main server then only lists
// the tools and reports changes, so that what all credentials see depends on none of them.
type instancePool struct {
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
	// Guarded by instancePool.mu.
	users    int
	lastUsed time.Time
}

// run stops idle instances until ctx ends, and then all of them.
func (p *instancePool) run(ctx context.Context) {
	for sleep(ctx, time.Minute, nil) {
		p.stopIdle(time.Now().Add(-instanceIdleTimeout))
	}
	p.mu.Lock()
	p.workers.Close()
	for _, inst := range p.byCredential {
		p.remove(inst)
	}
	p.mu.Unlock()
	p.workers.Wait()
}

func (p *instancePool) stopIdle(since time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, inst := range p.byCredential {
		if inst.idle() && inst.lastUsed.Before(since) {
			p.remove(inst)
		}
	}
}

// remove needs p.mu.
func (p *instancePool) remove(inst *instance) {
	inst.stop()
	delete(p.byCredential, inst.credential)
	p.stopping = append(p.stopping, inst)
}

func (inst *instance) idle() bool { return inst.users == 0 && len(inst.parkedCalls()) == 0 }

func (inst *instance) parkedCalls() map[string]*parked {
	if session, _ := inst.current(); session != nil {
		return session.parkedCalls()
	}
	return nil
}

func (p *instancePool) call(ctx context.Context, call wire.Call, notify wire.Notify) (mcp.Raw, error) {
	inst := p.acquire(call)
	if inst == nil && !needsInstance(call) {
		return p.main.call(ctx, call, notify)
	}
	if inst == nil {
		session, err := p.main.ready(ctx)
		if err != nil {
			return nil, err
		}
		if inst, err = p.start(call.Credential, session.protocol); err != nil {
			return nil, err
		}
	}
	defer p.release(inst)
	return inst.call(ctx, call, notify)
}

// needsInstance is false for what passes nothing of a client's to the server.
func needsInstance(call wire.Call) bool {
	if call.Method == mcp.Listen {
		return call.LogLevel != "" || len(mcp.AsObject(call.Extra).Array("uris")) > 0
	}
	return call.Method != wire.Abandon && !call.IsSharedList()
}

// acquire returns the running instance that a call is for, if any. It stays until release.
func (p *instancePool) acquire(call wire.Call) *instance {
	p.mu.Lock()
	defer p.mu.Unlock()
	inst := p.byCredential[call.Credential]
	if call.Method == mcp.Listen && !needsInstance(call) {
		inst = p.ownerOfParked(mcp.AsObject(call.Extra).Text("requestState"))
	}
	if inst != nil {
		inst.users++
	}
	return inst
}

// ownerOfParked finds the instance of a parked call, whose watch names no credential. It needs p.mu.
func (p *instancePool) ownerOfParked(state string) *instance {
	for _, inst := range p.byCredential {
		if inst.parkedCalls()[state] != nil {
			return inst
		}
	}
	return nil
}

func (p *instancePool) release(inst *instance) {
	p.mu.Lock()
	defer p.mu.Unlock()
	inst.users--
	inst.lastUsed = time.Now()
}

// start is acquire for a credential that may have no instance yet.
func (p *instancePool) start(credential string, spoken protocol) (*instance, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if inst := p.byCredential[credential]; inst != nil {
		inst.users++
		return inst, nil
	}
	if len(p.byCredential) >= maxInstances && !p.evictIdle() {
		return nil, fault.New(fault.NodeBusy,
			"The MCP server %q runs once for each of %d other credentials, which is the limit, and all are in use. "+
				"The call did not run; try again later.", p.main.config.Name, maxInstances)
	}
	ctx, stop := context.WithCancel(context.Background())
	inst := &instance{
		Server: p.newServer(credential), credential: credential, stop: stop, done: make(chan struct{}), users: 1,
	}
	earlier := slices.Clone(p.stopping)
	started := p.workers.Go(func() {
		defer p.forget(inst)
		for _, other := range earlier { // they count until they have ended
			<-other.done
		}
		if ctx.Err() == nil {
			inst.run(ctx, spoken)
		}
	})
	if !started {
		stop()
		return nil, p.main.stopped(false)
	}
	p.byCredential[credential] = inst
	return inst, nil
}

func (p *instancePool) forget(inst *instance) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopping = slices.DeleteFunc(p.stopping, func(other *instance) bool { return other == inst })
	close(inst.done)
}

// evictIdle needs p.mu.
func (p *instancePool) evictIdle() (removed bool) {
	var oldest *instance
	for _, inst := range p.byCredential {
		if inst.idle() && (oldest == nil || inst.lastUsed.Before(oldest.lastUsed)) {
			oldest = inst
		}
	}
	if oldest != nil {
		p.remove(oldest)
	}
	return oldest != nil
}

func (p *instancePool) newServer(credential string) *Server {
	opts := p.main.opts
	opts.Changed = func() {}
	// The credential's streams that want only list changes stay with the main server.
	opts.listChanged = func(method string, params mcp.Object) {
		if session, _ := p.main.current(); session != nil {
			session.notifyWatchers(method, params, func(w *watcher) bool { return w.client.Credential == credential })
		}
	}
	return newServer(p.main.config, opts, p.main.retired)
}
