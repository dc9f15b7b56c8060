//go:build cluster

package cluster_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

func TestTheOldestMemberThatAnswersIsAsked(t *testing.T) {
	t.Parallel()
	const who cluster.Method[struct{}, cluster.ID] = "test/who"
	members := testbed.NewMembers(t, 3)
	var hanging atomic.Bool
	for i, m := range members {
		who.Handle(m.Cluster, func(ctx context.Context, _ struct{}) (cluster.ID, error) {
			if i == 0 && hanging.Load() {
				<-ctx.Done()
			}
			return m.Cluster.Self(), nil
		})
	}
	askedBy := func(i int) cluster.ID {
		id, _ := who.AskOldest(members[i].Cluster, struct{}{})
		return id
	}
	check.Equal(t, "the oldest asks", askedBy(0), 0)
	check.Equal(t, "the youngest asks", askedBy(2), 1)
	hanging.Store(true)
	check.Equal(t, "while the oldest hangs", askedBy(2), 2)
	hanging.Store(false)
	check.Eventually(t, "the oldest's return", func() bool { return askedBy(2) == 1 })
}
