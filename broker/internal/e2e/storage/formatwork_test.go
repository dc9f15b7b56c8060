package storage

import (
	"fmt"
	"strings"
	"syscall"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// makeJobs leaves a job that has its result, and one that waits for approval and so still has its arguments.
func makeJobs(d *archivedBroker) {
	d.secrets["careful token"] = d.NewToken("careful --approve")
	careful := d.WithToken(d.secrets["careful token"])
	start := func(tool, word string) string {
		const call = `{"tool":%q,"nodes":"dock","arguments":{"say":%q},"wait_seconds":0}`
		return careful.Fleet("fleet_call", fmt.Sprintf(call, tool, word)).Handle
	}
	d.secrets["ended job"], d.secrets["waiting job"] = start("echo", "early"), start("task_manage", "patient")
	check.Contains(d.T, d.jobResult("ended job"), "early")
	d.awaitApproval()
}

func useJobs(d *archivedBroker) {
	listed := d.WithToken(d.secrets["careful token"]).Call("fleet_result", "{}").Text(d.T)
	for _, j := range must.Decode[struct{ Jobs []job.Summary }](listed).Jobs {
		expiresFrom := j.UpdatedAt
		if j.Status == job.Running {
			expiresFrom = j.StartedAt
		}
		check.Equal(d.T, "postpone has moved the job of "+j.Tool, expiresFrom.Year() > 2100, true)
	}
	check.Contains(d.T, listed, d.secrets["ended job"], d.secrets["waiting job"])
	check.Contains(d.T, d.jobResult("ended job"), "early")
	d.Sh("nexusd approval allow " + d.awaitApproval())
	check.Contains(d.T, d.jobResult("waiting job"), "patient")
}

func (d *archivedBroker) jobResult(name string) string {
	return d.WithToken(d.secrets["careful token"]).
		Call("fleet_result", fmt.Sprintf(`{"handle":%q,"wait_seconds":20}`, d.secrets[name])).Text(d.T)
}

func (d *archivedBroker) awaitApproval() (id string) {
	var calls []struct{ ID string }
	check.Eventually(d.T, "a waiting call", func() bool {
		calls = must.Decode[[]struct{ ID string }](d.Sh("nexusd approval list --json"))
		return len(calls) == 1
	})
	return calls[0].ID
}

// makeNotices leaves a reported change whose notice has failed, and an event that the plugin has not taken yet.
func makeNotices(d *archivedBroker) {
	d.receiver.Down.Store(true)
	d.secrets["webhook secret"] = must.Decode[struct{ Secret string }](d.Sh(
		"nexusd notify add ops --json --event tool.changed --event live.message --webhook " + d.receiver.URL)).Secret
	d.changeTool("earlier")
	check.Eventually(d.T, "a failed attempt", func() bool {
		return strings.Contains(d.Sh("nexusd notify list"), "answered 503")
	})

	plugin := d.Plugin("notify").PID
	testbed.Freeze(d.T, plugin)
	d.T.Cleanup(func() { _ = syscall.Kill(plugin, syscall.SIGKILL) })
	agent := must.Decode[struct{ Key string }](d.Sh("nexusd agent create eve --json"))
	client := d.WithToken(agent.Key)
	client.URL += "/api"
	client.Call("send_message", `{"to":"owner","text":"Hello."}`).Text(d.T)
}

func useNotices(d *archivedBroker) {
	webhook := must.Get(standardwebhooks.NewWebhook(d.secrets["webhook secret"]))
	changed := d.receiver.Await(`"tool":"earlier"`)
	must.Do(webhook.Verify([]byte(changed.Body), changed.Header))
	for _, notice := range []string{changed.Body, d.receiver.Await(`"agent":"eve"`).Body} {
		check.Contains(d.T, notice, `"timestamp":"21`) // postpone keeps them from expiring
	}

	d.changeTool("later")
	d.receiver.Await(`"tool":"later"`)
	check.Equal(d.T, "notices of the change that had been reported", len(d.receiver.Notices(`"tool":"earlier"`)), 1)
}

// changeTool has a new node offer a tool of this name, and then change it.
func (d *archivedBroker) changeTool(name string) {
	ad := d.NewAgentDock("with-"+name, "")
	ad.Tools[name] = ad.Tools["echo"]
	link := ad.Connect()
	check.Eventually(d.T, "the tool", func() bool { return strings.Contains(d.ToolNames(), name) })
	must.Do(link.Close())
	check.Receive(d.T, link.Ended)
	ad.Descriptions = map[string]string{name: "It has changed."}
	ad.Connect()
}
