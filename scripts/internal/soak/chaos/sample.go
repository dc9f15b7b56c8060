//go:build linux

package chaos

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/nexusd/nexusd/internal/clock"
	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/script"
)

// A sample is the least of several readings, since a heartbeat or a health check has goroutines for a moment.
const (
	readings  = 5
	readEvery = 200 * time.Millisecond
)

// sample waits until every link and plugin has recovered, and reads what each process holds.
func (s *soak) sample(ctx context.Context) error {
	for _, h := range s.fleet.hosts() {
		// Lanes, and the TCP link of a node that prefers QUIC, would stay for up to half a minute.
		if h.transport == wire.TransportQUIC || slices.Contains(s.fleet.commands, h) {
			h.relay.closeConns()
		}
	}
	var plugins map[string]int
	err := s.Env.Await(ctx, "the plugins", time.Minute, func() (err error) {
		clock.Sleep(ctx, readEvery) // the last kill must have been noticed
		plugins, err = s.PluginPIDs(ctx)
		if err == nil && slices.Contains(slices.Collect(maps.Values(plugins)), 0) {
			err = fmt.Errorf("not all have a process: %v", plugins)
		}
		return err
	})
	if err != nil {
		return err
	}
	if err := s.awaitFleet(ctx); err != nil {
		return err
	}
	// A link that has been used keeps its reader until the next heartbeat.
	if err := proc.Sleep(ctx, wire.DefaultTiming().Heartbeat+time.Second); err != nil {
		return err
	}
	s.CloseIdleConnections()
	processes := s.processes(plugins)
	collections, collecting := errgroup.WithContext(ctx)
	for _, process := range processes {
		collections.Go(func() error { return s.layouts[process.program].collect(collecting, process.pid) })
	}
	if err := collections.Wait(); err != nil {
		return fmt.Errorf("cannot have the garbage collected: %w", err)
	}
	lowest := make([]usage, len(processes))
	for reading := range readings {
		if err := proc.Sleep(ctx, readEvery); err != nil {
			return err
		}
		for i, process := range processes {
			now, err := s.measure(ctx, process)
			if err != nil {
				return fmt.Errorf("cannot measure %s: %w", process.name, err)
			}
			for g := range now {
				if reading == 0 || now[g] < lowest[i][g] {
					lowest[i][g] = now[g]
				}
			}
		}
	}
	for i, process := range processes {
		if i == len(s.series) {
			s.series = append(s.series, &series{name: process.name})
		}
		s.series[i].add(process.pid, lowest[i])
	}
	return nil
}

type sampledProcess struct {
	name, program string
	pid           int
}

const brokerName = "broker"

// processes lists those that are sampled, always in the same order.
func (s *soak) processes(plugins map[string]int) []sampledProcess {
	nexusd := script.Path("nexusd")
	processes := []sampledProcess{{brokerName, nexusd, s.Process.PID()}}
	for _, name := range slices.Sorted(maps.Keys(plugins)) {
		if name != installedPlugin {
			processes = append(processes, sampledProcess{"plugin " + name, nexusd, plugins[name]})
		}
	}
	for _, h := range s.fleet.nodeGroups {
		processes = append(processes, sampledProcess{h.name, os.Args[0], h.process.PID()})
	}
	for _, h := range s.fleet.commands {
		processes = append(processes, sampledProcess{h.name, script.Path("agentlink"), h.process.PID()})
	}
	return processes
}

func (s *soak) findLayouts() (err error) {
	s.layouts = map[string]layout{}
	for _, program := range []string{script.Path("nexusd"), script.Path("agentlink"), os.Args[0]} {
		if s.layouts[program], err = layoutOf(program); err != nil {
			return err
		}
	}
	return nil
}

func (s *soak) measure(ctx context.Context, of sampledProcess) (u usage, err error) {
	memory, memoryErr := proc.MemoryOf(of.pid)
	u[resident] = memory.Anonymous / 1024
	dir := fmt.Sprintf("/proc/%d/fd", of.pid)
	open, handlesErr := os.ReadDir(dir)
	for _, handle := range open {
		// The database keeps each of its tables open, and their number follows the data.
		if target, err := os.Readlink(filepath.Join(dir, handle.Name())); err == nil && filepath.Ext(target) != ".sst" {
			u[handles]++
		}
	}
	err = s.layouts[of.program].read(of.pid, &u)
	if err == nil && of.name == brokerName {
		u[goroutines], err = s.Metric(ctx, "go_goroutines")
	}
	return u, errors.Join(memoryErr, handlesErr, err)
}

// The gauges of a process.
const (
	resident = iota
	liveHeap
	goroutines
	handles
)

type usage [4]float64

// gauges say how far each may rise and still be flat: by an amount, and a share of where it began.
var gauges = [len(usage{})]struct {
	name          string
	amount, share float64
}{
	// Resident memory swings with uncollected garbage, so the live heap is the finer measure.
	resident:   {"resident memory", 32, 0.25},
	liveHeap:   {"live heap", 8, 0.05},
	goroutines: {"goroutines", 5, 0},
	handles:    {"file handles", 3, 0},
}

// series holds the quiet samples of one process. Those of its predecessors say nothing about it.
type series struct {
	name    string
	pid     int
	samples []usage
}

func (s *series) add(pid int, u usage) {
	if pid != s.pid {
		s.pid = pid
		s.samples = nil
	}
	s.samples = append(s.samples, u)
}

func (s *series) values(gauge int) (values []float64) {
	for _, sample := range s.samples {
		values = append(values, sample[gauge])
	}
	return values
}

func (s *series) text(gauge int) string {
	return strings.Trim(fmt.Sprintf("%.0f", s.values(gauge)), "[]")
}

// checkFlat compares the first two samples with the last two. The lower of each pair counts,
// since garbage and stragglers only ever add, and a leak raises both.
func (s *series) checkFlat(l *ledger) {
	if len(s.samples) <= rounds-firstStableRound {
		l.addFinding("a process has too few quiet samples", "%s has %d", s.name, len(s.samples))
		return
	}
	for g, gauge := range gauges {
		values := s.values(g)
		before, after := slices.Min(values[:2]), slices.Min(values[len(values)-2:])
		if after > before+gauge.amount+gauge.share*before {
			l.addFinding("a process does not end flat", "%s, %s: %s", s.name, gauge.name, s.text(g))
		}
	}
}
