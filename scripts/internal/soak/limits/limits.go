//go:build linux

// Package limits tries a broker's limits, from below and above, under a cap on its memory.
package limits

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	kib          = 1 << 10
	mib          = 1 << 20
	trialTimeout = 3 * time.Minute
)

// Options say what to try, and in how much memory.
type Options struct {
	CapMiB int
	// Only is a part of the names of the limits to try.
	Only string
}

// scenario is one row of the report. Its nodes are plain ones.
type scenario struct {
	name  string
	nodes int
	try   func(*trial)
}

// trial is one scenario's own broker and nodes.
type trial struct {
	*stack.Broker
	ctx   context.Context
	group stack.NodeGroup
	nodes int
	// mayStarve accepts that one flood leaves no memory for another.
	mayStarve bool

	mu       sync.Mutex
	outcomes []string
	failures []error
}

// Run tries each limit on a new broker inside env, and prints a table.
func Run(ctx context.Context, env *stack.Env, opts Options, out io.Writer) error {
	chosen := slices.DeleteFunc(slices.Concat(edges(), floods()), func(s scenario) bool {
		return !strings.Contains(strings.ToLower(s.name), strings.ToLower(opts.Only))
	})
	if len(chosen) == 0 {
		return fmt.Errorf("no limit has %q in its name", opts.Only)
	}
	fmt.Fprintf(out, "A watchdog kills the broker when it and its plugins have over %d MiB resident.\n\n", opts.CapMiB)
	fmt.Fprint(out, "| Limit | Outcomes | Peak, MiB | Serves after |\n|---|---|--:|---|\n")
	var failures []error
	for _, s := range chosen {
		err := s.run(ctx, env, opts, out)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", s.name, err))
		}
	}
	return errors.Join(failures...)
}

func (s scenario) run(ctx context.Context, parent *stack.Env, opts Options, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	env, err := stack.NewEnv(parent.Dir, parent.Network)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, env.Close()) }()
	t := &trial{ctx: ctx, nodes: s.nodes}
	// The watchdog is no cgroup, whose limit the broker would find by itself.
	if t.Broker, err = env.StartBroker(ctx, "--memory", fmt.Sprint(opts.CapMiB, "MiB")); err != nil {
		return err
	}
	if err := t.AwaitReady(ctx); err != nil {
		return err
	}
	defer t.CloseIdleConnections()
	guard := watch(t.Process, int64(opts.CapMiB))
	if t.group, err = t.addNodes(plainNodes, s.nodes+1); err == nil {
		s.try(t)
	}
	peak := guard.peak.Load() / kib // before the largest messages of the check raise it
	if err == nil {
		err = t.checkServing()
	}
	overCap := guard.stop()
	serves := "yes"
	if err != nil {
		serves = "**no**"
	}
	fmt.Fprintf(out, "| %s | %s | %d | %s |\n", s.name, strings.Join(t.outcomes, "; "), peak, serves)
	return cmp.Or(overCap, errors.Join(append(t.failures, err)...))
}

// addNodes must not run beside other work, since it starts a process.
func (t *trial) addNodes(name string, count int) (stack.NodeGroup, error) {
	group := stack.NodeGroup{Name: name, Count: count, Transport: wire.TransportTCP, Endpoint: t.Endpoint()}
	if _, err := t.StartNodeGroup(nodeGroupRole, group); err != nil {
		return group, err
	}
	return group, t.AwaitLinks(t.ctx, wire.TransportTCP, t.group.Count+count)
}

// checkServing sends the largest messages too, for which memory must have been given back.
func (t *trial) checkServing() error {
	return cmp.Or(
		t.request(0, maxRequest).Err(),
		t.result(0, maxResult, 0).Err(),
		t.call(0, "recall_search", `{"query":"anything"}`).Err(),
		t.checkPlugins(),
	)
}

// checkPlugins fails if a plugin has crashed.
func (t *trial) checkPlugins() error {
	plugins, err := t.Plugins(t.ctx)
	for _, plugin := range plugins {
		if plugin.Restarts > 0 {
			return fmt.Errorf("the plugin %s was restarted", plugin.Name)
		}
	}
	return err
}

func (t *trial) fail(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err != nil {
		t.failures = append(t.failures, err)
	}
}

// expect reports one answer, which must have the code.
func (t *trial) expect(what string, code fault.Code, result client.Result) {
	t.expectAll(what, []client.Result{result}, code)
}

// expectAll reports answers, of which some must have the first code, and the rest any of the codes.
func (t *trial) expectAll(what string, results []client.Result, codes ...fault.Code) {
	counts := map[fault.Code]int{}
	for _, result := range results {
		counts[result.Code]++
		if counts[result.Code] == 1 && !slices.Contains(codes, result.Code) {
			t.fail(fmt.Errorf("%s: wanted %v, got %v", what, codes, result))
		}
	}
	if counts[codes[0]] == 0 && len(results) > 1 && !t.mayStarve {
		t.fail(fmt.Errorf("%s: none was %s", what, codes[0]))
	}
	var parts []string
	for _, code := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, string(code))
		if len(results) > 1 {
			parts[len(parts)-1] = fmt.Sprint(counts[code], " ", code)
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.outcomes = append(t.outcomes, what+": "+strings.Join(parts, ", "))
}

// concurrently makes count requests side by side.
func concurrently(count int, request func(i int) client.Result) []client.Result {
	results := make([]client.Result, count)
	var running sync.WaitGroup
	for i := range count {
		running.Go(func() { results[i] = request(i) })
	}
	running.Wait()
	return results
}

func sequentially(count int, request func(i int) client.Result) (results []client.Result) {
	for i := range count {
		results = append(results, request(i))
	}
	return results
}

const watchEvery = 5 * time.Millisecond

// watchdog stands in for a cgroup's OOM killer, and needs no privilege.
type watchdog struct {
	end     context.CancelFunc
	running sync.WaitGroup
	// peak is in KiB.
	peak    atomic.Int64
	overCap error
}

// watch counts the broker's peak as the kernel records it, so that it misses none, and the
// anonymous memory of the plugins, which share the broker's program file.
func watch(broker *proc.Process, capMiB int64) *watchdog {
	ctx, end := context.WithCancel(context.Background())
	w := &watchdog{end: end}
	plugins := broker.Descendants()
	w.running.Go(func() {
		for more := true; more && w.overCap == nil; {
			more = clock.Sleep(ctx, watchEvery)
			own, _ := proc.MemoryOf(broker.PID()) // an exit fails the trial anyway
			total := own.Peak
			for _, pid := range plugins {
				resident, _ := proc.MemoryOf(pid) // likewise
				total += resident.Anonymous
			}
			w.peak.Store(max(w.peak.Load(), int64(total)))
			if int64(total) > capMiB*kib {
				killed := fmt.Errorf("killed at %.0f MiB, %.0f of them the broker's own", total/kib, own.Peak/kib)
				w.overCap = errors.Join(killed, syscall.Kill(broker.PID(), syscall.SIGKILL))
			}
		}
	})
	return w
}

func (w *watchdog) stop() (overCap error) {
	w.end()
	w.running.Wait()
	return w.overCap
}
