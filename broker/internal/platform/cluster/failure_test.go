//go:build cluster

package cluster_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/testservers"
)

func join(t *testing.T, db storetest.Database, opts cluster.Options) (testbed.Member, error) {
	opts.Store, opts.URL = db.Open(t), fmt.Sprint("https://127.0.0.1:", testbed.FreePort())
	c, err := cluster.Join(opts)
	if err == nil {
		t.Cleanup(c.Leave)
		c.SetState(cluster.Ready)
	}
	return testbed.Member{Store: opts.Store, Cluster: c}, err
}

func behindRelay(t *testing.T, db storetest.Database) (storetest.Database, *testbed.Relay) {
	address := must.Get(url.Parse(db.URL))
	relay := testbed.NewRelayTo(t, address.Host)
	address.Host = must.Get(url.Parse(relay.URL)).Host
	db.URL = address.String()
	return db, relay
}

func write(s store.Store, key string) error {
	return store.Detached(s)(func(tx store.Tx) error { return store.SetJSON(tx, key, true) })
}

func TestASilentMemberLosesItsLeaseAndItsWrites(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	far, relay := behindRelay(t, db)
	other := must.Get(join(t, db, cluster.Options{Silence: 10 * time.Second}))
	silent := must.Get(join(t, far, cluster.Options{Silence: 2 * time.Second}))
	holding := make(chan struct{})
	held := testbed.Async(func() error {
		return silent.Cluster.Hold(t.Context(), "one", func(ctx context.Context) error {
			close(holding)
			<-ctx.Done()
			return nil
		})
	})
	check.Receive(t, holding)
	relay.Outage()
	late := testbed.Async(func() error { return write(silent.Store, "late") })
	must.Do(other.Cluster.Hold(t.Context(), "one", func(context.Context) error {
		check.Equal(t, "a member", other.Cluster.Has(silent.Cluster.Self()), false)
		return nil
	}))
	relay.Restore()
	must.Do(check.Receive(t, held))
	check.Equal(t, "its write", check.Receive(t, late), error(postgres.ErrFenced))
	check.Receive(t, silent.Cluster.Context().Done())
	check.Equal(t, "its end", context.Cause(silent.Cluster.Context()), cluster.ErrRemoved)
}

func TestAMemberWithOtherTermsJoinsOnlyWhenTheOthersAreGone(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	far, relay := behindRelay(t, db)
	terms := func(format int, url string) cluster.Options {
		required := map[string]string{"--public-url": url}
		return cluster.Options{Silence: 2 * time.Second, Format: format, Required: required}
	}
	first := must.Get(join(t, far, terms(1, "a")))
	_, err := join(t, db, terms(1, "b"))
	check.Contains(t, fmt.Sprint(err), "--public-url is b here, but a on the broker at https://")
	_, err = join(t, db, terms(2, "a"))
	check.Contains(t, fmt.Sprint(err), "with data format 1, and this one has format 2")
	relay.Outage()
	check.Equal(t, "members", len(must.Get(join(t, db, terms(2, "b"))).Cluster.Members()), 1)
	relay.Restore()
	check.Equal(t, "the old one's write", write(first.Store, "k"), error(postgres.ErrFenced))
}

func TestAMemberThatStopsGivesUpOnADatabaseThatIsAway(t *testing.T) {
	t.Parallel()
	far, relay := behindRelay(t, storetest.NewDatabase(t))
	m := must.Get(join(t, far, cluster.Options{Silence: 10 * time.Second}))
	relay.Outage()
	check.Receive(t, testbed.Async(func() bool { // with the usual outage timeout, this would take five minutes
		m.Cluster.SetState(cluster.Draining)
		for range 10 {
			check.Equal(t, "unreachable", errors.Is(write(m.Store, "k"), postgres.ErrUnreachable), true)
		}
		return true
	}))
}

func TestThePeerPortServesOnlyMembers(t *testing.T) {
	t.Parallel()
	m := testbed.NewMembers(t, 1)[0].Cluster
	address := m.Members()[0].URL
	stranger := &tls.Config{InsecureSkipVerify: true, NextProtos: []string{"h2"}}
	conn := must.Get(tls.Dial("tcp", strings.TrimPrefix(address, "https://"), stranger))
	defer conn.Close()
	_, err := conn.Read(make([]byte, 1))
	check.Contains(t, fmt.Sprint(err), "certificate required")

	// Another cluster's broker is given this one's address by mistake.
	_, err = cluster.Join(cluster.Options{
		Store: storetest.NewDatabase(t).Open(t), URL: address, Listen: "127.0.0.1:0", Silence: 10 * time.Second,
	})
	check.Contains(t, fmt.Sprint(err), "does not lead to this broker", "not a broker of this cluster")
}

// One member goes through PgBouncer, in transaction mode.
func TestACrashOfPostgreSQLRemovesNobodyAndLosesNoWrite(t *testing.T) {
	t.Parallel()
	server := must.Get(testservers.StartPostgres(testservers.PostgresOptions{
		Settings: []string{"synchronous_commit=off"},
	}))
	t.Cleanup(func() { must.Do(server.Close()) })
	pooler := must.Get(testservers.StartPgBouncer(server))
	t.Cleanup(func() { must.Do(pooler.Close()) })
	keyFile := filepath.Join(t.TempDir(), "key")
	var members []testbed.Member
	var acknowledged [2]atomic.Int64
	var stop atomic.Bool
	var writers sync.WaitGroup
	for i, url := range []string{server.URL, pooler.URL} {
		db := storetest.Database{URL: url, KeyFile: keyFile}
		m := must.Get(join(t, db, cluster.Options{Silence: 10 * time.Second}))
		members = append(members, m)
		for range 3 {
			writers.Go(func() {
				for !stop.Load() {
					must.Do(m.Store.Update(context.Background(), func(tx store.Tx) error {
						n, _ := store.GetJSON[int64](tx, "n") // missing at first
						return store.SetJSON(tx, "n", n+1)
					}))
					acknowledged[i].Add(1)
				}
			})
		}
	}
	awaitWrites := func() {
		for i := range acknowledged {
			from := acknowledged[i].Load()
			check.Eventually(t, "writes", func() bool { return acknowledged[i].Load() > from+20 })
		}
	}
	awaitWrites()
	must.Do(server.Crash())
	time.Sleep(10 * time.Second)
	must.Do(server.Start())
	awaitWrites()
	stop.Store(true)
	writers.Wait()
	for _, m := range members {
		must.Do(m.Cluster.CatchUp(t.Context()))
		check.Equal(t, "members", fmt.Sprint(len(m.Cluster.Members()), m.Cluster.Context().Err()), "2 <nil>")
		check.Equal(t, "the count", must.Get(store.ReadJSON[int64](t.Context(), m.Store, "n")),
			acknowledged[0].Load()+acknowledged[1].Load())
	}
}

func TestLeavingAgainDoesNothing(t *testing.T) {
	t.Parallel()
	members := testbed.NewMembers(t, 2)
	members[1].Cluster.Leave()
	check.Receive(t, testbed.Async(func() bool { members[1].Cluster.Leave(); return true }))
	check.Eventually(t, "one member", func() bool { return len(members[0].Cluster.Members()) == 1 })
}
