package cluster

import (
	"context"

	"github.com/nexusd/nexusd/internal/clock"
)

// AskOldest is for a count that one member keeps in memory for all: the oldest that answers. asked is false if that is
// this broker, which must then look at its own. A member that fails the request, or takes two seconds, is passed over.
func (m Method[In, Out]) AskOldest(c *Cluster, in In) (out Out, asked bool) {
	for _, member := range c.Peers() {
		if member.ID > c.Self() {
			break
		}
		p := c.peer(member.ID)
		if p == nil || p.late.Load() {
			continue
		}
		ctx, cancel := context.WithTimeout(c.ctx, gatherTimeout)
		answer, err := m.Ask(ctx, c, member.ID, in)
		late := ctx.Err() != nil
		cancel()
		if err == nil {
			return answer, true
		}
		if late {
			c.markLate(p)
		}
	}
	return out, false
}

func (c *Cluster) markLate(p *peer) {
	if !p.late.Swap(true) {
		c.workers.Go(func() { c.awaitAnswer(p) })
	}
}

// awaitAnswer keeps a member late until it answers, so that requests do not each wait for one that is frozen.
func (c *Cluster) awaitAnswer(p *peer) {
	defer p.late.Store(false)
	for !c.tell(p, 0) {
		if !clock.Sleep(p.ctx, pollInterval) {
			break
		}
	}
}
