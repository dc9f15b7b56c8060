//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const fileSize = 256 << 20

// bench is one run of the whole benchmark.
type bench struct {
	options
	dir      string
	programs stack.Programs
	// content is the file that is downloaded.
	content []byte
}

func (b *bench) share() string { return filepath.Join(b.dir, "share") }

// stacksOf returns the chosen stacks that m applies to.
func (b *bench) stacksOf(m measure) []string {
	return slices.DeleteFunc(slices.Clone(allStacks), func(name string) bool {
		return !slices.Contains(b.Stacks, name) || name == peerStack && m.peer == "" || name == quicStack && m.noTransport
	})
}

func (b *bench) run(ctx context.Context) (*report, error) {
	chosen := slices.DeleteFunc(measures(), func(m measure) bool {
		return !slices.Contains(b.Only, m.name) || len(b.stacksOf(m)) == 0
	})
	if len(chosen) == 0 {
		return nil, errors.New("none of those measures applies to those stacks")
	}
	result := &report{Options: b.options, Machine: describeMachine()}
	var err error
	if result.Versions, err = b.findPrograms(ctx, chosen); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(chosen, func(m measure) bool { return m.workload == stack.Files }) {
		if err := b.writeFile(); err != nil {
			return nil, err
		}
	}
	for _, m := range chosen {
		if m.link != (netem.Link{}) {
			capacity, err := netem.Probe(ctx, m.link, b.window()/2)
			if err != nil {
				return nil, fmt.Errorf("cannot emulate a link of %v: %w", m.link, err)
			}
			result.Links = append(result.Links, capacity)
		}
		if err := b.runMeasure(ctx, m, result); err != nil {
			return nil, err
		}
	}
	return result, nil
}

// runMeasure interleaves the stacks in shuffled order, so that a drift of the
// machine's speed falls on all alike. A failed trial is reported, and the rest go on.
func (b *bench) runMeasure(ctx context.Context, m measure, result *report) error {
	runs := b.Runs
	if m.once {
		runs = 1
	}
	outcome := &section{Name: m.name, Title: m.title, Peer: m.peer, Link: m.link.String()}
	for run := 1; run <= runs; run++ {
		order := b.stacksOf(m)
		rand.Shuffle(len(order), func(i, j int) { order[i], order[j] = order[j], order[i] })
		for _, name := range order {
			t := &trial{bench: b, measure: m, stack: name}
			label, start := fmt.Sprintf("%s, %s, run %d of %d", m.name, name, run, runs), time.Now()
			switch err := t.run(ctx, uint64(run)); {
			case ctx.Err() != nil:
				return ctx.Err()
			case err != nil:
				result.Failures = append(result.Failures, fmt.Sprintf("%s: %v", label, err))
				fmt.Fprintf(os.Stderr, "%s: FAILED: %v\n", label, err)
			default:
				outcome.add(name, t.figures)
				fmt.Fprintf(os.Stderr, "%s (%.0f s): %v\n", label, time.Since(start).Seconds(), t.figures[0])
			}
		}
	}
	outcome.evaluate(m.goals)
	result.Measures = append(result.Measures, outcome)
	return nil
}

// writeFile makes a file that no stack can compress.
func (b *bench) writeFile() error {
	b.content = make([]byte, fileSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b.content) // it never fails
	if err := os.Mkdir(b.share(), 0o700); err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(b.share(), stack.FileName))
	if err != nil {
		return err
	}
	_, err = file.Write(b.content)
	// Synced now, it is not written back in the middle of a measurement.
	return errors.Join(err, file.Sync(), file.Close())
}
