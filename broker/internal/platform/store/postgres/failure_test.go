//go:build cluster

package postgres_test

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/testservers"
)

func session(t *testing.T, db storetest.Database) *pgx.Conn { return storetest.Connect(t, db.URL) }

func behindRelay(t *testing.T, db storetest.Database) (*postgres.Store, *testbed.Relay) {
	address := must.Get(url.Parse(db.URL))
	relay := testbed.NewRelayTo(t, address.Host)
	address.Host = must.Get(url.Parse(relay.URL)).Host
	db.URL = address.String()
	return db.Open(t), relay
}

func increment(tx store.Tx) error {
	n, _ := store.GetJSON[int](tx, "n") // missing at first
	return store.SetJSON(tx, "n", n+1)
}

func count(s store.Store) int {
	n, _ := store.ReadJSON[int](context.Background(), s, "n") // missing at first
	return n
}

// loseAnswer returns when an increment is written. Its answer never passes the relay.
func loseAnswer(t *testing.T, db storetest.Database, s store.Store, relay *testbed.Relay) <-chan error {
	lock := must.Get(session(t, db).Begin(t.Context()))
	must.Get(lock.Exec(t.Context(), "select from nexusd_head for update"))
	done := testbed.Async(func() error { return s.Update(t.Context(), increment) })
	check.Eventually(t, "a commit that waits", func() (waits bool) {
		const sql = `select exists (
			select from pg_locks where not granted and pg_backend_pid() = any (pg_blocking_pids(pid)))`
		must.Do(lock.QueryRow(t.Context(), sql).Scan(&waits))
		return waits
	})
	relay.Freeze()
	must.Do(lock.Rollback(t.Context()))
	other := db.Open(t)
	check.Eventually(t, "the write", func() bool { return count(other) == 1 })
	return done
}

func TestACommitOnAConnectionThatHangsIsMadeOnce(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	s, relay := behindRelay(t, db)
	s.Hurry() // a broker that stops gives up only on a database that answers on no connection
	done := loseAnswer(t, db, s, relay)
	check.Eventually(t, "the answer", func() bool {
		_, _ = s.Beat(t.Context(), 1, nil) // it only has the database answer something else
		return len(done) > 0
	})
	must.Do(<-done)
	check.Equal(t, "the count", count(s), 1)
}

func TestACrashOfTheServerIsNoRefusal(t *testing.T) {
	for _, code := range []string{"53100", "58030", "XX000"} {
		for severity, unknown := range map[string]bool{"PANIC": true, "ERROR": false} {
			err := postgres.Explain(&pgconn.PgError{SeverityUnlocalized: severity, Code: code})
			check.Equal(t, severity+" "+code+" is unreachable", errors.Is(err, postgres.ErrUnreachable), unknown)
		}
	}
}

// The first try may still arrive when the turn is over, and be written after its caller was told that nothing was.
func TestATurnRefusesNoCommitThatIsRepeated(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	s, relay := behindRelay(t, db)
	must.Do(s.Follow(store.Follower{Prefixes: []string{"n"}, Apply: func(store.Tx, []string) error { return nil }}))
	must.Get(session(t, db).Exec(t.Context(), "insert into nexusd_turns values ('n', 'another', 'infinity')"))
	set := func(tx store.Tx) error { return store.SetJSON(tx, "n", 1) }
	check.Equal(t, "a first try", s.Update(t.Context(), set), error(store.ErrStale))
	relay.Cut()
	must.Do(s.Update(t.Context(), set))
	check.Equal(t, "the count", count(s), 1)
}

func TestACacheLearnsOfACommitThatSeemedToFail(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	s, relay := behindRelay(t, db)
	s.SetOutageTimeout(0)
	cached := 0
	must.Do(s.Follow(store.Follower{Prefixes: []string{"n"}, Apply: func(tx store.Tx, _ []string) (err error) {
		cached, err = store.GetJSON[int](tx, "n")
		return err
	}}))
	done := loseAnswer(t, db, s, relay)
	must.Do(s.CatchUp(t.Context(), 0)) // it passes over the commit, as its own
	relay.Cut()
	check.Equal(t, "unreachable", errors.Is(check.Receive(t, done), postgres.ErrUnreachable), true)
	check.Equal(t, "stale", errors.Is(s.Update(t.Context(), increment), store.ErrStale), true)
	must.Do(s.CatchUp(t.Context(), 0))
	check.Equal(t, "the cache", cached, 1)
}

func TestABusyWriterStarvesNoOther(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	busy, other := db.Open(t), db.Open(t)
	write := func(s store.Store) error { return s.Update(t.Context(), increment) }
	for _, s := range []store.Store{busy, other} {
		must.Do(s.Follow(store.Follower{Prefixes: []string{"n"}, Apply: func(store.Tx, []string) error { return nil }}))
	}
	must.Do(other.Change(func() error {
		if err := write(busy); !errors.Is(err, store.ErrStale) { // it always comes just before
			must.Do(err)
		}
		return write(other)
	}))
	must.Do(busy.Change(func() error { return write(busy) }))
}

func TestChangesThatArePrunedOrUndoneAreNotSkipped(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	writer, behind, ahead, sql := db.Open(t), db.Open(t), db.Open(t), session(t, db)
	for range 3 {
		must.Do(writer.Update(t.Context(), increment))
	}
	must.Do(errors.Join(writer.Prune(t.Context()), ahead.CatchUp(t.Context(), 0)))
	must.Get(sql.Exec(t.Context(), "update nexusd_changes set at = now() - interval '1h'"))
	must.Do(errors.Join(writer.Prune(t.Context()), ahead.CatchUp(t.Context(), 0)))
	check.Equal(t, "after pruning", behind.CatchUp(t.Context(), 0), postgres.ErrChangesLost)

	// A failover loses the last commit, and another takes its revision.
	left := must.Get(sql.Exec(t.Context(), "delete from nexusd_changes")).RowsAffected()
	check.Equal(t, "the changes that were left", left, 1)
	must.Get(sql.Exec(t.Context(), "update nexusd_head set revision = revision - 1"))
	must.Do(writer.Update(t.Context(), increment))
	check.Equal(t, "after a failover", ahead.CatchUp(t.Context(), 0), postgres.ErrChangesLost)
}

func TestBrokersThatStartTogetherAgreeOnOneKey(t *testing.T) {
	t.Parallel()
	for _, shared := range []bool{true, false} {
		db := storetest.NewDatabase(t)
		var opened atomic.Int32
		var all sync.WaitGroup
		for i := range 4 {
			all.Go(func() {
				keyFile := db.KeyFile + map[bool]string{false: fmt.Sprint(i)}[shared]
				if s, err := postgres.Open(db.URL, keyFile); err != nil {
					check.Contains(t, err.Error(), "copy that file from another broker")
				} else {
					opened.Add(1)
					must.Do(errors.Join(s.Close(), must.Get(postgres.Open(db.URL, keyFile)).Close()))
				}
			})
		}
		all.Wait()
		check.Equal(t, "brokers", opened.Load(), map[bool]int32{true: 4, false: 1}[shared])
		check.Equal(t, "key files", len(must.Get(os.ReadDir(filepath.Dir(db.KeyFile)))), 1)
	}
}

func TestADatabaseThatMustNotBeUsedIsRefused(t *testing.T) {
	t.Parallel()
	db := storetest.NewDatabase(t)
	refusal := func(url, keyFile string) string {
		_, err := postgres.Open(url, keyFile)
		return fmt.Sprint(err)
	}
	_, err := postgres.OpenExisting(db.URL, db.KeyFile)
	check.Equal(t, "before any broker", errors.Is(err, postgres.ErrEmpty), true)
	db.Open(t)
	must.Get(keyring.Load(db.KeyFile+"2", true))
	check.Contains(t, refusal(db.URL, db.KeyFile+"2"), "is not this database's sealing key")
	standby := storetest.NewDatabase(t)
	must.Get(storetest.Connect(t, os.Getenv(storetest.ServerVariable)).Exec(t.Context(),
		"alter database "+must.Get(url.Parse(standby.URL)).Path[1:]+" set default_transaction_read_only = on"))
	check.Contains(t, refusal(standby.URL, db.KeyFile), "read only")
	must.Get(session(t, db).Exec(t.Context(), "update nexusd_head set schema = 2"))
	check.Contains(t, refusal(db.URL, db.KeyFile), "its tables have version 2")

	host := must.Get(url.Parse(db.URL)).Host
	for _, password := range []string{"planted", "a@planted", "1/planted", "a?planted", "%planted", "a#planted"} {
		text := refusal("postgres://nobody:"+password+"@"+host+"/absent", db.KeyFile)
		check.Contains(t, text, "database")
		check.Lacks(t, text, "planted")
	}
}

func TestALoadThatFailsLeavesNothing(t *testing.T) {
	t.Parallel()
	db, broken := storetest.NewDatabase(t), errors.New("broken")
	load := func(outcome error) error {
		keys := must.Get(keyring.Load(db.KeyFile, true))
		return postgres.Load(t.Context(), db.URL, keys, func(put func(string, []byte) error) error {
			must.Do(put("large", make([]byte, 2<<20)))
			return outcome
		})
	}
	check.Equal(t, "the failure", load(broken), broken)
	_, err := postgres.OpenExisting(db.URL, db.KeyFile)
	check.Equal(t, "after it", errors.Is(err, postgres.ErrEmpty), true)
	must.Do(load(nil))
	check.Contains(t, fmt.Sprint(load(nil)), "is not empty")
}

func BenchmarkCommits(b *testing.B) {
	server := must.Get(testservers.StartPostgres(testservers.PostgresOptions{Fsync: true}))
	b.Cleanup(func() { must.Do(server.Close()) })
	s := storetest.Database{URL: server.URL, KeyFile: filepath.Join(b.TempDir(), "key")}.Open(b)
	for _, writers := range []int{1, 64} {
		b.Run(fmt.Sprint("writers=", writers), func(b *testing.B) {
			var next atomic.Int64
			var all sync.WaitGroup
			for range writers {
				all.Go(func() {
					for n := next.Add(1); n <= int64(b.N); n = next.Add(1) {
						must.Do(s.Update(b.Context(), func(tx store.Tx) error {
							return tx.Set(fmt.Sprint("k/", n), make([]byte, 200))
						}))
					}
				})
			}
			all.Wait()
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "commits/s")
		})
	}
}
