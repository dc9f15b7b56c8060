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
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	kib, mib     = 1 << 10, 1 << 20
	trialTimeout = 3 * time.Minute
)

// Options say what to try, and in how much memory.
type Options struct {
	CapMiB int
	// Only is a part of the names of the limits to try.
	Only string
}

// limit is one row of the report. Its nodes are plain ones.
type limit struct {
	name  string
	nodes int
	try   func(*trial)
}

// trial is one limit's own broker and nodes.
type trial struct {
	*client.Rig
	ctx   context.Context
	crowd stack.Crowd
	nodes int
	// crowded allows that one flood leaves no room for another.
	crowded bool

	mu       sync.Mutex
	outcomes []string
	failures []error
}

// Run tries each limit on a new broker within site, and prints a table.
func Run(ctx context.Context, site *stack.Site, opts Options, out io.Writer) error {
	chosen := slices.DeleteFunc(slices.Concat(edges(), floods()), func(l limit) bool {
		return !strings.Contains(strings.ToLower(l.name), strings.ToLower(opts.Only))
	})
	if len(chosen) == 0 {
		return fmt.Errorf("no limit has %q in its name", opts.Only)
	}
	fmt.Fprintf(out, "A watchdog kills the broker when it and its plugins have over %d MiB resident.\n\n", opts.CapMiB)
	fmt.Fprint(out, "| Limit | Outcomes | Peak, MiB | Serves after |\n|---|---|--:|---|\n")
	var failures []error
	for _, l := range chosen {
		if err := l.run(ctx, site, opts, out); ctx.Err() != nil {
			return ctx.Err()
		} else if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", l.name, err))
		}
	}
	return errors.Join(failures...)
}

func (l limit) run(ctx context.Context, within *stack.Site, opts Options, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	site := &stack.Site{Programs: within.Programs, Network: within.Network}
	if site.Dir, err = os.MkdirTemp(within.Dir, ""); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, site.Close()) }()
	t := &trial{ctx: ctx, nodes: l.nodes}
	// The watchdog is no cgroup, whose limit the broker would find by itself.
	if t.Rig, err = client.Start(ctx, site, "--memory", fmt.Sprint(opts.CapMiB, "MiB")); err != nil {
		return err
	}
	defer t.HangUp()
	dog := watch(t.Broker.Process, int64(opts.CapMiB))
	if t.crowd, err = t.addNodes(plainNodes, l.nodes+1); err == nil {
		l.try(t)
	}
	peak := dog.peak.Load() / kib // before the largest messages of the check raise it
	if err == nil {
		err = t.serves()
	}
	overCap := dog.stop()
	fmt.Fprintf(out, "| %s | %s | %d | %s |\n", l.name, strings.Join(t.outcomes, "; "), peak,
		map[bool]string{true: "yes", false: "**no**"}[err == nil])
	return cmp.Or(overCap, errors.Join(append(t.failures, err)...))
}

// addNodes must not run beside other work, since it starts a process.
func (t *trial) addNodes(name string, count int) (stack.Crowd, error) {
	crowd := stack.Crowd{Name: name, Count: count, Transport: wire.TransportTCP, Endpoint: t.Broker.Endpoint()}
	if _, err := t.Broker.StartCrowd(crowdRole, crowd); err != nil {
		return crowd, err
	}
	return crowd, t.AwaitLinks(t.ctx, wire.TransportTCP, t.crowd.Count+count)
}

// serves has large messages too, for which memory must have been given back.
func (t *trial) serves() error {
	return cmp.Or(
		t.request(0, maxRequest).Err(), t.result(0, maxResult, 0).Err(), t.Client(0).Call(t.ctx, "recall_search",
			`{"query":"anything"}`).Err(),
		t.undamaged(),
	)
}

// undamaged fails if a plugin has crashed.
func (t *trial) undamaged() error {
	var plugins []struct {
		Name     string
		Restarts int
	}
	err := t.Broker.Manage(t.ctx, &plugins, "plugin", "list")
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
func (t *trial) expect(what string, code fault.Code, answer client.Answer) {
	t.expectAll(what, []client.Answer{answer}, code)
}

// expectAll reports answers, of which some must have the first code, and the rest any of the codes.
func (t *trial) expectAll(what string, answers []client.Answer, codes ...fault.Code) {
	counts := map[fault.Code]int{}
	for _, answer := range answers {
		counts[answer.Code]++
		if counts[answer.Code] == 1 && !slices.Contains(codes, answer.Code) {
			t.fail(fmt.Errorf("%s: wanted %v, got %v", what, codes, answer))
		}
	}
	if counts[codes[0]] == 0 && len(answers) > 1 && !t.crowded {
		t.fail(fmt.Errorf("%s: none was %s", what, codes[0]))
	}
	var parts []string
	for _, code := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, string(code))
		if len(answers) > 1 {
			parts[len(parts)-1] = fmt.Sprint(counts[code], " ", code)
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.outcomes = append(t.outcomes, what+": "+strings.Join(parts, ", "))
}

// atOnce makes count requests side by side.
func atOnce(count int, request func(i int) client.Answer) []client.Answer {
	answers := make([]client.Answer, count)
	var running sync.WaitGroup
	for i := range count {
		running.Go(func() { answers[i] = request(i) })
	}
	running.Wait()
	return answers
}

func inTurn(count int, request func(i int) client.Answer) (answers []client.Answer) {
	for i := range count {
		answers = append(answers, request(i))
	}
	return answers
}

func (t *trial) pause(d time.Duration) {
	_ = proc.Sleep(t.ctx, d) // the next request reports it
}
