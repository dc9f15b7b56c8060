package pluginhost

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
	"google.golang.org/protobuf/proto"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fair"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/hostcore"
)

const (
	minRestartDelay = 100 * time.Millisecond
	maxRestartDelay = 30 * time.Second
	// A process that lived for stableAfter restarts as if it had never failed.
	stableAfter = 30 * time.Second
	// After so many failures in a row, calls no longer wait for the next start.
	crashLoopFailures = 5
)

// version is what is installed under a plugin's name. It never changes.
type version struct {
	*hostcore.Declaration
	program
	enabled    bool
	deployment string
}

// plugin is one installed plugin, through all its processes and versions.
type plugin struct {
	host      *Host
	name      string
	log       zerolog.Logger
	history   history
	state     *hostcore.State
	self      *authn.Principal
	installed context.Context
	uninstall context.CancelFunc
	version   atomic.Pointer[version]
	// started is set once a process has got ready.
	started atomic.Bool
	// configuring keeps a start and a change of settings apart.
	configuring sync.Mutex
	// accepting keeps events from being stored once the plugin is disabled, since its data may be purged next.
	accepting sync.Mutex
	// calls and requests are open at the plugin; outbound are its own calls, by the caller that they are for.
	calls, requests, outbound openRequests
	// guardFailures has the latest *GuardFailure of each guard, by its name.
	guardFailures sync.Map
	guarding      guarding

	// Guarded by Host.managing.
	endSupervisor func() // nil while there is none
	draining      []*process

	mu        sync.Mutex
	current   *process // the one that takes calls, or nil
	migrating bool     // calls wait, for a migration
	changed   chan struct{}
	failures  int // in a row
	restarts  int
	lastError string
	lastLines []string
}

// update changes the plugin's state, and wakes the calls that wait.
func (p *plugin) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	if p.current != nil {
		p.started.Store(true)
	}
	close(p.changed)
	p.changed = make(chan struct{})
}

func (p *plugin) running() *process {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.current
}

// supervise keeps a process running, until stopSupervising. That leaves the process alone.
func (p *plugin) supervise() {
	if p.endSupervisor != nil {
		return
	}
	ctx, cancel := context.WithCancel(p.host.ctx)
	var supervisor sync.WaitGroup
	p.endSupervisor = func() {
		cancel()
		supervisor.Wait()
	}
	supervisor.Go(func() {
		for {
			var err error
			process := p.running()
			if process == nil {
				process, err = p.startInstalled(ctx)
			}
			if err == nil {
				err = process.watch(ctx, p.log)
			}
			if ctx.Err() != nil || !clock.Sleep(ctx, p.failed(process, err)) {
				return
			}
		}
	})
}

func (p *plugin) stopSupervising() {
	if p.endSupervisor != nil {
		p.endSupervisor()
		p.endSupervisor = nil
	}
}

// startInstalled returns the process even if it failed, for its last output.
func (p *plugin) startInstalled(ctx context.Context) (*process, error) {
	v := p.version.Load()
	out := newOutput(p.log)
	out.attach(p)
	process, declaration, err := p.launchInstalled(ctx, v, out)
	if err != nil {
		return process, err
	}
	p.configuring.Lock()
	defer p.configuring.Unlock()
	if err := process.start(ctx, p, declaration, p.state.KV.Update); err != nil {
		return process, err
	}
	p.update(func() { p.current = process })
	clock.Wake(p.host.wake.bulletin)
	p.log.Info().Int("pid", process.child.pid()).Msg("plugin is running")
	p.noteRunning(process)
	return process, nil
}

func (p *plugin) launchInstalled(
	ctx context.Context, v *version, out *output,
) (*process, *hostcore.Declaration, error) {
	process, declaration, err := p.host.launch(ctx, v.program, out)
	if err == nil && !proto.Equal(v.Manifest, declaration.Manifest) {
		process.stopAndWait()
		err = errors.New("it describes itself otherwise than when it was installed; install it again")
	}
	return process, declaration, err
}

func restartDelay(failures int) time.Duration {
	return min(minRestartDelay<<min(failures, 16), maxRestartDelay)
}

func (p *plugin) noteRunning(process *process) {
	p.history.note(zerolog.InfoLevel, "process %d is running", process.child.pid())
}

// failed records a failure, and returns the pause before the next start.
func (p *plugin) failed(process *process, cause error) (pause time.Duration) {
	p.update(func() {
		p.current = nil
		p.lastError = cause.Error()
		p.lastLines = process.lastLines()
		if process != nil && time.Since(process.startedAt) > stableAfter {
			p.failures = 0
		}
		pause = restartDelay(p.failures)
		p.failures++
		p.restarts++
	})
	clock.Wake(p.host.wake.bulletin)
	p.log.Error().Err(cause).Stringer("again_in", pause).Msg("plugin failed")
	p.history.note(zerolog.ErrorLevel, "the plugin failed, and starts again in %v: %v", pause, cause)
	return pause
}

// ready reports whether a process takes calls now. The caller holds p.mu.
func (p *plugin) ready() bool { return p.current != nil && !p.migrating && p.current.ctx.Err() == nil }

// turn is leave to give a process one piece of work. It must be released.
type turn struct {
	instance *hostcore.Instance
	// requests ends when a request to a route must.
	requests context.Context
	// The process is this broker's, or else giveBack is set.
	process  *process
	kind     workKind
	giveBack func()
}

func (t turn) release() {
	if t.giveBack != nil {
		t.giveBack()
	} else {
		t.process.open[t.kind].Add(-1)
	}
}

// acquireHere returns a turn with this broker's process. It waits for one that is starting, and as long as a migration
// takes.
func (p *plugin) acquireHere(ctx context.Context, kind workKind) (turn, error) {
	var timeout <-chan time.Time
	for {
		p.mu.Lock()
		if p.ready() {
			defer p.mu.Unlock()
			return p.current.take(kind), nil
		}
		migrating := p.migrating
		looping := p.failures >= crashLoopFailures
		changed := p.changed
		p.mu.Unlock()
		switch {
		case !p.host.leads():
			return turn{}, errNotLeading
		case migrating:
			timeout = nil
		case looping || !p.version.Load().enabled || p.host.ctx.Err() != nil:
			return turn{}, p.unavailable()
		case timeout == nil:
			timeout = time.After(p.host.opts.Timeout)
		}
		select {
		case <-changed:
		case <-timeout:
			return turn{}, p.unavailable()
		case <-p.host.ctx.Done():
			return turn{}, p.unavailable()
		case <-ctx.Done():
			return turn{}, context.Cause(ctx)
		}
	}
}

func (p *plugin) unavailable() error {
	return fault.New(fault.PluginUnavailable,
		`The plugin %s is not running, so nothing was run. An admin sees why in "nexusd plugin list".`, p.name)
}

// call runs one call on the current process, and never again on another.
func (p *plugin) call(ctx context.Context, caller string, do func(*hostcore.Instance) ([]byte, error)) ([]byte, error) {
	if err := p.calls.begin(p.name, caller); err != nil {
		return nil, err
	}
	defer p.calls.end(caller)
	process, err := p.acquire(ctx, callWork)
	if err != nil {
		return nil, err
	}
	defer process.release()
	return do(process.instance)
}

// openRequests counts one kind of work that callers have open at a plugin. Anonymous callers count as one.
type openRequests struct {
	mu    sync.Mutex
	usage fair.Usage
}

// begin needs an end, unless it fails.
func (o *openRequests) begin(plugin, callerID string) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.usage.Take(hostcore.MaxOpen, callerID, 1) {
		return nil
	}
	return fault.New(fault.RateLimited,
		"This caller has %d requests open at the plugin %s, which is its share. Nothing was run; try again shortly.",
		o.usage.Held(callerID), plugin)
}

func (o *openRequests) end(callerID string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.usage.Release(callerID, 1)
}
