//go:build linux

package chaos

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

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
	brokerEpoch               atomic.Int64
	tcpCuts, quicCuts         int
	kills, stops, pluginKills int
	killsOf                   map[string]int
}

// watch returns a function that reports whether the broker has been away since.
func (f *faults) watch() (disturbed func() bool) {
	brokerEpoch := f.brokerEpoch.Load()
	return func() bool { return brokerEpoch%2 == 1 || f.brokerEpoch.Load() != brokerEpoch }
}

// jitter returns from half to one and a half times d.
func jitter(random *rand.Rand, d time.Duration) time.Duration {
	return d/2 + time.Duration(random.Int64N(int64(d)))
}

func (s *soak) cutLinks(running context.Context, random *rand.Rand) {
	for clock.Sleep(running, jitter(random, cutEvery)) {
		// The number of connections varies from run to run, and must not shift later draws.
		each := rand.New(rand.NewPCG(random.Uint64(), 0))
		for _, h := range s.fleet.hosts() {
			chance := cutOdds{cut: 0.01, silent: 0.3}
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
