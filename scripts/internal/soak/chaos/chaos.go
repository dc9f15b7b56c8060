//go:build linux

// Package chaos keeps a fleet under load while its parts are killed, and judges what remains.
package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/client"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	// rounds divide the last third, in which the broker lives. Each ends with a quiet sample.
	rounds = 6
	// firstStableRound is the first round in which the bundled plugins live too, and only the installed one is killed.
	firstStableRound = 2
	// overtime bounds all that is not load.
	setupTimeout = 20 * time.Minute
)

// Options say how long and how large.
type Options struct {
	Duration time.Duration
	Nodes    int
	Seed     uint64
}

type soak struct {
	*client.Rig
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

// Run soaks a broker on site, prints what it finds, and fails unless all is well.
func Run(ctx context.Context, env *stack.Env, opts Options, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, opts.Duration+setupTimeout)
	defer cancel()
	s := &soak{Options: opts, out: out, start: time.Now(), ledger: newLedger()}
	s.logf("seed %d, %d nodes, %v under load", opts.Seed, opts.Nodes, opts.Duration)
	if s.Rig, err = client.Start(ctx, env); err != nil {
		return err
	}
	defer s.fleet.close()
	if err := cmp.Or(s.findLayouts(), s.Broker.InstallHello(ctx), s.startFleet(ctx), s.seedRecall(ctx)); err != nil {
		return err
	}
	if err := s.runRounds(ctx); errors.Is(ctx.Err(), context.Canceled) {
		return err
	} else if err != nil {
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
	if err := s.Resume(ctx); err != nil {
		return err
	}
	marks, err := s.collectMarks(ctx)
	if err != nil {
		return err
	}
	s.ledger.reconcile(marks)
	return cmp.Or(s.Env.Check(), s.Stop(ctx, syscall.SIGTERM))
}

// stretch runs load and faults for a while, and returns when every request has its answer.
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
