//go:build linux

package main

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	dockRoundTrip = 100 * time.Millisecond
	// chunkByChunk is the most that one read of an AgentDock's largest size in each round trip can carry, in MB/s.
	chunkByChunk = (512 << 10) / 1e6 * float64(time.Second/dockRoundTrip)

	overChunks     = "download ÷ chunk by chunk"
	busyOverChunks = "the same, beside calls"
)

func dockDownload(ctx context.Context, t *trial) error {
	site, err := t.newSite()
	if err != nil {
		return err
	}
	running, err := site.StartNexusd(ctx, stack.DockTransport, t.measure.workload)
	if err != nil {
		return err
	}
	return t.withMixedLoad(ctx, running, func(m mixedLoad) error {
		began := time.Now()
		if err := m.file.Fetch(ctx, 0); err != nil {
			return err
		}
		alone := megabytesPerSecond(m.file.Received(), time.Since(began))
		t.record(downloadMBs, alone)
		t.record(overChunks, alone/chunkByChunk)

		before, began := m.file.Received(), time.Now()
		err := m.file.During(ctx, 1, func() error { return m.timeCalls(ctx, "beside bulk") })
		t.record(busyOverChunks, megabytesPerSecond(m.file.Received()-before, time.Since(began))/chunkByChunk)
		return err
	})
}
