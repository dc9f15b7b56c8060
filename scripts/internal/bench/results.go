//go:build linux

package main

import (
	"context"
	"time"

	"github.com/nexusd/nexusd/scripts/internal/load"
	"github.com/nexusd/nexusd/scripts/internal/netem"
	"github.com/nexusd/nexusd/scripts/internal/origin"
	"github.com/nexusd/nexusd/scripts/internal/stack"
)

const (
	jsonMBs   = "JSON, MB/s"
	randomMBs = "base64 of random bytes, MB/s"

	// leastResults is how many results of a size are timed, however long they take.
	leastResults = 5
)

func resultMeasures() []measure {
	const roundTrip = 20 * time.Millisecond
	return []measure{{
		name: "results", title: "Results from an HTTP server behind agentlink", peer: nginxPeer, rivals: strongRivals,
		workload: stack.HTTP, largeBodies: true, run: onStack(resultTimes),
	}, {
		name: "results-library", title: "Results from a tool in the library", peer: nginxPeer, rivals: strongRivals,
		workload: stack.Library, largeBodies: true, run: onStack(resultTimes),
	}, {
		name: "slow-uplink", title: "Results of 1 MiB", peer: nginxPeer, rivals: []string{compressedSSH},
		workload: stack.HTTP, largeBodies: true,
		link: netem.Link{RoundTrip: roundTrip, BitsPerSecond: 20e6, Queue: 50 * time.Millisecond},
		run:  onStack(slowUplink), goals: map[string]goal{jsonMBs: {Must: 1.2, Aim: 2, OfBest: true}},
	}}
}

// timeResults asks for a sample again and again. It returns the first call's time, and the others' median.
func timeResults(caller load.Callers, sample origin.Sample, window time.Duration) (first, p50 time.Duration, _ error) {
	sample.Result() // made before the clock starts
	call := func(c *load.Caller) error { return c.Sample(sample) }
	timings, err := caller.Saturate(0, call)
	for end := time.Now().Add(window); err == nil && (len(timings) <= leastResults || time.Now().Before(end)); {
		var next load.Timings
		next, err = caller.Saturate(time.Until(end), call)
		timings = append(timings, next...)
	}
	if err != nil {
		return 0, 0, err
	}
	return timings[0], timings[1:].Percentile(50), nil
}

func resultTimes(ctx context.Context, t *trial, running stack.Stack) error {
	caller, err := running.Target().Connect(ctx, 1)
	if err != nil {
		return err
	}
	for _, size := range []struct {
		name  string
		bytes int
	}{{"1 KB", 1e3}, {"30 KB", 30e3}, {"1 MB", 1e6}, {"30 MB", 30e6}} {
		_, median, err := timeResults(caller, origin.Sample{Bytes: size.bytes}, t.window()/4)
		if err != nil {
			return err
		}
		t.record(size.name+" p50, µs", micros(median))
	}
	if broker, ours := running.(*stack.Nexusd); ours {
		memory, err := broker.Memory()
		t.record(brokerPeak, memory.Peak/1024)
		return err
	}
	return nil
}

// slowUplink also times a new link's first result, which includes the origin's making of the sample.
func slowUplink(ctx context.Context, t *trial, running stack.Stack) error {
	const size = 1 << 20
	caller, err := running.Target().Connect(ctx, 1)
	if err != nil {
		return err
	}
	first, records, err := timeResults(caller, origin.Sample{Bytes: size}, t.window()/2)
	if err != nil {
		return err
	}
	_, random, err := timeResults(caller, origin.Sample{Bytes: size, Random: true}, t.window()/2)
	if err != nil {
		return err
	}
	t.record(jsonMBs, megabytesPerSecond(size, records))
	t.record("JSON p50, ms", millis(records))
	t.record("JSON, a link's first, ms", millis(first))
	t.record(randomMBs, megabytesPerSecond(size, random))
	return nil
}
