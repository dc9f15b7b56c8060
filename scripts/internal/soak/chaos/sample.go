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
	"time"

	"github.com/nexusd/nexusd/internal/wire"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

// A sample is the least of several readings, since a heartbeat or a health check has goroutines for a moment.
const readings, readEvery = 5, 200 * time.Millisecond

// sample waits until all has mended itself, and reads what each process holds.
func (s *soak) sample(ctx context.Context) error {
	for _, h := range s.fleet.hosts() {
		// Lanes, and the TCP link of a node that prefers QUIC, would stay for up to half a minute.
		if h.transport == wire.TransportQUIC || slices.Contains(s.fleet.commands, h) {
			h.relay.closeConns()
		}
	}
	var plugins map[string]int
	err := s.Env.Await(ctx, "the plugins", time.Minute, func() (err error) {
		if err := proc.Sleep(ctx, readEvery); err != nil { // the last kill must have been noticed
			return err
		}
		if plugins, err = s.Broker.PluginPIDs(ctx); err == nil && slices.Contains(slices.Collect(maps.Values(plugins)), 0) {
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
	s.CloseIdleConnections()
	processes := s.processes(plugins)
	lowest := make([]usage, len(processes))
	for reading := range readings {
		if err := proc.Sleep(ctx, readEvery); err != nil {
			return err
		}
		for i, sampledProcess := range processes {
			now, err := s.measure(ctx, sampledProcess)
			if err != nil {
				return fmt.Errorf("cannot measure %s: %w", sampledProcess.name, err)
			}
			for g := range now {
				if reading == 0 || now[g] < lowest[i][g] {
					lowest[i][g] = now[g]
				}
			}
		}
	}
	for i, sampledProcess := range processes {
		if i == len(s.series) {
			s.series = append(s.series, &series{name: sampledProcess.name})
		}
		s.series[i].add(sampledProcess.pid, lowest[i])
	}
	return nil
}

type sampledProcess struct {
	name, program string
	pid           int
}

const brokerName = "broker"

// subjects lists the processes that are judged, always in the same order.
func (s *soak) processes(plugins map[string]int) []sampledProcess {
	programs := s.Env.Programs
	processes := []sampledProcess{{brokerName, programs.Nexusd, s.Broker.Process.PID()}}
	for _, name := range slices.Sorted(maps.Keys(plugins)) {
		if name != installedPlugin {
			processes = append(processes, sampledProcess{"plugin " + name, programs.Nexusd, plugins[name]})
		}
	}
	for _, h := range s.fleet.nodeGroups {
		processes = append(processes, sampledProcess{h.name, programs.Self, h.process.PID()})
	}
	for _, h := range s.fleet.commands {
		processes = append(processes, sampledProcess{h.name, programs.Agentlink, h.process.PID()})
	}
	return processes
}

func (s *soak) findLayouts() (err error) {
	s.layouts = map[string]layout{}
	for _, program := range []string{s.Env.Programs.Nexusd, s.Env.Programs.Agentlink, s.Env.Programs.Self} {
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
	if err = s.layouts[of.program].read(of.pid, &u); err == nil && of.name == brokerName {
		u[goroutines], err = s.Metric(ctx, "go_goroutines")
	}
	return u, errors.Join(memoryErr, handlesErr, err)
}
