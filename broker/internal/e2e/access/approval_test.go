package access

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func decideApproval(b *testbed.Broker, verb string) approval.Call {
	b.T.Helper()
	call := b.AwaitApprovals(1)[0]
	b.Manage(http.MethodPost, "/v1/approvals/"+call.ID+"/"+verb, nil, nil)
	return call
}

func TestADestructiveCallWaitsForTheOwnerOnEveryEndpoint(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	g.Release()
	config := testbed.WithTools(mock.Echo, g.Tool())
	config.Servers = append(config.Servers, mock.LegacyServer("s", mock.Definition("silent"),
		`{"name":"adds","inputSchema":{"type":"object"},"annotations":{"destructiveHint":false}}`))
	b.NewNode("n", config)
	b.AwaitTools("agentdock_context adds echo silent wait")
	supervised := b.NewApprovalToken("careful")
	supervised.Call("echo", `{"node_id":"n"}`).Text(t)
	supervised.Call("adds", `{"node_id":"n"}`).Text(t)

	call := supervised.CallAsync("wait", `{"node_id":"n","n":1.0,"cmd":"ls","cmd":"rm"}`)
	b.AwaitApprovals(1)
	check.Equal(t, "run before the decision", len(g.Started), 0)
	held := decideApproval(b, "allow")
	check.Equal(t, "shown",
		held.Who+" "+held.Node+" "+string(held.Arguments), "careful n "+check.Receive(t, call).Text(t))
	check.Contains(t, fmt.Sprint(b.TryManage(http.MethodPost, "/v1/approvals/"+held.ID+"/allow", nil, nil)),
		"NOT_FOUND")

	for endpoint, call := range map[string]func() testbed.CallResult{
		"/mcp":       func() testbed.CallResult { return supervised.Call("wait", `{"node_id":"n"}`) },
		"per server": func() testbed.CallResult { return supervised.AtServer("n", "s").Call("silent", `{}`) },
		"fleet_call": func() testbed.CallResult { return supervised.Call("fleet_call", `{"tool":"wait","nodes":"*"}`) },
		"a grant": func() testbed.CallResult {
			return b.WithToken(b.SignInOwner().Grant(b.NewOAuthClient("app"), "level", "approve").Access).Call("wait",
				`{"node_id":"n"}`)
		},
	} {
		waiting := testbed.Async(call)
		decideApproval(b, "deny")
		check.Contains(t, endpoint+check.Receive(t, waiting).Body, "NOT_APPROVED", "denied")
	}
	check.Equal(t, "runs", len(g.Started), 1)
	check.Equal(t, "audited",
		fmt.Sprint(len(b.AuditRecords("action=approval")), len(b.AuditRecords("outcome=NOT_APPROVED"))), "5 4")
}

func TestAnUnansweredApprovalRunsNothing(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	b.NewNode("n", agentlink.Config{Tools: []agentlink.Tool{g.Tool()}})
	supervised := b.NewApprovalToken("careful")
	revoked := b.NewApprovalToken("revoked")

	ctx, leave := context.WithCancel(t.Context())
	go supervised.DoContext(ctx, http.MethodPost, "/mcp", testbed.ToolCall("1", "wait", `{"node_id":"n"}`))
	go supervised.CallModern(ctx, "wait", `{"node_id":"n"}`)
	call := revoked.CallAsync("wait", `{"node_id":"n"}`)
	b.AwaitApprovals(3)
	leave()
	b.Manage(http.MethodDelete, "/v1/tokens/revoked", nil, nil)
	check.Receive(t, call).Fails(t, "UNAUTHORIZED")
	b.Manage(http.MethodPost, "/v1/approvals/"+awaitLeft(b).ID+"/deny", nil, nil)
	b.AwaitApprovals(0)

	supervised.Call("wait", "{\"node_id\":\"n\",\"a\":\"\xff\"}").Fails(t, "not UTF-8")
	greedy := b.NewApprovalToken("greedy")
	greedy.URL = b.DirectURL() // its share is of one broker's memory
	large := `{"node_id":"n","pad":"` + strings.Repeat("x", 11<<20) + `"}`
	greedy.CallAsync("wait", large)
	greedy.CallAsync("wait", large)
	call = supervised.CallAsync("wait", `{"node_id":"n"}`)
	b.AwaitApprovals(3)
	greedy.Call("wait", large).Fails(t, "RATE_LIMITED")
	b.Stop()
	check.Receive(t, call).Fails(t, "NOT_APPROVED", "stopping")
	b.Config.Timing.Approval = time.Millisecond
	b.Start()
	b.AwaitOnline("n", true)
	supervised.Call("wait", `{"node_id":"n"}`).Fails(t, "NOT_APPROVED", "did not come")
	check.Equal(t, "runs", len(g.Started), 0)
}

func TestACallThatRunsAtACrashIsInTheAuditLog(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("n")
	d.Start("agentlink run -- " + mock.ServerCommand())
	d.AwaitOnline()
	d.AwaitTools(testbed.WithBundledTools(mock.SDKTools))
	call := d.WithToken(d.NewToken("careful --approve")).CallAsync("hang", `{"node_id":"n"}`)
	check.Eventually(t, "a call that waits", func() bool {
		return strings.Contains(d.Sh("nexusd approval list"), `hang of the server "default" on n`)
	})
	d.Sh("nexusd approval allow " + strings.Fields(d.Sh("nexusd approval list"))[0])
	check.Eventually(t, "its record", func() bool {
		return strings.Contains(d.Sh("nexusd audit --outcome running"), "hang")
	})
	d.CrashAndRestart()
	check.Receive(t, call)
	check.Contains(t, d.Sh("nexusd audit --who careful"), "hang", "running")
	check.Contains(t, d.ShFails("nexusd approval allow ''"), "no name or id")
}

func TestTheOwnerApprovesACentralToolsWritesByCommand(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	supervised := d.WithToken(d.NewToken("careful --approve"))
	check.Contains(t, d.Sh("nexusd token list"), "with approval")
	supervised.Call("workflow_template_manage", `{"action":"list"}`).Text(t)
	following := d.Start("nexusd audit --follow --who careful")
	following.Find(t, `(workflow_template_manage)`)

	call := supervised.CallAsync("private_note_manage",
		"{\"action\":\"write\",\"confirmed\":true,\"title\":\"t\",\"content\":\"planted \u202e\\u001b[2J\u00e9\"}")
	var listed string
	check.Eventually(t, "a call that waits", func() bool {
		listed = d.Sh("nexusd approval list")
		return strings.HasPrefix(listed, "call_")
	})
	check.Contains(t, listed, `private_note_manage on the broker, for "careful"`, `"planted \u202e\u001b[2Jé"`)
	check.Contains(t, d.ShFails("nexusd approval allow call_0 "+regexp.MustCompile(`call_\w+`).FindString(listed)),
		"Allowed private_note_manage", "call_0: NOT_FOUND")
	check.Receive(t, call).Text(t)
	following.Find(t, `(private_note_manage +- +ok)`)
	check.Equal(t, "each record once",
		len(regexp.MustCompile(`workflow_template_manage +- +ok`).FindAllString(following.Output.String(), -1)), 1)
	check.Equal(t, "on disk", fmt.Sprint(d.FilesContaining("planted")), "[]")
	check.Equal(t, "later than now", d.Sh("nexusd audit --json --since 2100-01-01"), "[]\n")
}
