package link

import (
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestAStopDoesNotWaitForANodeThatCannotReturn(t *testing.T) {
	t.Parallel()
	for name, before := range map[string]bool{"lost before the stop": true, "lost during it": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := testbed.NewBroker(t, testbed.FastHeartbeat, func(c *broker.Config) { c.Timing.Drain = time.Hour })
			_, r, g := newNodeBehindRelay(b)
			called := b.StartGatedCall(g)
			if before {
				awaitLoss(b, r)
			}
			stopped := testbed.Async(func() bool {
				b.Stop()
				return true
			})
			b.Log.Await(t, "stopping")
			r.Outage()
			check.Receive(t, called).Fails(t, "OUTCOME_UNKNOWN", "the broker is stopping")
			check.Receive(t, stopped)
		})
	}
}
