//go:build linux

package main

import (
	"context"

	"github.com/nexusd/nexusd/scripts/internal/load"
)

const (
	pluginAdds = "a plugin call adds, p50, µs"
	// Where the kernel puts two processes changes a round trip by half, and lasts for
	// a turn. So there are many.
	alternations = 100
)

// turn is one side of a comparison of latencies.
type side struct {
	callers load.Callers
	request func(*load.Caller) error
}

// interleave gives two sides short turns, so that noise falls on both, and returns
// their medians in microseconds.
func (t *trial) interleave(a, b side) (medianA, medianB float64, err error) {
	var timings [2]load.Timings
	for i := range 2 * alternations {
		side := [2]side{a, b}[i%2]
		more, err := side.callers.Saturate(t.window()/alternations, side.request)
		if err != nil {
			return 0, 0, err
		}
		timings[i%2] = append(timings[i%2], more...)
	}
	return micros(timings[0].Percentile(50)), micros(timings[1].Percentile(50)), nil
}

func pluginCall(ctx context.Context, t *trial) error {
	broker, err := t.startNexusd(ctx)
	if err != nil {
		return err
	}
	if err := broker.InstallHello(ctx); err != nil {
		return err
	}
	callers, err := broker.Target().Connect(ctx, 1)
	if err != nil {
		return err
	}
	defer callers.Close()
	ping, hello, err := t.interleave(side{callers, (*load.Caller).Ping}, side{callers, (*load.Caller).Hello})
	t.record("ping p50, µs", ping)
	t.record("plugin call p50, µs", hello)
	t.record(pluginAdds, hello-ping)
	return err
}
