//go:build linux

package main

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	agentDockRoundTrip = 100 * time.Millisecond
	// chunkByChunk is the most that one read of an AgentDock's largest size in each round trip can carry, in MB/s.
	chunkByChunk = (512 << 10) / 1e6 * float64(time.Second/agentDockRoundTrip)

	overChunks     = "download ÷ chunk by chunk"
	busyOverChunks = "the same, beside calls"
)

func agentDockDownload(ctx context.Context, t *trial) error {
	env, err := t.newEnv()
	if err != nil {
		return err
	}
	running, err := env.StartNexusd(ctx, stack.AgentDockTransport, t.measure.workload)
	if err != nil {
		return err
	}
	return t.withMixedLoad(ctx, running, func(m mixedLoad) error {
		start := time.Now()
		if err := m.file.Fetch(ctx, 0); err != nil {
			return err
		}
		alone := megabytesPerSecond(m.file.Received(), time.Since(start))
		t.record(downloadMBs, alone)
		t.record(overChunks, alone/chunkByChunk)

		before, start := m.file.Received(), time.Now()
		err := m.file.During(ctx, 1, func() error { return m.timeCalls(ctx, "beside bulk") })
		t.record(busyOverChunks, megabytesPerSecond(m.file.Received()-before, time.Since(start))/chunkByChunk)
		return err
	})
}
