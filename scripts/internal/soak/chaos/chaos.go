//go:build linux

// Package chaos keeps a fleet under load while its parts are killed,
// and checks that nothing was lost, repeated or leaked.
package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	// rounds divide the last third, in which the broker is not killed. Each ends with a sample at rest.
	rounds = 6
	// firstStableRound is the first round in which the bundled plugins live too, and only the installed one is killed.
	firstStableRound = 2
	// setupTimeout bounds all that is not load.
	setupTimeout = 20 * time.Minute
)

// Options say how long and how large.
type Options struct {
	// Duration is for Run, Kills for RunKills, and Rounds for RunCluster.
	Duration      time.Duration
	Kills, Rounds int
	Nodes         int
	Seed          uint64
}

type soak struct {
	*stack.Broker
	Options
	out    io.Writer
	start  time.Time
	fleet  fleet
	ledger *ledger
	faults faults
	series []*series
	// layouts are by program.
	layouts map[string]layout
	// streams counts the random sources that have been handed out.
	streams uint64
}

func newSoak(opts Options, out io.Writer) *soak {
	s := &soak{Options: opts, out: out, start: time.Now(), ledger: newLedger()}
	s.faults.killsOf = map[string]int{}
	return s
}

// Run soaks a broker in env, prints what it finds, and fails unless all is well.
func Run(ctx context.Context, env *stack.Env, opts Options, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, opts.Duration+setupTimeout)
	defer cancel()
	s := newSoak(opts, out)
	s.logf("seed %d, %d nodes, %v under load", opts.Seed, opts.Nodes, opts.Duration)
	if s.Broker, err = env.StartBroker(ctx); err != nil {
		return err
	}
	defer s.fleet.close()
	err = cmp.Or(s.AwaitReady(ctx), s.findLayouts(), s.InstallHello(ctx), s.startFleet(ctx, max(s.Nodes/10, 2)),
		s.seedRecall(ctx))
	if err != nil {
		return err
	}
	return s.conclude(ctx, s.runRounds(ctx), s.report)
}

// conclude prints the report and the findings of a run that has ended with err.
func (s *soak) conclude(ctx context.Context, err error, report func()) error {
	l := s.ledger
	if errors.Is(ctx.Err(), context.Canceled) {
		return err
	}
	if err != nil {
		l.addFinding("the run was cut short", "%v", err)
	}
	report()
	for _, what := range slices.Sorted(maps.Keys(l.findings)) {
		fmt.Fprintf(s.out, "\nFAILED, %d times: %s\n  %s\n", l.findings[what].count, what,
			strings.Join(l.findings[what].examples, "\n  "))
	}
	if len(l.findings) > 0 {
		return fmt.Errorf("failed, with seed %d", s.Seed)
	}
	fmt.Fprintln(s.out, "\nPassed.")
	return nil
}

func (s *soak) runRounds(ctx context.Context) error {
	if err := s.runPhase(ctx, s.Duration*2/3, faultTargets{broker: true, bundled: true}); err != nil {
		return err
	}
	for round := range rounds {
		if err := s.runPhase(ctx, s.Duration/3/rounds, faultTargets{bundled: round < firstStableRound}); err != nil {
			return err
		}
		if err := s.sample(ctx); err != nil {
			return err
		}
		s.logf("quiet sample %d of %d", round+1, rounds)
	}
	// What is read back must come from the disk.
	if err := s.Stop(ctx, syscall.SIGKILL); err != nil {
		return err
	}
	if err := s.restartBroker(ctx); err != nil {
		return err
	}
	marks, err := s.collectMarks(ctx)
	if err != nil {
		return err
	}
	s.ledger.reconcile(marks)
	return cmp.Or(s.Env.Check(), s.Stop(ctx, syscall.SIGTERM))
}

// runPhase runs load and faults for a while, and returns when every request has its answer.
func (s *soak) runPhase(ctx context.Context, length time.Duration, scope faultTargets) error {
	running, end := context.WithTimeout(ctx, length)
	var workers sync.WaitGroup
	defer workers.Wait()
	defer end()
	s.startLoad(ctx, running, &workers)
	cuts := s.random()
	workers.Go(func() { s.cutLinks(running, cuts, 0.01) })
	return s.killProcesses(ctx, running, scope)
}

// random returns a source of its own for one goroutine.
func (s *soak) random() *rand.Rand {
	s.streams++
	return rand.New(rand.NewPCG(s.Seed, s.streams))
}

func (s *soak) logf(format string, args ...any) {
	fmt.Fprintf(s.out, "%6.0fs  %s\n", time.Since(s.start).Seconds(), fmt.Sprintf(format, args...))
}

// report also fails a run that has tested too little to mean anything.
func (s *soak) report() {
	l := s.ledger
	f := &s.faults
	fmt.Fprintf(s.out,
		"\nThe broker was killed %d times and stopped %d times, plugins were killed %d times, and %d TCP and %d "+
			"QUIC connections were cut.\n",
		f.kills, f.stops, f.pluginKills, f.tcpCuts, f.quicCuts)
	if min(f.kills, f.stops, f.pluginKills, f.tcpCuts, f.quicCuts) == 0 {
		l.addFinding("a kind of fault never happened", "run for longer")
	}
	s.reportOutcomes(libraryCall, serverCall, pluginCall, recallWrite, download)
	fmt.Fprint(s.out,
		"\n| Quiet samples | Resident, MiB | Live heap, MiB | Goroutines | File handles |\n|---|---|---|---|---|\n")
	for _, one := range s.series {
		fmt.Fprintf(s.out, "| %s | %s | %s | %s | %s |\n", one.name, one.text(resident), one.text(liveHeap),
			one.text(goroutines), one.text(handles))
		one.checkFlat(l)
	}
}

func (s *soak) reportOutcomes(kinds ...kind) {
	l := s.ledger
	fmt.Fprint(s.out, "\n| Requests | Succeeded | Failed |\n|---|--:|---|\n")
	for _, k := range kinds {
		var failures []string
		for _, code := range slices.Sorted(maps.Keys(l.outcomes[k])) {
			if code != client.OK {
				failures = append(failures, fmt.Sprintf("%d %s", l.outcomes[k][code], code))
			}
		}
		fmt.Fprintf(s.out, "| %s | %d | %s |\n", k, l.outcomes[k][client.OK], strings.Join(failures, ", "))
		if l.outcomes[k][client.OK] == 0 {
			l.addFinding("a kind of request never succeeded", "%s", k)
		}
	}
}

const (
	cutEvery = 500 * time.Millisecond
	// installedPlugin is the plugin that is killed to the very end.
	installedPlugin = "hello"
	// After so many kills a plugin is restarted, as its owner would, before it counts as a crash loop.
	maxConsecutiveKills = 3
)

// faultTargets says what is killed besides links and the installed plugin.
type faultTargets struct{ broker, bundled bool }

// faults counts what has been done.
type faults struct {
	// brokerEpoch is odd from before the broker is signalled until its successor is ready.
	brokerEpoch               epoch
	tcpCuts, quicCuts         int
	kills, stops, pluginKills int
	killsOf                   map[string]int
}

// epoch counts the starts and ends of a disturbance, so it is odd during one.
type epoch struct{ atomic.Int64 }

// watch returns a function that reports whether there has been a disturbance since.
func (e *epoch) watch() (disturbed func() bool) {
	began := e.Load()
	return func() bool { return began%2 == 1 || e.Load() != began }
}

// jitter returns from half to one and a half times d.
func jitter(random *rand.Rand, d time.Duration) time.Duration {
	return d/2 + time.Duration(random.Int64N(int64(d)))
}

// cutLinks cuts each connection of a library node with the chance libraryOdds at each turn.
func (s *soak) cutLinks(running context.Context, random *rand.Rand, libraryOdds float64) {
	for clock.Sleep(running, jitter(random, cutEvery)) {
		// The number of connections varies from run to run, and must not shift later draws.
		each := rand.New(rand.NewPCG(random.Uint64(), 0))
		for _, h := range s.fleet.hosts() {
			chance := cutOdds{cut: libraryOdds, silent: 0.3}
			if slices.Contains(s.fleet.commands, h) {
				// A lane that dies unnoticed stalls its download until the broker gives it up, so that is rare.
				chance = cutOdds{cut: 0.1, silent: 0.01}
			}
			tcp, quic := h.relay.cut(each, chance)
			s.faults.tcpCuts += tcp
			s.faults.quicCuts += quic
		}
	}
}

// killProcesses finishes the fault that it has begun when running ends.
func (s *soak) killProcesses(ctx, running context.Context, scope faultTargets) (err error) {
	const brokerEvery = 8 // faults
	random := s.random()
	pause := min(s.Duration/100, 4*time.Second)
	for turn := 1; err == nil && clock.Sleep(running, jitter(random, pause)); turn++ {
		if scope.broker && turn%brokerEvery == 0 {
			err = s.killBroker(ctx, random)
		} else {
			err = s.killPlugin(ctx, random, scope)
		}
		if err == nil {
			err = s.Env.Check()
		}
	}
	return err
}

func (s *soak) killBroker(ctx context.Context, random *rand.Rand) error {
	f := &s.faults
	signal := syscall.SIGKILL
	if (f.kills+f.stops)%4 == 1 {
		signal = syscall.SIGTERM
		f.stops++
	} else {
		f.kills++
	}
	f.brokerEpoch.Add(1)
	defer f.brokerEpoch.Add(1)
	clear(f.killsOf)
	start := time.Now()
	if err := s.Stop(ctx, signal); err != nil {
		return err
	}
	s.logf("the broker was %v, and ended in %.1f s", signal, time.Since(start).Seconds())
	if err := proc.Sleep(ctx, jitter(random, min(s.Duration/100, 2*time.Second))); err != nil {
		return err
	}
	return s.restartBroker(ctx)
}

func (s *soak) restartBroker(ctx context.Context) error {
	if err := s.Start(); err != nil {
		return err
	}
	return s.AwaitReady(ctx)
}

// killPlugin favours Recall, whose writes are what could be lost.
func (s *soak) killPlugin(ctx context.Context, random *rand.Rand, scope faultTargets) error {
	pids, err := s.PluginPIDs(ctx)
	if err != nil {
		return err
	}
	f := &s.faults
	name := installedPlugin
	if scope.bundled {
		names := append(slices.Sorted(maps.Keys(pids)), slices.Repeat([]string{"recall"}, len(pids)/2)...)
		name = names[random.IntN(len(names))]
	}

	if f.killsOf[name] == maxConsecutiveKills {
		f.killsOf[name] = 0
		return s.Manage(ctx, nil, "plugin", "restart", name)
	}
	// Only a child of the broker is signalled, whatever the broker says.
	if !slices.Contains(s.Process.Descendants(), pids[name]) {
		return nil // it is still starting
	}
	f.killsOf[name]++
	f.pluginKills++
	return syscall.Kill(pids[name], syscall.SIGKILL)
}
