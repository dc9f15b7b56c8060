//go:build linux

package main

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	downloadMBs = "download, MB/s"
	busyP99     = "call p99 beside bulk, ms"
	busyMBs     = "bulk beside calls, MB/s"

	callInterval = 10 * time.Millisecond
	// pacedCallers keeps the pace until calls take more than a second.
	pacedCallers = 128
	// bulkWarmUp leaves slow start out of the figures.
	bulkWarmUp = 2 * time.Second
)

func (t *trial) sharedFile(ctx context.Context, running stack.Stack) (*load.File, error) {
	path, err := running.FilePath(ctx)
	return &load.File{Target: running.Target(), Path: path, Content: t.content}, err
}

// downloadRate times whole downloads from request to last byte, so that it
// includes each one's slow start and final check.
func downloadRate(ctx context.Context, t *trial, running stack.Stack) error {
	file, err := t.sharedFile(ctx, running)
	if err != nil {
		return err
	}
	wall, cpu, err := t.cost(func(turn time.Duration) error { return file.Fetch(ctx, turn) })
	t.record(downloadMBs, megabytesPerSecond(file.Received(), wall))
	t.record("CPU s a GiB", cpu.Seconds()/(float64(file.Received())/(1<<30)))
	return err
}

// mixedLoad is paced calls and downloads on one stack.
type mixedLoad struct {
	*trial
	callers load.Callers
	file    *load.File
}

func (t *trial) withMixedLoad(ctx context.Context, running stack.Stack, work func(mixedLoad) error) error {
	file, err := t.sharedFile(ctx, running)
	if err != nil {
		return err
	}
	callers, err := running.Target().Connect(ctx, pacedCallers)
	if err != nil {
		return err
	}
	// All at once, so that no measured call pays for a new connection or ssh channel.
	if _, err := callers.Saturate(callWarmUp, (*load.Caller).Echo); err != nil {
		return err
	}
	return work(mixedLoad{t, callers, file})
}

// timeCalls records the percentiles of paced calls, under the named condition.
func (m mixedLoad) timeCalls(ctx context.Context, condition string) error {
	calls, err := m.callers.Pace(ctx, 2*m.window(), callInterval)
	if err == nil {
		m.record("call p99 "+condition+", ms", millis(calls.Percentile(99)))
		m.record("call p50 "+condition+", ms", millis(calls.Percentile(50)))
	}
	return err
}

// timeBulk records the rate of the running downloads while work runs.
func (m mixedLoad) timeBulk(label string, work func() error) error {
	before := m.file.Received()
	start := time.Now()
	err := work()
	m.record(label, megabytesPerSecond(m.file.Received()-before, time.Since(start)))
	return err
}

func (m mixedLoad) timeBoth(ctx context.Context) error {
	return m.timeBulk(busyMBs, func() error { return m.timeCalls(ctx, "beside bulk") })
}

func busyLink(ctx context.Context, t *trial, running stack.Stack) error {
	return t.withMixedLoad(ctx, running, func(m mixedLoad) error {
		return m.file.During(ctx, 4, func() error {
			// Calls run through the warm-up too, in case a stack adapts to them.
			if _, err := m.callers.Pace(ctx, bulkWarmUp, callInterval); err != nil {
				return err
			}
			return m.timeBoth(ctx)
		})
	})
}

func lossyLink(ctx context.Context, t *trial, running stack.Stack) error {
	return t.withMixedLoad(ctx, running, func(m mixedLoad) error {
		if err := m.timeCalls(ctx, "alone"); err != nil {
			return err
		}
		return m.file.During(ctx, 1, func() error {
			if err := proc.Sleep(ctx, bulkWarmUp); err != nil {
				return err
			}
			wait := func() error { return proc.Sleep(ctx, t.window()) }
			if err := m.timeBulk("download alone, MB/s", wait); err != nil {
				return err
			}
			return m.timeBoth(ctx)
		})
	})
}

const (
	agentDockRoundTrip = 100 * time.Millisecond
	// chunkByChunk is the most that one read of an AgentDock's largest size in each round trip can carry, in MB/s.
	chunkByChunk = (512 << 10) / 1e6 * float64(time.Second/agentDockRoundTrip)

	overChunks     = "download ÷ chunk by chunk"
	busyOverChunks = "the same, beside calls"
)

func agentDockDownload(ctx context.Context, t *trial, running *stack.Nexusd) error {
	return t.withMixedLoad(ctx, running, func(m mixedLoad) error {
		start := time.Now()
		if err := m.file.Fetch(ctx, 0); err != nil {
			return err
		}
		alone := megabytesPerSecond(m.file.Received(), time.Since(start))
		t.record(downloadMBs, alone)
		t.record(overChunks, alone/chunkByChunk)

		before := m.file.Received()
		start = time.Now()
		err := m.file.During(ctx, 1, func() error { return m.timeCalls(ctx, "beside bulk") })
		t.record(busyOverChunks, megabytesPerSecond(m.file.Received()-before, time.Since(start))/chunkByChunk)
		return err
	})
}
