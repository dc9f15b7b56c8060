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
			h.relay.hangUp()
		}
	}
	var plugins map[string]int
	err := s.Site.Await(ctx, "the plugins", time.Minute, func() (err error) {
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
	s.HangUp()
	subjects := s.subjects(plugins)
	least := make([]usage, len(subjects))
	for reading := range readings {
		if err := proc.Sleep(ctx, readEvery); err != nil {
			return err
		}
		for i, subject := range subjects {
			now, err := s.measure(ctx, subject)
			if err != nil {
				return fmt.Errorf("cannot measure %s: %w", subject.name, err)
			}
			for g := range now {
				if reading == 0 || now[g] < least[i][g] {
					least[i][g] = now[g]
				}
			}
		}
	}
	for i, subject := range subjects {
		if i == len(s.series) {
			s.series = append(s.series, &series{name: subject.name})
		}
		s.series[i].add(subject.pid, least[i])
	}
	return nil
}

type subject struct {
	name, program string
	pid           int
}

const theBroker = "broker"

// subjects lists the processes that are judged, always in the same order.
func (s *soak) subjects(plugins map[string]int) []subject {
	programs := s.Site.Programs
	subjects := []subject{{theBroker, programs.Nexusd, s.Broker.Process.PID()}}
	for _, name := range slices.Sorted(maps.Keys(plugins)) {
		if name != installed {
			subjects = append(subjects, subject{"plugin " + name, programs.Nexusd, plugins[name]})
		}
	}
	for _, h := range s.fleet.crowds {
		subjects = append(subjects, subject{h.name, programs.Self, h.process.PID()})
	}
	for _, h := range s.fleet.commands {
		subjects = append(subjects, subject{h.name, programs.Agentlink, h.process.PID()})
	}
	return subjects
}

func (s *soak) findLayouts() (err error) {
	s.layouts = map[string]layout{}
	for _, program := range []string{s.Site.Programs.Nexusd, s.Site.Programs.Agentlink, s.Site.Programs.Self} {
		if s.layouts[program], err = layoutOf(program); err != nil {
			return err
		}
	}
	return nil
}

func (s *soak) measure(ctx context.Context, of subject) (u usage, err error) {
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
	if err = s.layouts[of.program].read(of.pid, &u); err == nil && of.name == theBroker {
		u[goroutines], err = s.Metric(ctx, "go_goroutines")
	}
	return u, errors.Join(memoryErr, handlesErr, err)
}
