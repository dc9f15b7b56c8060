package broker

import (
	"slices"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
)

// finishRemovals completes the removals of users that a crash cut off: now, and whenever a member may have died.
func (b *Broker) finishRemovals(management *admin.Service) {
	finish := func() {
		if err := management.FinishRemovals(b.lifetime, b.credentials.Local()); err != nil && b.lifetime.Err() == nil {
			b.config.Log.Error().Err(err).Msg("cannot delete all that a removed user left; the next start tries again")
		}
	}
	if b.cluster == nil {
		finish()
		return
	}
	// The first change is this broker's own becoming ready, so its start waits for no other's lease.
	changed := b.cluster.Changed()
	b.keepingUsers.Go(func() {
		for {
			select {
			case <-changed:
			case <-b.lifetime.Done():
				return
			}
			if changed = b.cluster.Changed(); b.isServing() {
				finish()
			}
		}
	})
}

// isServing is true from the member's change to Ready until its change to Draining.
func (b *Broker) isServing() bool {
	return slices.ContainsFunc(b.cluster.Members(), func(m cluster.Member) bool {
		return m.ID == b.cluster.Self() && m.State == cluster.Ready
	})
}
