//go:build linux

package main

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	callsPerSecond = "calls/s, 64 callers"
	downloadMBs    = "download, MB/s"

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
	defer callers.Close()
	warmUp := callWarmUp
	if t.stack == peerStack && t.measure.peer == proxyPeer {
		warmUp = jitWarmUp
	}
	if _, err := callers.Saturate(warmUp, (*load.Caller).Echo); err != nil {
		return err
	}
	var calls load.Timings
	wall, cpu, err := t.cost(func() (err error) {
		calls, err = callers.Saturate(t.window(), (*load.Caller).Echo)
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
	wall, cpu, err := t.cost(func() error { return file.Fetch(ctx, t.window()) })
	t.record(downloadMBs, megabytesPerSecond(file.Received(), wall))
	t.record("CPU s a GiB", cpu.Seconds()/(float64(file.Received())/(1<<30)))
	return err
}
