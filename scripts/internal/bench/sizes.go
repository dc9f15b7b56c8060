//go:build linux

package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/proc"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

// sizeMeasures time files so small that round trips matter more than the rate.
func sizeMeasures() []measure {
	return []measure{{
		name: "file-sizes", title: "Small downloads and uploads", workload: stack.Files,
		link: netem.Link{RoundTrip: 50 * time.Millisecond},
		run: onNexusd(func(ctx context.Context, t *trial, broker *stack.Nexusd) error {
			sizes := []int{1e3, 100e3, 1e6, 4e6}
			if err := t.smallDownloads(ctx, broker, sizes); err != nil {
				return err
			}
			return t.smallUploads(ctx, broker, sizes)
		}),
	}, {
		name: "agentdock-sizes", title: "Small downloads from an AgentDock", workload: stack.Files, noTransport: true,
		link: netem.Link{RoundTrip: agentDockRoundTrip}, transport: stack.AgentDockTransport,
		run: onNexusd(func(ctx context.Context, t *trial, broker *stack.Nexusd) error {
			return t.smallDownloads(ctx, broker, []int{2e6, 6e6, 20e6})
		}),
	}}
}

// timeTwice moves a file that is larger than any before it on the link, and then another of the same size.
// prepare returns the work to time.
func (t *trial) timeTwice(ctx context.Context, what string, size int, prepare func() (func() error, error)) error {
	for _, turn := range []string{"first", "second"} {
		work, err := prepare()
		if err == nil {
			err = proc.Sleep(ctx, 100*time.Millisecond)
		}
		if err != nil {
			return err
		}
		took, err := load.MedianTime(1, work)
		if err != nil {
			return err
		}
		t.record(fmt.Sprintf("%s %s of %s, ms", turn, what, humanize.Bytes(uint64(size))), millis(took))
	}
	return nil
}

func (t *trial) smallDownloads(ctx context.Context, broker *stack.Nexusd, sizes []int) error {
	for _, size := range sizes {
		name := fmt.Sprint(size) // a simulated AgentDock takes that for the size
		if err := os.WriteFile(filepath.Join(t.share(), name), t.content[:size], 0o644); err != nil {
			return err
		}
		err := t.timeTwice(ctx, "download", size, func() (func() error, error) {
			path, err := broker.Publish(ctx, name)
			file := &load.File{Target: broker.Target(), Path: path, Content: t.content[:size]}
			return func() error { return file.Fetch(ctx, 0) }, err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// smallUploads includes the call of file_upload.
func (t *trial) smallUploads(ctx context.Context, broker *stack.Nexusd, sizes []int) error {
	var count int
	for _, size := range sizes {
		err := t.timeTwice(ctx, "upload", size, func() (func() error, error) {
			count++
			return func() error { return t.put(ctx, broker, fmt.Sprint(count), int64(size)) }, nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}
