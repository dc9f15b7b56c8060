//go:build linux

package main

import (
	"context"
	"os"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/bench/corpus"
	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/proc"
)

const (
	searchP50  = "search p50, ms"
	recallPeak = "plugin's peak memory, MiB"
)

// recallSearch imports notes, and asks for the default 20 results of each question.
func recallSearch(notes int) func(context.Context, *trial) error {
	return func(ctx context.Context, t *trial) error {
		broker, err := t.startNexusd(ctx)
		if err != nil {
			return err
		}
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
