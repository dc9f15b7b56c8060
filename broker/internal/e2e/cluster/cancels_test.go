//go:build cluster

package cluster

import (
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

// neverSweep leaves a call that nobody has claimed to run on.
func neverSweep(c *broker.Config) { c.Timing.Grace, c.Timing.Keep = time.Hour, 2*time.Hour }

func TestACancelReachesANodeThatReturnsAfterItsCallHasMoved(t *testing.T) {
	t.Parallel()
	all := testbed.NewCluster(t, 2, recordAtOnce, neverSweep)
	a, b := all[0], all[1]
	g, relay := mock.NewGate(), a.NewRelay()
	a.Pair("n", strings.Replace(relay.URL, "https", "http", 1)).Connect(testbed.WithTools(g.Tool()))
	b.AwaitTools(a.ToolNames())
	cancel := func(handle string) {
		check.Contains(t, a.Call("fleet_result", `{"handle":"`+handle+`","cancel":true}`).Text(t), "CANCELLED")
	}
	before, after := newHandle(b.Client, "wait", "before"), newHandle(b.Client, "wait", "after")
	kept := newHandle(b.Client, "wait", "kept")
	awaitStarts(t, g, 3)

	relay.Outage()
	b.AwaitOnline("n", false)
	cancel(before)
	b.Stop()
	cancel(after)
	relay.Restore()
	check.Receive(t, g.Cancelled)
	check.Receive(t, g.Cancelled)
	g.Release()
	check.Contains(t, resultOf(a.Client, kept, 60).Text(t), "kept", `"ok":1`)
	noFurtherStarts(t, g)
}
