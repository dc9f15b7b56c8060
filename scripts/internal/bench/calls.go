//go:build linux

package main

import (
	"cmp"
	"context"
	"os"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/bench/corpus"
	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	callsPerSecond = "calls/s, 64 callers"

	manyCallers = 64
	callWarmUp  = 500 * time.Millisecond
	// jitWarmUp lets Node.js compile mcp-proxy's hot paths.
	jitWarmUp = 3 * time.Second
)

func callRate(ctx context.Context, t *trial, running stack.Stack) error {
	callers, err := running.Target().Connect(ctx, manyCallers)
	if err != nil {
		return err
	}
	warmUp := callWarmUp
	if t.stack == peerStack && t.measure.peer == proxyPeer {
		warmUp = jitWarmUp
	}
	if _, err := callers.Saturate(warmUp, (*load.Caller).Echo); err != nil {
		return err
	}
	var calls load.Timings
	wall, cpu, err := t.cost(func(turn time.Duration) error {
		more, err := callers.Saturate(turn, (*load.Caller).Echo)
		calls = append(calls, more...)
		return err
	})
	if err != nil {
		return err
	}
	alone, err := callers[:1].Saturate(t.window()/4, (*load.Caller).Echo)
	t.record(callsPerSecond, float64(len(calls))/wall.Seconds())
	t.record("CPU µs a call", micros(cpu)/float64(len(calls)))
	t.record("call p50, 1 caller, µs", micros(alone.Percentile(50)))
	return err
}

// limitRate shows the most that any broker on net/http could reach: a call with no tunnel and no checks.
func limitRate(ctx context.Context, t *trial) error {
	if t.isPeer() {
		return onStack(callRate)(ctx, t)
	}
	env, err := t.newEnv()
	if err != nil {
		return err
	}
	server, err := env.StartBareServer(ctx)
	if err != nil {
		return err
	}
	return callRate(ctx, t, server)
}

const (
	pluginAdds = "a plugin call adds, p50, µs"
	// The cores on which the kernel puts two processes change a round trip by half, and they stay there
	// for a whole turn. So there are many turns.
	alternations = 100
)

// side is one half of a comparison of latencies.
type side struct {
	callers load.Callers
	request func(*load.Caller) error
}

// interleave gives two sides short turns, so that noise falls on both, and returns their medians in microseconds.
func (t *trial) interleave(a, b side) (medianA, medianB float64, err error) {
	var timings [2]load.Timings
	for i := range 2 * alternations {
		next := [2]side{a, b}[i%2]
		more, err := next.callers.Saturate(t.window()/alternations, next.request)
		if err != nil {
			return 0, 0, err
		}
		timings[i%2] = append(timings[i%2], more...)
	}
	return micros(timings[0].Percentile(50)), micros(timings[1].Percentile(50)), nil
}

func pluginCall(ctx context.Context, t *trial, broker *stack.Nexusd) error {
	if err := broker.InstallHello(ctx); err != nil {
		return err
	}
	callers, err := broker.Target().Connect(ctx, 1)
	if err != nil {
		return err
	}
	ping, hello, err := t.interleave(side{callers, (*load.Caller).Ping}, side{callers, (*load.Caller).Hello})
	t.record("ping p50, µs", ping)
	t.record("plugin call p50, µs", hello)
	t.record(pluginAdds, hello-ping)
	if err != nil {
		return err
	}
	return guardedCalls(ctx, t, broker, callers, hello-ping)
}

func hookRatio(guard string) string { return "a guard's hook " + guard + " a call, in plugin calls" }

// guardedCalls compares a node's tool with and without each hook. roundTrip is what a plugin's tool adds.
func guardedCalls(ctx context.Context, t *trial, broker *stack.Nexusd, plain load.Callers, roundTrip float64) error {
	if err := broker.InstallGuards(ctx); err != nil {
		return err
	}
	for _, guard := range []string{stack.GuardBefore, stack.GuardAfter} {
		target, err := broker.GuardedTarget(ctx, guard)
		if err != nil {
			return err
		}
		watched, err := target.Connect(ctx, 1)
		if err != nil {
			return err
		}
		without, with, err := t.interleave(side{plain, (*load.Caller).Echo}, side{watched, (*load.Caller).Echo})
		if err := cmp.Or(err, broker.CheckGuardRan(ctx, guard)); err != nil {
			return err
		}
		t.record("a guard's hook "+guard+" a call adds, p50, µs", with-without)
		t.record(hookRatio(guard), (with-without)/roundTrip)
	}
	return nil
}

const (
	searchP50  = "search p50, ms"
	recallPeak = "plugin's peak memory, MiB"
)

// recallSearch imports notes, and asks for the default 20 results of each question.
func recallSearch(notes int) func(context.Context, *trial, *stack.Nexusd) error {
	return func(ctx context.Context, t *trial, broker *stack.Nexusd) error {
		dir, err := os.MkdirTemp(t.envs[0].Dir, "notes")
		if err != nil {
			return err
		}
		if err := corpus.Write(dir, notes); err != nil {
			return err
		}
		callers, err := broker.Target().Connect(ctx, 1)
		if err != nil {
			return err
		}
		questions := corpus.Questions(notes)
		asked := 0
		search := func(c *load.Caller) error {
			asked++
			return c.Search(questions[asked%len(questions)])
		}
		timeToSearch := func(label string, work func() error) error {
			start := time.Now()
			if err := work(); err != nil {
				return err
			}
			err := search(callers[0])
			t.record(label, time.Since(start).Seconds())
			return err
		}

		importNotes := func() error { return broker.Import(ctx, dir, notes) }
		if err := timeToSearch("import and first search, s", importNotes); err != nil {
			return err
		}
		timings, err := callers.Saturate(t.window(), search)
		if err != nil {
			return err
		}
		t.record(searchP50, millis(timings.Percentile(50)))
		t.record("search p99, ms", millis(timings.Percentile(99)))
		pids, err := broker.PluginPIDs(ctx)
		if err != nil {
			return err
		}
		memory, err := proc.MemoryOf(pids["recall"])
		if err != nil {
			return err
		}
		t.record(recallPeak, memory.Peak/1024)
		return timeToSearch("restart with no saved index, s", func() error {
			return broker.RestartWithoutCache(ctx, "recall")
		})
	}
}
