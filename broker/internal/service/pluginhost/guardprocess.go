package pluginhost

import (
	"context"
	"crypto/sha256"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/hostcore"
)

// reportInterval is how often the leader hears what a guard process has printed.
const reportInterval = 200 * time.Millisecond

// guarding is a plugin's process that only gives verdicts. Every broker of a cluster has one, so that a call to a node
// depends on no other broker. Whenever it is not ready, or is out of date, the leader's process gives them instead.
type guarding struct {
	keeping sync.Once
	// target is what the process must have been started for, or nil if there must be none.
	target  atomic.Pointer[guardTarget]
	changed chan struct{}
	history history
	// awaited is set from the broker's start until its first process is ready, or has failed.
	awaited atomic.Bool

	// These need plugin.mu.
	settings [sha256.Size]byte // their revision
	sha256   string            // of the program in use
	process  *process
	serves   *guardTarget
	// untilNext ends when the next process is ready.
	untilNext context.Context
	nextReady context.CancelFunc
}

type guardTarget struct {
	version  *version
	settings [sha256.Size]byte
}

// publishGuardTargets has each guard process replaced if its plugin or the settings have changed.
func (h *Host) publishGuardTargets() {
	if h.opts.Cluster == nil || !h.started.Load() {
		return
	}
	for _, p := range h.sorted() {
		p.mu.Lock()
		v, g := p.version.Load(), &p.guarding
		next := &guardTarget{v, g.settings}
		migrating := p.migrating || !h.leads() && h.bulletin.Load().Plugins[p.name].Migrating
		if !v.enabled || len(v.GetGuards()) == 0 || migrating {
			next = nil
			g.awaited.Store(false)
		}
		if old := g.target.Load(); old == nil || next == nil || *old != *next {
			g.target.Store(next)
			clock.Wake(g.changed)
		}
		p.mu.Unlock()
		if next != nil {
			g.keeping.Do(func() {
				h.workers.Go(p.keepGuarding)
				h.workers.Go(p.keepReporting)
			})
		}
	}
}

// judging runs one verdict.
func (p *plugin) judging(ctx context.Context, caller string, do func(*hostcore.Instance) ([]byte, error)) error {
	if p.host.opts.Cluster == nil {
		_, err := p.call(ctx, caller, do)
		return err
	}
	if err := p.calls.begin(p.name, caller); err != nil {
		return err
	}
	defer p.calls.end(caller)
	t, err := p.acquireJudge(ctx)
	if err != nil {
		return err
	}
	defer t.release()
	_, err = do(t.instance)
	return err
}

// acquireJudge returns a turn with the guard process or with the leader's, whichever is ready first. ctx must end after
// the turn.
func (p *plugin) acquireJudge(ctx context.Context) (turn, error) {
	for g := &p.guarding; ; {
		p.mu.Lock()
		if g.process != nil && g.process.ctx.Err() == nil && g.serves == g.target.Load() {
			defer p.mu.Unlock()
			return g.process.take(callWork), nil
		}
		untilNext := g.untilNext
		p.mu.Unlock()
		waiting, giveUp := context.WithCancel(ctx)
		stop := context.AfterFunc(untilNext, giveUp)
		t, err := p.acquire(waiting, callWork)
		if stop() {
			return t, err
		} else if err == nil {
			t.release()
		}
	}
}

// exceptLongestStorageWait puts off a verdict's timer by its longest use of the storage, so that a call waits for a
// database that is restarting. It would otherwise fail, or get past a guard that may be skipped.
// Uses that overlap count as one.
func exceptLongestStorageWait(ctx context.Context, timer *time.Timer, due time.Time) (begin func() (end func())) {
	var mu sync.Mutex
	var open int
	var began time.Time
	var longest time.Duration
	return func() func() {
		mu.Lock()
		defer mu.Unlock()
		if open++; open == 1 && ctx.Err() == nil {
			began = time.Now()
			timer.Reset(time.Until(due.Add(postgres.OutageTimeout)))
		}
		return func() {
			mu.Lock()
			defer mu.Unlock()
			if open--; open == 0 && ctx.Err() == nil {
				longest = max(longest, time.Since(began))
				timer.Reset(time.Until(due.Add(longest)))
			}
		}
	}
}

// awaitPausedGuards waits for the last verdicts of the processes that must make way, as for a migration.
func (h *Host) awaitPausedGuards(ctx context.Context) {
	for _, p := range h.sorted() {
		p.mu.Lock()
		process := p.guarding.process
		p.mu.Unlock()
		if process != nil && p.guarding.target.Load() == nil && p.version.Load().enabled {
			process.awaitIdle(ctx, callWork)
		}
	}
}

// endGuarding uninstalls the plugin, and waits until its guard process can write no more.
func (p *plugin) endGuarding() {
	p.uninstall()
	p.mu.Lock()
	process := p.guarding.process
	p.mu.Unlock()
	if process != nil {
		process.stopAndWait()
	}
}

// keepGuarding keeps a process for the target, until the plugin is removed.
func (p *plugin) keepGuarding() {
	g := &p.guarding
	for failures := 0; p.installed.Err() == nil; {
		var again <-chan time.Time
		if target := g.target.Load(); target != nil {
			began := time.Now()
			err := p.guardFor(target)
			g.awaited.Store(false)
			if err == nil || time.Since(began) > stableAfter {
				failures = 0
			}
			if err == nil || p.installed.Err() != nil {
				continue
			}
			pause := restartDelay(failures)
			failures, again = failures+1, time.After(pause)
			p.log.Error().Err(err).Stringer("again_in", pause).Msg("a plugin's guard process failed")
			g.history.note(zerolog.ErrorLevel, "the guard process failed, and starts again in %v: %v", pause, err)
		}
		select {
		case <-again:
		case <-g.changed:
		case <-p.installed.Done():
		}
	}
}

// guardFor runs one process, until it fails or the target changes.
func (p *plugin) guardFor(target *guardTarget) error {
	g := &p.guarding
	p.update(func() { g.sha256 = target.version.sha256 })
	defer clock.Wake(p.host.wake.files)
	defer p.update(func() { g.process, g.sha256 = nil, "" })
	out := newOutput(p.log)
	out.history = &g.history
	process, declaration, err := p.launchInstalled(p.installed, target.version, out)
	if err == nil {
		err = process.join(p.installed, p, declaration)
	}
	if err != nil {
		if g.target.Load() != target { // it may have met the next version's data
			return nil
		}
		return err
	}
	p.update(func() {
		g.process, g.serves = process, target
		g.nextReady()
		g.untilNext, g.nextReady = context.WithCancel(context.Background())
	})
	g.awaited.Store(false)
	g.history.note(zerolog.InfoLevel, "guard process %d is running", process.child.pid())
	for g.target.Load() == target && p.installed.Err() == nil {
		select {
		case <-g.changed:
		case <-p.installed.Done():
		case <-process.gone:
			return context.Cause(process.ctx)
		}
	}
	// Disabling a plugin ends its open calls.
	for process.open[callWork].Load() > 0 && p.version.Load().enabled {
		if !clock.Sleep(p.installed, idlePoll) {
			break
		}
	}
	process.stopAndWait()
	return nil
}

// keepReporting passes the guard process's output to the leader, whose log covers all brokers.
func (p *plugin) keepReporting() {
	for cursor := int64(0); clock.Sleep(p.installed, reportInterval); {
		page := p.guarding.history.unparsed(cursor, MaxLogLines)
		for i := range page.Lines {
			page.Lines[i].GuardsOf = p.host.opts.Cluster.Self()
		}
		if len(page.Lines) > 0 &&
			!errors.Is(p.host.tell(p.installed, "guard-lines", order{Name: p.name, Lines: page.Lines}), errNoLeader) {
			cursor = page.Cursor
		}
	}
}

func (h *Host) takeGuardLines(_ context.Context, o order) (any, error) {
	p, err := h.find(o.Name)
	if err != nil {
		return nil, err
	}
	for _, line := range o.Lines {
		p.history.append(line)
	}
	return nil, nil
}

// failuresMethod returns the latest failure of each guard, by its full name.
const failuresMethod cluster.Method[struct{}, map[string]*GuardFailure] = "plugins/guard-failures"

func (h *Host) guardFailures(context.Context, struct{}) (map[string]*GuardFailure, error) {
	failures := map[string]*GuardFailure{}
	for _, g := range h.guardsInOrder() {
		if g.LastFailure != nil {
			failures[g.Name] = g.LastFailure
		}
	}
	return failures, nil
}

// gatherGuardFailures has the leader's status cover the brokers that answer in time.
func (h *Host) gatherGuardFailures(ctx context.Context) {
	if h.opts.Cluster == nil || !h.leads() || len(h.guardsInOrder()) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, statusTimeout/2)
	defer cancel()
	for _, answer := range failuresMethod.Gather(ctx, h.opts.Cluster, struct{}{}) {
		for name, failure := range answer.Value {
			plugin, guard, _ := strings.Cut(name, ".")
			p, err := h.find(plugin)
			if err != nil {
				continue
			}
			known, _ := p.guardFailures.Load(guard)
			if known == nil || known.(*GuardFailure).Time.Before(failure.Time) {
				p.guardFailures.Store(guard, failure)
			}
		}
	}
}
