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
	"syscall"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/client"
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
	Duration time.Duration
	Nodes    int
	Seed     uint64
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

// Run soaks a broker in env, prints what it finds, and fails unless all is well.
func Run(ctx context.Context, env *stack.Env, opts Options, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, opts.Duration+setupTimeout)
	defer cancel()
	s := &soak{Options: opts, out: out, start: time.Now(), ledger: newLedger()}
	s.faults.killsOf = map[string]int{}
	s.logf("seed %d, %d nodes, %v under load", opts.Seed, opts.Nodes, opts.Duration)
	if s.Broker, err = env.StartBroker(ctx); err != nil {
		return err
	}
	defer s.fleet.close()
	err = cmp.Or(s.AwaitReady(ctx), s.findLayouts(), s.InstallHello(ctx), s.startFleet(ctx), s.seedRecall(ctx))
	if err != nil {
		return err
	}
	err = s.runRounds(ctx)
	if errors.Is(ctx.Err(), context.Canceled) {
		return err
	}
	if err != nil {
		s.ledger.addFinding("the run was cut short", "%v", err)
	}
	return s.report()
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
	workers.Go(func() { s.cutLinks(running, cuts) })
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
func (s *soak) report() error {
	l := s.ledger
	f := &s.faults
	fmt.Fprintf(s.out,
		"\nThe broker was killed %d times and stopped %d times, plugins were killed %d times, and %d TCP and %d "+
			"QUIC connections were cut.\n",
		f.kills, f.stops, f.pluginKills, f.tcpCuts, f.quicCuts)
	if min(f.kills, f.stops, f.pluginKills, f.tcpCuts, f.quicCuts) == 0 {
		l.addFinding("a kind of fault never happened", "run for longer")
	}
	fmt.Fprint(s.out, "\n| Requests | Succeeded | Failed |\n|---|--:|---|\n")
	for _, k := range []kind{libraryCall, serverCall, pluginCall, recallWrite, download} {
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
	fmt.Fprint(s.out,
		"\n| Quiet samples | Resident, MiB | Live heap, MiB | Goroutines | File handles |\n|---|---|---|---|---|\n")
	for _, one := range s.series {
		fmt.Fprintf(s.out, "| %s | %s | %s | %s | %s |\n", one.name, one.text(resident), one.text(liveHeap),
			one.text(goroutines), one.text(handles))
		one.checkFlat(l)
	}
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
