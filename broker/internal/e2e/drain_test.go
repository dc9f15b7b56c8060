package e2e

import (
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker"
)

func TestAStopDoesNotWaitForANodeThatCannotReturn(t *testing.T) {
	t.Parallel()
	for name, before := range map[string]bool{"lost before the stop": true, "lost during it": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, quickToNotice, func(c *broker.Config) { c.Timing.Drain = time.Hour })
			_, r, g := w.behindRelay()
			called := w.startWait(g)
			if before {
				w.awaitLoss(r)
			}
			stopped := async(func() bool { w.stop(); return true })
			w.log.await(t, "stopping")
			r.outage()
			receive(t, called).fails(t, "OUTCOME_UNKNOWN", "the broker is stopping")
			receive(t, stopped)
		})
	}
}
