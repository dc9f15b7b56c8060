package bundled

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"syscall"
	"testing"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const hookToken = "wombatpath"

// addWebhook returns the receiver, and its secret.
func addWebhook(d *testbed.Daemon, nameAndFlags string) (*mock.Receiver, string) {
	hook := mock.NewReceiver(d.T)
	added := d.Sh(fmt.Sprintf("echo %s/%s | nexusd notify add --json --webhook - %s", hook.URL, hookToken,
		nameAndFlags))
	return hook, must.Decode[struct{ Secret string }](added).Secret
}

// checkLink follows a notice's link as the owner.
func checkLink(d *testbed.Daemon, web *testbed.WebClient, notice mock.Notice, words ...string) {
	d.T.Helper()
	link := must.Decode[struct{ Data struct{ URL string } }](notice.Body).Data.URL
	web.Get(must.Get(url.Parse(link)).RequestURI()).Contains(d.T, http.StatusOK, words...)
}

func TestNotifyCommandsKeepURLsAndSecretsSecret(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t, "NEXUS_LOG_LEVEL=debug")
	check.Equal(t, "an empty list", strings.TrimSpace(d.Sh("nexusd notify list --json")), "[]")
	hook, secret := addWebhook(d, "ops --event live.message --event 'node.*'")
	ntfy := mock.NewReceiver(t)
	said := d.Sh("nexusd notify add phone --ntfy " + ntfy.URL + "/" + hookToken)
	said += d.Sh("nexusd notify test ops && nexusd notify test phone --json")
	check.Contains(t, ntfy.Await("notify.test").Body, `"topic":"`+hookToken+`"`)
	test := hook.Await("notify.test")
	must.Do(must.Get(standardwebhooks.NewWebhook(secret)).Verify([]byte(test.Body), test.Header))

	hook.Down.Store(true)
	for command, cause := range map[string]string{
		"test ops": "503", "test nobody": "NOT_FOUND", "add x": "either --webhook",
		"add x --ntfy " + ntfy.URL + "/" + hookToken + " --event nope": "live.message",
		"add x --ntfy " + ntfy.URL + "/" + hookToken + " --event ''":   "--event is empty",
		"add ops --webhook " + hook.URL + "/" + hookToken:              "CONFLICT",
	} {
		failure := d.ShFails("nexusd notify " + command)
		check.Contains(t, failure, cause)
		said += strings.ReplaceAll(failure, command, "")
	}
	said += d.Sh("nexusd notify list && nexusd notify list --json && nexusd audit --json && nexusd plugin list --json")
	check.Contains(t, said, "live.message, node.*", "It answered 503", "notify.receiver.add")
	said += d.SignInOwner().Get("/notify").Body + d.Process.Output.String()
	for _, private := range []string{hookToken, strings.TrimPrefix(secret, "whsec_")} {
		check.Lacks(t, said, private)
		check.Equal(t, "files with a secret", fmt.Sprint(d.FilesContaining(private)), "[]")
	}
	check.Equal(t, "an MCP token", d.Get("/v1/notify/receivers").Status, http.StatusUnauthorized)
	check.Contains(t, d.Sh("nexusd notify remove ops --json"), `"name": "ops"`)
	check.Lacks(t, d.Sh("nexusd notify list"), "ops")
}

func TestANoticeOutlivesThePluginAndTheBroker(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	hook, _ := addWebhook(d, "ops --event live.message")
	ada, bob := d.InviteAgent("create ada"), d.InviteAgent("create bob")
	send := func(from testbed.AgentInvitation, arguments string) {
		agent := d.WithToken(from.Key)
		agent.URL += "/api"
		agent.Call("send_message", `{"text":"numbattext",`+arguments+`}`).Text(t)
	}
	hook.Down.Store(true)
	d.Sh("nexusd chat send bob hello")
	send(bob, `"to":"ada"`)
	send(ada, `"to":"owner","idempotency_key":"1"`)
	send(ada, `"to":"owner","idempotency_key":"1"`)
	check.Eventually(t, "an attempt", func() bool { return len(hook.Notices("ada")) > 0 })

	must.Do(syscall.Kill(d.Plugin("notify").PID, syscall.SIGKILL))
	send(bob, `"to":"owner"`)
	check.Eventually(t, "both notices", func() bool {
		return strings.Contains(d.Sh("nexusd notify list --json || true"), `"waiting": 2`)
	})
	d.CrashAndRestart()
	hook.Down.Store(false)
	first := hook.Await("ada")
	hook.Await("bob")
	ids := map[string]bool{}
	for _, notice := range hook.Notices("") {
		check.Lacks(t, notice.Body, "numbattext")
		ids[notice.Header.Get("Webhook-Id")] = true
	}
	check.Equal(t, "ids", len(ids), 2)
	checkLink(d, d.SignInOwner(), first, "numbattext")
}

func TestTheOwnerHearsOfAWaitingCall(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	hook, _ := addWebhook(d, "ops")
	ad := d.NewAgentDock("dock", "")
	ad.Tools["wipe"] = ad.Tools["echo"]
	ad.Connect()
	careful := d.WithToken(d.NewToken("careful --approve"))
	done := careful.CallAsync("wipe", `{"node_id":"dock","say":"numbatargument"}`)
	waiting := hook.Await("approval.waiting")
	check.Contains(t, waiting.Body, `"credential":"careful"`, `"node":"dock"`, `"tool":"wipe"`)
	check.Lacks(t, waiting.Body, "numbatargument")
	checkLink(d, d.SignInOwner(), waiting, "numbatargument")
	type listed struct{ Details struct{ ID string } }
	id := must.Decode[struct{ Data struct{ Events []listed } }](waiting.Body).Data.Events[0].Details.ID
	d.Sh("nexusd approval allow " + id)
	check.Receive(t, done).Text(t)
}

func TestARequestWhoseClientHasLeftIsNotReportedAsEnded(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	hook, _ := addWebhook(d, "ops")
	d.NewAgentDock("dock", "").Connect()
	check.Eventually(t, "its link", func() bool { return d.Call("echo", `{"node_id":"dock"}`).Succeeded() })
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	careful := d.WithToken(d.NewToken("careful --approve"))
	go careful.DoContext(ctx, http.MethodPost, "/mcp", testbed.ToolCall("1", "task_manage", `{"node_id":"dock"}`))
	hook.Await("approval.waiting")
	leave()
	check.Eventually(t, "the call's end", func() bool {
		return strings.Contains(careful.Call("fleet_result", "{}").Text(t), `"status":"error"`)
	})

	d.Call("fleet_call", `{"tool":"echo","wait_seconds":0}`).Text(t)
	check.Contains(t, hook.Await("job.finished").Body, `"tool":"echo"`)
	check.Equal(t, "notices of that end", len(hook.Notices("NOT_APPROVED")), 0)
}

func TestTheOwnerHearsOnceOfEachConditionOfTheFleet(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t, "NEXUS_LINK_GRACE=0s", "NEXUS_RECONNECT_WAIT=0s")
	early, late, disabled := d.NewAgentDock("early", ""), d.NewAgentDock("late", ""), d.NewAgentDock("disabled", "")
	d.NewAgentDock("never-linked", "")
	link := early.Connect()
	disabled.Connect()
	d.Sh("nexusd node disable disabled")
	d.Pair("pi")
	d.Start(`agentlink run -- sh -c 'echo numbatoutput >&2; exit 1'`)
	hook, _ := addWebhook(d, "ops --event node.offline --event server.failing")
	web := d.SignInOwner()
	failing := hook.Await("server.failing")
	check.Contains(t, failing.Body, `"node":"pi"`)
	check.Lacks(t, failing.Body, "numbatoutput")
	checkLink(d, web, failing, "pi")

	_ = link.Close()
	checkLink(d, web, hook.Await(`\"early\" is offline`), "early")
	check.Eventually(t, "an empty queue", func() bool {
		return strings.Contains(d.Sh("nexusd notify ls --json"), `"waiting": 0`)
	})
	d.Process.Stop(syscall.SIGTERM)
	d.StartBroker()
	late.Client = d.WithToken(late.Token)
	link = late.Connect()
	check.Eventually(t, "its link", func() bool {
		return d.Call("echo", `{"node_id":"late"}`).Succeeded()
	})
	_ = link.Close()
	hook.Await(`\"late\" is offline`)
	for text, want := range map[string]int{"early": 1, "server.failing": 1, "disabled": 0, "never-linked": 0} {
		check.Equal(t, "notices with "+text, len(hook.Notices(text)), want)
	}
}

func TestAFleetCallThatWaitsOnManyNodesIsSummarisedAndItsEndIsHeard(t *testing.T) {
	t.Parallel()
	const nodes = 24
	d := testbed.NewDaemon(t)
	hook, _ := addWebhook(d, "ops --event approval.waiting --event job.finished")
	var names []string
	for i := range nodes {
		names = append(names, fmt.Sprint("dock", i))
		ad := d.NewAgentDock(names[i], "")
		ad.Tools["wipe"] = ad.Tools["echo"]
		ad.Connect()
	}
	check.Eventually(t, "all links", func() bool { return strings.Count(d.Sh("nexusd node list"), "online") == nodes })
	careful := d.WithToken(d.NewToken("careful --approve"))
	careful.Call("fleet_call",
		`{"tool":"wipe","arguments":{"say":"numbatargument"},"wait_seconds":0,"nodes":`+must.Encode(names)+`}`).Text(t)
	hook.Await("4 more events of the type approval.waiting")
	check.Equal(t, "notices", len(hook.Notices("approval.waiting")), 21)

	for _, waiting := range must.Decode[[]struct{ ID string }](d.Sh("nexusd approval list --json")) {
		d.Sh("nexusd approval allow " + waiting.ID)
	}
	check.Contains(t, hook.Await("job.finished").Body, `"outcome":"ok"`, `"credential":"careful"`)
	check.Equal(t, "notices with the argument or result", len(hook.Notices("numbatargument")), 0)
}
