//go:build cluster

package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/sharedfile"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// pluginCluster starts three brokers, of which the first runs the plugins. The others have the ids 2 and 3.
func pluginCluster(t *testing.T, changes ...func(*broker.Config)) []*testbed.Broker {
	brokers := testbed.NewCluster(t, 3, changes...)
	brokers[0].Log.Await(t, "this broker runs the plugins")
	return brokers
}

func storedPrograms(t *testing.T, b *testbed.Broker) (names []string) {
	db := storetest.Database{URL: b.Config.Cluster.DatabaseURL, KeyFile: b.Config.Cluster.SealingKeyFile}.Open(t)
	must.Do(db.View(t.Context(), func(tx store.Tx) error {
		for _, file := range must.Get(sharedfile.List(tx, "plugins/")) {
			names = append(names, filepath.Base(file.Name))
		}
		return nil
	}))
	return names
}

func TestAPluginsWholeLifeHoldsOnEveryBroker(t *testing.T) {
	t.Parallel()
	brokers := pluginCluster(t, func(c *broker.Config) { c.Limits.PluginBytes = 64 << 10 })
	a, b, c := brokers[0], brokers[1], brokers[2]
	everywhere := func(want, what string, args ...string) {
		t.Helper()
		for _, at := range brokers {
			check.Equal(t, what, at.CallAlpha(what, args...).Text(t), want)
		}
	}
	b.Install(testbed.Alpha)
	everywhere("1", "version")
	everywhere("1", "runs")
	check.Contains(t, c.TryInstall(fixture.Options{Name: "beta", Tool: "alpha_do"}), "CONFLICT", "alpha_do")
	check.Contains(t, c.TryInstall(fixture.Options{Name: "alpha", Start: "fail"}), "no licence file")

	// A second person's scope holds for what the plugin does on their behalf.
	c.NewNode("n", testbed.WithTools(mock.Echo))
	other := c.NamedToken("other")
	check.Contains(t, other.CallAlpha("whoami").Text(t), "token:other:")
	check.Equal(t, "a node's tool", other.CallAlpha("call", "echo", `{"node_id":"n","a":1}`).Text(t), `{"a":1}`)
	large := strings.Repeat("body", 200_000)
	c.Do(http.MethodPost, "/alpha/copy", large).Equals(t, http.StatusOK, large)

	var counting sync.WaitGroup
	for i := range 9 {
		counting.Go(func() { brokers[i%3].CallAlpha("increment", "count").Text(t) })
	}
	counting.Wait()
	everywhere("9", "get", "count")
	fill := func(at *testbed.Broker, prefix string) testbed.CallResult {
		return at.Call("alpha_do", fmt.Sprintf(`{"do":"fill","count":1,"args":[%q,"40000"]}`, prefix))
	}
	fill(b, "b").Text(t)
	fill(c, "c").Fails(t, "QUOTA_EXCEEDED")

	check.Contains(t, c.ConfigureAlpha(`{"colour":"brown"}`), "Not brown.")
	c.ConfigureAlpha(`{"colour":"red"}`)
	everywhere("{red map[a:1] }", "settings")

	c.Install(fixture.Options{Name: "alpha", Version: "2"})
	everywhere("2", "version")
	before := a.Plugin("alpha")
	check.Equal(t, "the stored programs", fmt.Sprint(storedPrograms(t, a)), "["+before.SHA256+"]")
	cached, changed := filepath.Join(a.Config.DataDir, "plugins", before.SHA256), testbed.Alpha
	must.Do(cmp.Or(os.Remove(cached), os.WriteFile(cached, []byte(testbed.FixtureScript(changed, "")), 0o700)))
	b.Manage(http.MethodPost, "/v1/plugins/alpha/restart", nil, nil)
	everywhere("2", "version")
	after := c.Plugin("alpha")
	check.Equal(t, "the status", fmt.Sprint(after.State, " ", after.Broker, after.PID != before.PID), "running 1 true")
	var log pluginhost.LogPage
	b.Manage(http.MethodGet, "/v1/plugins/alpha/logs", nil, &log)
	check.Contains(t, must.Encode(log), fmt.Sprintf("process %d is running", after.PID), `"broker":1`)

	c.Manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	for _, at := range brokers {
		check.Equal(t, "a disabled plugin's tool", at.HasTool("alpha_do"), false)
	}
	b.Manage(http.MethodPost, "/v1/plugins/alpha/enable", nil, nil)
	everywhere("9", "get", "count")

	c.Manage(http.MethodDelete, "/v1/plugins/alpha?purge=true", nil, nil)
	for _, at := range brokers {
		check.Equal(t, "a removed plugin's route", at.Get("/alpha/public").Status, http.StatusNotFound)
	}
	check.Equal(t, "the stored programs", len(storedPrograms(t, a)), 0)
	check.Contains(t, fmt.Sprint(c.TryManage(http.MethodGet, "/v1/plugins/alpha", nil, nil)), "NOT_FOUND")
	b.Install(testbed.Alpha)
	c.CallAlpha("get", "count").Fails(t, "NOT_FOUND")
	check.Contains(t, must.Encode(a.AuditRecords("")), "plugin.purge")
}

func TestAPluginsCredentialEndsOnEveryBrokerWithItsOpenRequests(t *testing.T) {
	t.Parallel()
	brokers := pluginCluster(t)
	brokers[0].Install(testbed.Alpha)
	id, secret, _ := strings.Cut(brokers[1].CallAlphaAsOwner("issue", "agent", "ada"), " ")
	var polls []io.Reader
	for _, b := range brokers {
		b.WithToken(secret).Get("/alpha/agent").Contains(t, http.StatusAccepted, "credential:ada")
		poll, err := b.WithToken(secret).Open(t.Context(), http.MethodGet, "/alpha/poll", "")
		must.Do(err)
		defer poll.Body.Close()
		polls = append(polls, poll.Body)
	}
	check.Equal(t, "revoking", brokers[2].CallAlphaAsOwner("revoke", id), "revoked")
	for i, b := range brokers {
		check.Equal(t, "a revoked key", b.WithToken(secret).Get("/alpha/agent").Status, http.StatusUnauthorized)
		cut := testbed.Async(func() bool { _, err := io.ReadAll(polls[i]); return err != nil })
		check.Equal(t, "its open request was cut", check.Receive(t, cut), true)
	}
}

func TestAGuardIsNeverSkippedAndRunsOnEachBroker(t *testing.T) {
	t.Parallel()
	brokers := pluginCluster(t)
	b, c := brokers[1], brokers[2]
	b.NewNode("n", testbed.WithTools(mock.Echo))
	const call = `{"node_id":"n","one":"sign","two":"sign","word":"secret"}`
	everywhere := func(parts ...string) {
		t.Helper()
		for _, at := range brokers {
			check.Contains(t, at.Call("echo", call).Text(t), parts...)
		}
	}
	everywhere(`"secret"`)

	// No call fails while the guard arrives or changes.
	var done atomic.Bool
	var calling sync.WaitGroup
	calling.Go(func() {
		for !done.Load() {
			if result := c.Call("echo", call); !result.Succeeded() {
				t.Errorf("a call meanwhile: %s", result.Body)
				return
			}
		}
	})
	defer calling.Wait()
	defer done.Store(true)
	guards := []fixture.Guard{{Name: "one"}, {Name: "two", Only: "before"}}
	c.Install(fixture.Options{Name: "alpha", Guards: guards})
	everywhere(`"onetwo"`, "blue secret")
	b.Manage(http.MethodPatch, "/v1/guards", json.RawMessage(`{"order":["alpha.two"]}`), nil)
	everywhere(`"twoone"`)
	b.ConfigureAlpha(`{"colour":"red"}`)
	everywhere("red secret")
	c.Install(fixture.Options{Name: "alpha", Guards: guards, Migrations: 1})
	everywhere(`"twoone"`, "red secret")
	done.Store(true)

	// The process that a verdict ends is the second broker's own, and the third reports that.
	c.Install(fixture.Options{Name: "beta", Guards: []fixture.Guard{{Name: "three"}}})
	awaitLine := func(start string) {
		check.Eventually(t, start, func() bool {
			var log pluginhost.LogPage
			c.Manage(http.MethodGet, "/v1/plugins/beta/logs", nil, &log)
			return slices.ContainsFunc(log.Lines, func(l pluginhost.LogLine) bool {
				return strings.HasPrefix(l.Message(), "[guards of broker 2] [broker] "+start)
			})
		})
	}
	awaitLine("guard process")
	b.Call("echo", `{"node_id":"n","three":"exit"}`).Fails(t, "beta.three")
	awaitLine("the guard process failed")
	b.Call("echo", `{"node_id":"n","three":"refuse"}`).Fails(t, "Not today")
	beta := c.Plugin("beta")
	check.Equal(t, "who failed", fmt.Sprint(beta.Guards[0].LastFailure.Broker, " ", beta.Restarts), "2 0")
}

func TestEventsOfAllBrokersAreHandledOnceAndInOrderThroughARollingRestart(t *testing.T) {
	t.Parallel()
	brokers := pluginCluster(t)
	brokers[1].Install(fixture.Options{Name: "alpha", Publishes: []string{"news"}, Hears: []string{"alpha.*"}})
	want := ""
	publish := func(through *testbed.Broker) {
		for range 3 {
			text := strconv.Itoa(strings.Count(want, "\n"))
			through.CallAlpha("publish", "news", text).Text(t)
			want += "alpha.news|alpha|" + text + "||map[]|plugin\n"
		}
		check.Eventually(t, "the events", func() bool {
			heard := through.CallAlpha("get", "heard")
			return heard.Succeeded() && strings.Count(heard.Text(t), "\n") >= strings.Count(want, "\n")
		})
		check.Equal(t, "the events", through.CallAlpha("get", "heard").Text(t), want)
	}
	brokers[1].CallAlphaAsOwner("subscribe")
	brokers[2].CallAlpha("publish", "news", "unwanted").Text(t)
	brokers[2].CallAlpha("publish", "news", "unwanted").Text(t)
	brokers[1].CallAlphaAsOwner("subscribe", "*")
	for i, b := range brokers {
		next := brokers[(i+1)%3]
		publish(next)
		stale := filepath.Join(b.Config.DataDir, "cache", "alpha", "stale")
		slow := next.CallAsync("alpha_do", `{"do":"version","count":100}`)
		b.Stop()
		check.Receive(t, slow).Text(t)
		publish(next)
		// It comes back with nothing, as a new broker does.
		must.Do(os.RemoveAll(filepath.Join(b.Config.DataDir, "plugins")))
		must.Do(cmp.Or(os.MkdirAll(filepath.Dir(stale), 0o700), os.WriteFile(stale, nil, 0o600)))
		b.Start()
		_, err := os.Stat(stale)
		check.Equal(t, "the cache is gone", os.IsNotExist(err), true)
		check.Equal(t, "the runs of one process", b.CallAlpha("runs").Text(t), "1")
	}
}

func TestAStartingBrokerLeavesAMigrationAloneAndCallsWaitForIt(t *testing.T) {
	t.Parallel()
	brokers := pluginCluster(t)
	a, b, c := brokers[0], brokers[1], brokers[2]
	b.Install(testbed.Alpha)
	b.CallAlpha("apply", "put m/k old").Text(t)
	installing, giveUp := context.WithCancel(t.Context())
	defer giveUp()
	hanging := testbed.FixtureScript(fixture.Options{Name: "alpha", Migrations: 1, Start: "hang"}, "")
	installed := testbed.Async(func() error {
		return api.Client{DataDir: b.Config.DataDir}.Do(installing, http.MethodPost, "/v1/plugins",
			strings.NewReader(hanging), new(json.RawMessage))
	})
	a.Log.Await(t, "hanging in Start")
	db := storetest.Database{URL: a.Config.Cluster.DatabaseURL, KeyFile: a.Config.Cluster.SealingKeyFile}.Open(t)
	c.Restart()
	must.Do(db.View(t.Context(), func(tx store.Tx) error {
		check.Contains(t, string(must.Get(tx.Get("plugin-data/alpha/data/m/k"))), "old0")
		return nil
	}))
	check.Equal(t, "the state", c.Plugin("alpha").State, pluginhost.Migrating)
	waiting := c.CallAsync("alpha_do", `{"do":"get","args":["m/k"]}`)
	giveUp()
	check.Equal(t, "the install failed", check.Receive(t, installed) != nil, true)
	check.Equal(t, "after the undoing", check.Receive(t, waiting).Text(t), "old")

	c.Install(fixture.Options{Name: "alpha", Migrations: 2})
	for _, at := range brokers {
		check.Equal(t, "migrated once", at.CallAlpha("get", "m/k").Text(t), "old01")
	}
}
