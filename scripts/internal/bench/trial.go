//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const trialTimeout = 15 * time.Minute

// trial is one measure of one stack, started afresh on a network of its own.
type trial struct {
	*bench
	measure measure
	stack   string
	network *netem.Network
	envs    []*stack.Env
	figures []figure
}

// figure is one number that a trial found. Its label names the unit.
type figure struct {
	label string
	value float64
}

func (f figure) String() string { return f.label + " = " + number(f.value) }

func (t *trial) record(label string, value float64) {
	t.figures = append(t.figures, figure{label, value})
}

func (t *trial) run(ctx context.Context, seed uint64) (err error) {
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	if t.network, err = netem.Open(ctx, t.measure.link, seed); err != nil {
		return err
	}
	defer t.network.Close()
	defer func() {
		for _, env := range t.envs {
			err = errors.Join(err, env.Close())
		}
	}()
	return t.measure.run(ctx, t)
}

// start starts the trial's stack. It runs until the trial ends.
func (t *trial) start(ctx context.Context) (stack.Stack, error) {
	if t.stack != peerStack {
		return t.startNexusd(ctx)
	}
	env, err := t.newEnv()
	if err != nil {
		return nil, err
	}
	if t.measure.peer == proxyPeer {
		return env.StartMCPProxy(ctx, t.mcpProxy)
	}
	return env.StartNginx(ctx)
}

func (t *trial) startNexusd(ctx context.Context) (*stack.Nexusd, error) {
	env, err := t.newEnv()
	if err != nil {
		return nil, err
	}
	return env.StartNexusd(ctx, cmp.Or(t.measure.transport, t.stack), t.measure.workload)
}

func (t *trial) newEnv() (*stack.Env, error) {
	env, err := stack.NewEnv(t.dir, t.network)
	if err != nil {
		return nil, err
	}
	env.Share = t.share()
	t.envs = append(t.envs, env)
	return env, nil
}

// onStack runs a measurement on a fresh stack. Starting verifies the stack, and so does the end.
func onStack(run func(context.Context, *trial, stack.Stack) error) func(context.Context, *trial) error {
	return func(ctx context.Context, t *trial) error {
		running, err := t.start(ctx)
		if err != nil {
			return err
		}
		if err := run(ctx, t, running); err != nil {
			return err
		}
		return running.Verify(ctx)
	}
}

// cost runs work, and returns its wall time and the CPU time of the stack's
// processes. The client and the link's relay are no part of a stack.
func (t *trial) cost(work func() error) (wall, cpu time.Duration, err error) {
	env := t.envs[0]
	cpuBefore := env.CPU()
	start := time.Now()
	err = work()
	wall = time.Since(start)
	return wall, env.CPU() - cpuBefore, err
}

func micros(d time.Duration) float64 { return d.Seconds() * 1e6 }
func millis(d time.Duration) float64 { return d.Seconds() * 1e3 }

func megabytesPerSecond(bytes int64, d time.Duration) float64 {
	return float64(bytes) / 1e6 / d.Seconds()
}
