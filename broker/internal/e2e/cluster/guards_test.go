//go:build cluster

package cluster

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

var echoGuard = []fixture.Guard{{Name: "one", Tools: []string{"echo"}, Only: "before"}}

func TestABrokerIsReadyWithItsGuardProcessWhichThenTakesTheVerdictsThatWait(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 2)
	leader, b := brokers[0], brokers[1]
	leader.Log.Await(t, "this broker runs the plugins")
	b.Install(fixture.Options{Name: "alpha", Guards: echoGuard, Start: "held"})
	b.Manage(http.MethodPatch, "/v1/guards/alpha.one", json.RawMessage(`{"timeout_ms":60000}`), nil)
	b.CallAlpha("apply", "put hold/cache x", "put hold/alpha x").Text(t)
	b.Restart()
	b.NewNode("n", testbed.WithTools(mock.Echo))
	const call = `{"node_id":"n","one":"sign"}`
	check.Contains(t, b.Call("echo", call).Text(t), `"signed":"one"`)
	check.Equal(t, "readiness without its guard process", b.Get("/readyz").Status, http.StatusServiceUnavailable)

	// The process that would take over from the leader's is held for good.
	leader.Stop()
	waiting := b.CallAsync("echo", call)
	db := storetest.Database{URL: b.Config.Cluster.DatabaseURL, KeyFile: b.Config.Cluster.SealingKeyFile}.Open(t)
	must.Do(db.Update(t.Context(), func(tx store.Tx) error { return tx.Delete("plugin-data/alpha/data/hold/cache") }))
	check.Contains(t, check.Receive(t, waiting).Text(t), `"signed":"one"`)
	check.Eventually(t, "readiness", func() bool { return b.Get("/readyz").Status == http.StatusOK })
}

func TestGuardedCallsOutlastADatabaseOutage(t *testing.T) {
	t.Parallel()
	var relays []*testbed.Relay
	brokers := testbed.NewCluster(t, 2, throughRelays(t, &relays))
	brokers[0].Log.Await(t, "this broker runs the plugins")
	b := brokers[1]
	b.NewNode("n", testbed.WithTools(mock.Echo))
	// The leader gets a guard process too, also for a guard that arrives with a migration.
	b.Install(testbed.Alpha)
	b.Install(fixture.Options{Name: "alpha", Guards: echoGuard, Migrations: 1})
	for _, id := range []string{"1", "2"} {
		check.Eventually(t, "the guard process of broker "+id, func() bool {
			var log pluginhost.LogPage
			b.Manage(http.MethodGet, "/v1/plugins/alpha/logs", nil, &log)
			return slices.ContainsFunc(log.Lines, func(l pluginhost.LogLine) bool {
				return strings.HasPrefix(l.Message(), "[guards of broker "+id+"] [broker] guard process")
			})
		})
	}
	b.Manage(http.MethodPatch, "/v1/guards/alpha.one", json.RawMessage(`{"timeout_ms":1500}`), nil)

	for _, relay := range relays {
		relay.Outage()
	}
	counted := b.CallAsync("echo", `{"node_id":"n","one":"count"}`)
	spinning := b.CallAsync("echo", `{"node_id":"n","one":"spin"}`)
	for began := time.Now(); time.Since(began) < 2*time.Second; time.Sleep(100 * time.Millisecond) {
		for _, at := range brokers {
			check.Contains(t, at.Call("echo", `{"node_id":"n","one":"sign"}`).Text(t), `"signed":"one"`)
		}
	}
	for _, relay := range relays {
		relay.Restore()
	}
	check.Contains(t, check.Receive(t, counted).Text(t), "count")
	check.Equal(t, "the verdicts counted", b.CallAlpha("get", "verdicts").Text(t), "1")
	check.Receive(t, spinning).Fails(t, "GUARD_UNAVAILABLE")
}
