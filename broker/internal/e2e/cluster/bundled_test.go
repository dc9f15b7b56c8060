//go:build cluster

package cluster

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// bundledCluster starts three real nexusd, of which the first runs the plugins.
func bundledCluster(t *testing.T) (daemons []*testbed.Daemon) {
	db, token := storetest.NewDatabase(t), ""
	for range 3 {
		d := &testbed.Daemon{T: t, Client: testbed.Client{Token: token}, Machine: testbed.NewMachine(t,
			"NEXUS_DATABASE_URL="+db.URL, "NEXUS_SEALING_KEY_FILE="+db.KeyFile, "NEXUS_PEER_SILENCE=3s",
			fmt.Sprint("NEXUS_PEER_URL=https://127.0.0.1:", testbed.FreePort()))}
		d.StartBroker()
		if token == "" {
			token = d.NewToken("everything")
		}
		d.Token = token
		daemons = append(daemons, d)
	}
	return daemons
}

func TestTheBundledPluginsServeEveryBrokerAndOutliveTheOneThatRunsThem(t *testing.T) {
	t.Parallel()
	daemons, turn := bundledCluster(t), 0
	next := func() *testbed.Daemon {
		turn++
		return daemons[turn%len(daemons)]
	}
	hook := mock.NewReceiver(t)
	next().Sh("nexusd notify add ops --event live.message --webhook " + hook.URL)
	next().Sh("nexusd plugin config vector model=tiny endpoint=" + mock.NewEmbeddings(t).URL)
	agent := next().InviteAgent("create ada")

	use := func(round int, word, synonym string) {
		path := fmt.Sprintf("recall/%d.md", round)
		next().RecallEdit("create", path, fmt.Sprintf(`"content":"Mind the %s."`, word)).Text(t)
		check.Contains(t, next().RecallRead(path), word)
		check.Contains(t, next().RecallSearch(word), path)
		for range daemons {
			d := next()
			check.Eventually(t, "a hit by meaning", func() bool {
				return strings.Contains(d.RecallSearch(synonym), path)
			})
		}
		next().Call("workflow_template_manage", fmt.Sprintf(`{"action":"publish","template":{"id":%q,`+
			`"version":"1.0.0","title":"Wash","completion_conditions":["clean"],`+
			`"steps":[{"id":"a","title":"Wash","phase":"execute"}]}}`, word)).Text(t)
		check.Contains(t, next().Call("workflow_template_manage", `{"action":"list"}`).Text(t), word)
		next().Call("private_note_manage",
			fmt.Sprintf(`{"action":"write","confirmed":true,"title":%q,"content":"hush"}`, word)).Text(t)
		check.Contains(t, next().Call("private_note_manage",
			fmt.Sprintf(`{"action":"search","query":%q}`, word)).Text(t), word)

		listener := next().WithToken(agent.Key)
		poll := testbed.Async(func() testbed.Response { return listener.Get("/api/agents/events?wait=60") })
		watcher := next()
		check.Eventually(t, "presence", func() bool {
			return strings.Contains(watcher.Sh("nexusd agent list"), "online")
		})
		next().Sh("nexusd chat send ada " + word)
		check.Receive(t, poll).Contains(t, http.StatusOK, word)
		check.Contains(t, next().AgentSender(agent)("ada", "Done."), `"id"`)
		check.Eventually(t, "the notice", func() bool { return len(hook.Notices("live.message")) >= round })
		check.Eventually(t, "one status of notify", func() bool {
			status := next().Sh("nexusd notify list --json")
			return strings.Contains(status, `"waiting": 0`) && status == next().Sh("nexusd notify list --json")
		})
		check.Equal(t, "notices", len(hook.Notices("live.message")), round)
	}
	use(1, "vehicle", "automobile")

	// The broker that runs the plugins freezes in the middle of a migration, and is later killed.
	leader, survivor := daemons[0], daemons[1]
	install := func(opts fixture.Options) string {
		survivor.WriteFile(opts.Name, testbed.FixtureScript(opts, ""))
		return fmt.Sprintf("nexusd plugin install ./%s", opts.Name)
	}
	survivor.Sh(install(testbed.Alpha))
	survivor.CallAlpha("apply", "put m/k old").Text(t)
	upgrade := survivor.Start(install(fixture.Options{Name: "alpha", Migrations: 1, Start: "hang"}))
	leader.Process.Output.Await(t, "hanging in Start")
	testbed.Freeze(t, leader.Process.Pid)
	daemons = slices.Delete(daemons, 0, 1)
	check.Equal(t, "the data", next().CallAlpha("get", "m/k").Text(t), "old")
	check.Equal(t, "the upgrade's status", upgrade.ExitStatus(), 1)
	check.Contains(t, upgrade.Output.String(), "OUTCOME_UNKNOWN")
	must.Do(leader.Process.Signal(syscall.SIGKILL))
	use(2, "kitten", "feline")
}
