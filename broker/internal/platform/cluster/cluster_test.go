//go:build cluster

package cluster_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestMembersAskAndStream(t *testing.T) {
	members := testbed.NewMembers(t, 2)
	a, b := members[0].Cluster, members[1].Cluster
	const double = cluster.Method[int, int]("test/double")
	double.Handle(b, func(_ context.Context, n int) (int, error) {
		if n < 0 {
			return 0, fault.New(fault.InvalidArgument, "It is negative.")
		}
		return 2 * n, nil
	})
	check.Equal(t, "the answer", double.Gather(t.Context(), a, 4)[0].Value, 8)
	_, err := double.Ask(t.Context(), a, b.Self(), -1)
	check.Equal(t, "the code", fault.CodeOf(err), fault.InvalidArgument)

	b.HandleStreams(func(_ context.Context, from cluster.ID, conn *tls.Conn) { fmt.Fprint(conn, from) })
	conn := must.Get(a.Dial(t.Context(), b.Self()))
	defer conn.Close()
	check.Equal(t, "the stream", string(must.Get(io.ReadAll(conn))), a.Self().String())
}

func TestALeaseHasOneHolder(t *testing.T) {
	var holders, turns atomic.Int32
	var all sync.WaitGroup
	for _, m := range testbed.NewMembers(t, 3) {
		for range 4 {
			all.Go(func() {
				must.Do(m.Cluster.Hold(t.Context(), "one", func(context.Context) error {
					check.Equal(t, "holders", holders.Add(1), 1)
					time.Sleep(5 * time.Millisecond)
					holders.Add(-1)
					turns.Add(1)
					return nil
				}))
			})
		}
	}
	all.Wait()
	check.Equal(t, "turns", turns.Load(), 12)
}

func TestChangesFromCachesLoseNothing(t *testing.T) {
	members := testbed.NewMembers(t, 3)
	counts, locks := make([]int, 3), make([]sync.Mutex, 3)
	for i, m := range members {
		apply := func(tx store.Tx, _ []string) (err error) {
			locks[i].Lock()
			defer locks[i].Unlock()
			counts[i], err = store.GetJSON[int](tx, "n")
			return err
		}
		must.Do(m.Store.Follow(store.Follower{Prefixes: []string{"n"}, Apply: apply}))
	}
	var all sync.WaitGroup
	for n := range 90 {
		i, s := n%3, members[n%3].Store
		all.Go(func() {
			must.Do(s.Change(func() error {
				locks[i].Lock()
				defer locks[i].Unlock()
				err := store.Detached(s)(func(tx store.Tx) error { return store.SetJSON(tx, "n", counts[i]+1) })
				if err == nil {
					counts[i]++
				}
				return err
			}))
		})
	}
	all.Wait()
	check.Equal(t, "the caches", fmt.Sprint(counts), "[90 90 90]")
}

func TestAMemberIsReadyOnlyWithWhatWasAcknowledgedWhileItStarted(t *testing.T) {
	t.Parallel()
	members := testbed.NewMembers(t, 2)
	var applied atomic.Bool
	must.Do(members[1].Store.Follow(store.Follower{Prefixes: []string{"k"}, Apply: func(store.Tx, []string) error {
		applied.Store(true)
		return nil
	}}))
	must.Do(write(members[0].Store, "k")) // the writer follows no such key, so it tells nobody
	members[1].Cluster.SetState(cluster.Ready)
	check.Equal(t, "it has the change", applied.Load(), true)
}
