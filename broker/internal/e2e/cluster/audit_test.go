//go:build cluster

package cluster

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/event"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/badger"
	"github.com/nexusd/nexusd/broker/internal/platform/store/postgres"
	"github.com/nexusd/nexusd/broker/internal/service/monitor"
	"github.com/nexusd/nexusd/broker/internal/service/trend"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func auditedCall(who string, n int) audit.Record {
	return audit.Record{Time: time.Now(), WhoID: who, Action: "call", Subject: strconv.Itoa(n), Outcome: audit.OK}
}

func (p *fleetPart) recordsOf(who string) []audit.Record {
	return must.Get(p.audit.Recent(audit.Query{Who: who, Limit: 1 << 20})).Records
}

// meddlingStore has a test decide what becomes of each write.
type meddlingStore struct {
	store.Store
	meddle func(change func(store.Tx) error, write store.Updater) error
}

func (s meddlingStore) Update(_ context.Context, change func(store.Tx) error) error {
	return s.meddle(change, store.Detached(s.Store))
}

func (s fleetSetup) meddling(meddle func(change func(store.Tx) error, write store.Updater) error) fleetSetup {
	s.wrap = func(db store.Store) store.Store { return meddlingStore{db, meddle} }
	return s
}

func TestACursorMissesNoRecordOfAnyBroker(t *testing.T) {
	t.Parallel()
	setup := newFleetSetup(t)
	// This one commits long after it has chosen its key.
	slow := setup.meddling(func(change func(store.Tx) error, write store.Updater) error {
		return write(func(tx store.Tx) error {
			defer time.Sleep(10 * time.Millisecond)
			return change(tx)
		})
	})
	parts := []*fleetPart{setup.start(t), setup.start(t), slow.start(t)}
	const each = 40
	var writing sync.WaitGroup
	defer writing.Wait()
	for i, p := range parts {
		writing.Go(func() {
			for n := 0; n < each; n += 2 {
				p.audit.Add(auditedCall(fmt.Sprint("tok_", i), n))
				must.Do(p.audit.Commit(auditedCall(fmt.Sprint("tok_", i), n+1), nil))
				time.Sleep(10 * time.Millisecond)
			}
		})
	}
	var cursor int64
	seen, total, reads := map[string]int{}, 0, 0
	check.Eventually(t, "every record", func() bool {
		reads++
		page := must.Get(parts[reads%2].audit.After(cursor, audit.Query{Limit: 20}))
		for _, record := range page.Records {
			check.Equal(t, "the next of "+record.WhoID, record.Subject, strconv.Itoa(seen[record.WhoID]))
			seen[record.WhoID]++
		}
		cursor, total = page.Cursor, total+len(page.Records)
		return total == 3*each
	})
	for from := "first"; from != ""; reads++ {
		page := must.Get(parts[reads%2].audit.Browse(from, audit.Query{Limit: 25}))
		from, total = page.Older, total-len(page.Records)
	}
	check.Equal(t, "what browsing missed", total, 0)
	parts[0].audit.Add(auditedCall("tok_last", 0))
	check.Equal(t, "a call that has just ended elsewhere", len(parts[1].recordsOf("tok_last")), 1)
}

func TestRetentionCountsTheRecordsOfAllBrokers(t *testing.T) {
	t.Parallel()
	setup := newFleetSetup(t)
	setup.retention.Bytes = 20_000 // for about 190 records
	parts := setup.startThree(t)
	parts[1].audit.Add(auditedCall("tok_quiet", 0))
	for round := range 2 {
		for n := range 100 * len(parts) {
			p := parts[n%len(parts)]
			if p.audit.Add(auditedCall("tok_noisy", n)); n%20 == 19 {
				p.recordsOf("nobody") // which ends a batch
			}
		}
		check.Eventually(t, "pruning", func() bool { return len(parts[1].recordsOf("tok_noisy")) <= 220 })
		check.Equal(t, "what is left of the noisy", len(parts[1].recordsOf("tok_noisy")) > 150, true)
		check.Equal(t, "the quiet one's", len(parts[1].recordsOf("tok_quiet")), 1)
		if round == 0 { // another broker takes over
			parts[0].stop()
			parts = parts[1:]
		}
	}
}

func TestTheAuditLogOutlastsAnOutage(t *testing.T) {
	t.Parallel()
	relayed, relay := newFleetSetup(t).throughRelay(t)
	p := relayed.start(t)
	relay.Outage()
	const bound, share = 100_000, 16_384
	for n := range bound + 2*share {
		p.audit.Add(auditedCall("tok_noisy", n))
	}
	p.audit.Add(auditedCall("tok_quiet", 0))
	var noisy, quiet int
	relay.Restore()
	p.stop()
	must.Do(relayed.db.Open(t).View(t.Context(), func(tx store.Tx) error {
		return tx.Scan("audit/", "", store.Ascending, func(key string, lines []byte) (bool, error) {
			if strings.HasSuffix(key, "tok_noisy") {
				noisy += bytes.Count(lines, []byte("\n"))
			} else {
				quiet++
			}
			return true, nil
		})
	}))
	check.Equal(t, "the records that were kept", fmt.Sprint(noisy, quiet), fmt.Sprint(bound+share, 1))
}

func TestABrokerThatStopsWithoutItsDatabaseWritesEachRecordOnceLater(t *testing.T) {
	t.Parallel()
	setup := newFleetSetup(t)
	reader := setup.start(t)
	var writes atomic.Int32
	failing := setup.meddling(func(change func(store.Tx) error, write store.Updater) error {
		if writes.Add(1) == 1 { // only the answer is lost
			must.Do(write(change))
		}
		return postgres.ErrUnreachable
	}).start(t)
	failing.audit.Add(auditedCall("tok_a", 0))
	check.Equal(t, "at first", len(reader.recordsOf("tok_a")), 1)
	failing.audit.Add(auditedCall("tok_a", 1))
	failing.stop()
	for range 2 {
		setup.start(t).stop()
		check.Equal(t, "after a start", len(reader.recordsOf("tok_a")), 2)
	}
}

func TestTheChartsCountTheCallsOfAllBrokers(t *testing.T) {
	t.Parallel()
	members := testbed.NewMembers(t, 3)
	var trends []*trend.Trend
	for _, m := range members {
		trends = append(trends, trend.Join(m.Store, m.Cluster, zerolog.Nop()))
	}
	tool := audit.ToolKey{Listing: 7}
	var counting sync.WaitGroup
	for _, counted := range trends {
		counting.Go(func() {
			for n := range 20 {
				record := auditedCall("tok_a", n)
				record.Listed = tool
				if counted.Count(&record); n%6 == 0 {
					counted.Save()
				}
			}
		})
	}
	counting.Wait()
	for _, counted := range trends {
		_, sum := counted.Last(time.Now(), 2, time.Hour)
		counts := fmt.Sprint(sum.Calls, counted.ToolCalls(time.Now(), tool), counted.UseBy(time.Now(), "tok_a"))
		check.Equal(t, "the counts", counts, "60 60 {60 0}")
	}
}

type eventTranscript struct{ *check.Transcript }

func (eventTranscript) Wants(string) bool { return true }

func (s eventTranscript) Accept(events []event.Event) {
	for _, e := range events {
		fmt.Fprintln(s, e.Text)
	}
}

func TestAConditionIsReportedOnceForTheCluster(t *testing.T) {
	t.Parallel()
	heard := eventTranscript{check.NewTranscript(t, "events")}
	var conditions atomic.Int32
	conditions.Store(1)
	shared := monitor.Check{Type: "test", Find: func(yield func(string, func() event.Event) bool) {
		for n := range conditions.Load() {
			yield(fmt.Sprint(n), func() event.Event { return event.Event{Text: fmt.Sprint("condition ", n)} })
		}
	}}
	members, stops := testbed.NewMembers(t, 3), []func(){}
	for i, m := range members {
		bus := event.NewBus(zerolog.Nop())
		bus.Connect(heard)
		disk := monitor.LowDisk(fmt.Sprint("b", i), func() (badger.Space, error) { return badger.Space{}, nil })
		watch := must.Get(monitor.Open(m.Store, bus, zerolog.Nop(), monitor.OnEachBroker(m.Cluster, disk), shared))
		stops = append(stops, testbed.RunUntilStopped(t, func(ctx context.Context) error {
			watch.Run(ctx, m.Cluster, 20*time.Millisecond)
			return nil
		}))
		defer stops[i]()
		heard.Await(t, "condition 0")
		heard.Await(t, fmt.Sprint("broker at b", i))
	}
	stops[0]()
	conditions.Add(1)
	heard.Await(t, "condition 1")
	check.Equal(t, "the events", strings.Count(heard.String(), "\n"), 5)
}
