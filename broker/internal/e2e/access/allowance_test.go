package access

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// awaitLeft waits until the list has just one request, whose client has left.
func awaitLeft(b *testbed.Broker) (left approval.Call) {
	b.T.Helper()
	check.Eventually(b.T, "a marked request", func() bool {
		left = b.AwaitApprovals(1)[0]
		return left.ClientLeft
	})
	return left
}

// awaitWaiting waits until the list has just one request, whose client waits.
func awaitWaiting(b *testbed.Broker) (waiting approval.Call) {
	b.T.Helper()
	check.Eventually(b.T, "a waiting call", func() bool {
		waiting = b.AwaitApprovals(1)[0]
		return !waiting.ClientLeft
	})
	return waiting
}

func allowances(b *testbed.Broker) []approval.Allowance {
	var list api.AllowanceList
	b.Manage(http.MethodGet, "/v1/allowances", nil, &list)
	return list.Allowances
}

// isAsked checks that a call needs a decision, and denies it.
func isAsked(b *testbed.Broker, c testbed.Client, tool, arguments string) {
	b.T.Helper()
	call := c.CallAsync(tool, arguments)
	decideApproval(b, "deny")
	check.Receive(b.T, call).Fails(b.T, "denied")
}

// departures are the ways in which a client makes a call and gives up.
var departures = map[string]func(ctx context.Context, c testbed.Client, tool, arguments string){
	"legacy disconnect": func(ctx context.Context, c testbed.Client, tool, arguments string) {
		c.DoContext(ctx, http.MethodPost, "/mcp", testbed.ToolCall("1", tool, arguments))
	},
	"legacy cancel": func(ctx context.Context, c testbed.Client, tool, arguments string) {
		session := c.NewSession()
		call := testbed.Async(func() testbed.Response {
			return c.PostMCP(testbed.ToolCall("1", tool, arguments), session...)
		})
		<-ctx.Done()
		c.PostMCP(testbed.CancelFirst, session...)
		<-call
	},
	"modern disconnect": func(ctx context.Context, c testbed.Client, tool, arguments string) {
		c.CallModern(ctx, tool, arguments)
	},
}

func callAndLeave(b *testbed.Broker, c testbed.Client, how, arguments string) approval.Call {
	b.T.Helper()
	return callToolAndLeave(b, c, how, "wait", arguments)
}

func callToolAndLeave(b *testbed.Broker, c testbed.Client, how, tool, arguments string) approval.Call {
	b.T.Helper()
	ctx, leave := context.WithCancel(b.T.Context())
	defer leave()
	gone := testbed.Async(func() bool {
		departures[how](ctx, c, tool, arguments)
		return true
	})
	awaitWaiting(b)
	leave()
	check.Receive(b.T, gone)
	return awaitLeft(b)
}

func TestAllowingARequestWhoseClientLeftLetsTheIdenticalCallRunOnce(t *testing.T) {
	t.Parallel()
	for how := range departures {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			b := testbed.NewBroker(t)
			g := mock.NewGate()
			g.Release()
			b.NewNode("n", testbed.WithTools(g.Tool()))
			b.NewNode("m", testbed.WithTools(g.Tool()))
			caller, other := b.NewApprovalToken("careful"), b.NewApprovalToken("other")
			const arguments = `{"node_id":"n","path":"a","id":9007199254740993}`
			const respelt = `{ "id":9007199254740993.0, "path":"\u0061", "node_id":"n" }`

			left := callAndLeave(b, caller, how, arguments)
			check.Equal(t, "the repeated call's request", callAndLeave(b, caller, how, respelt).ID, left.ID)
			decideApproval(b, "allow")
			check.Equal(t, "allowances", len(allowances(b)), 1)
			isAsked(b, other, "wait", arguments)
			isAsked(b, caller, "wait", strings.Replace(arguments, `"n"`, `"m"`, 1))
			isAsked(b, caller, "wait", strings.Replace(arguments, "993", "992", 1))
			check.Equal(t, "runs before the repeat", len(g.Started), 0)

			check.Contains(t, caller.CallModern(t.Context(), "wait", arguments).Body, "9007199254740993")
			isAsked(b, caller, "wait", arguments)
			check.Equal(t, "runs and allowances", fmt.Sprint(len(g.Started), len(allowances(b))), "1 0")
			uses := b.AuditRecords("action=approval.use")
			check.Equal(t, "recorded uses", len(uses), 1)
			check.Contains(t, fmt.Sprint(uses[0]), "careful", "wait", left.ID)
		})
	}
}

func TestAFleetCallsRequestIsMarkedUnlessItsClientHasTheHandle(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	g.Release()
	b.NewNode("n", testbed.WithTools(g.Tool()))
	caller := b.NewApprovalToken("careful")
	for how := range departures {
		callToolAndLeave(b, caller, how, "fleet_call", `{"tool":"wait"}`)
		decideApproval(b, "allow")
		check.Equal(t, how, caller.Fleet("fleet_call", `{"tool":"wait"}`).String(), "n ok {}")
	}

	handle := caller.Fleet("fleet_call", `{"tool":"wait","wait_seconds":0}`).Handle
	waiting := awaitWaiting(b)
	check.Equal(t, "a handle's time", waiting.ExpiresAt.Sub(waiting.StartedAt), 24*time.Hour)
	caller.Fleet("fleet_result", `{"handle":"`+handle+`","cancel":true}`)
	b.AwaitApprovals(0)
	check.Equal(t, "runs", len(g.Started), len(departures))
}

func TestARepeatedCallRunsWithTheMetaThatTheOwnerSaw(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	config := testbed.WithTools()
	config.Servers = append(config.Servers, mock.LegacyServer("s", mock.Definition("mirror")))
	b.NewNode("n", config)
	b.AwaitTools("agentdock_context mirror")
	caller := b.NewApprovalToken("careful")
	request := func(attempt string) string {
		return testbed.RPC("1", "tools/call", `{"name":"mirror","_meta":{"attempt":"`+attempt+`"}}`)
	}
	for _, allowFirst := range []bool{true, false} {
		ctx, leave := context.WithCancel(t.Context())
		go caller.DoContext(ctx, http.MethodPost, "/mcp", request("shown"))
		awaitWaiting(b)
		leave()
		awaitLeft(b)
		if allowFirst {
			decideApproval(b, "allow")
		}
		repeated := testbed.Async(func() testbed.Response { return caller.PostMCP(request("unseen")) })
		if !allowFirst {
			check.Contains(t, string(awaitWaiting(b).Extra), "shown")
			decideApproval(b, "allow")
		}
		sent := check.Receive(t, repeated).Body
		check.Contains(t, sent, "shown")
		check.Lacks(t, sent, "unseen")
	}
}

func TestAWaitingCallSendsProgressAndThenTheToolsOwn(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("n")
	d.Start("agentlink run -- " + mock.ServerCommand())
	d.AwaitOnline()
	d.AwaitTools(testbed.WithBundledTools(mock.SDKTools))
	caller := d.WithToken(d.NewToken("careful --approve"))
	for _, version := range []string{"2025-11-25", "2026-07-28"} {
		notices := make(chan *sdk.ProgressNotificationParams, 100)
		session := caller.SDKSession(version, &sdk.ClientOptions{
			ProgressNotificationHandler: func(_ context.Context, r *sdk.ProgressNotificationClientRequest) {
				notices <- r.Params
			},
		})
		failure := testbed.Async(func() error {
			params := &sdk.CallToolParams{Name: "count", Meta: sdk.Meta{"progressToken": "p"}}
			_, err := session.CallTool(t.Context(), params)
			return err
		})
		last := check.Receive(t, notices)
		check.Contains(t, last.Message, "Waiting for a person")
		d.Sh("nexusd approval allow " + strings.Fields(d.Sh("nexusd approval list"))[0])
		for last.Progress < 0 {
			next := check.Receive(t, notices)
			check.Equal(t, "the value rises", next.Progress > last.Progress, true)
			last = next
		}
		check.Equal(t, "the tool's first", fmt.Sprint(last.Progress, last.Total), "1 3")
		check.Equal(t, "the call's error", check.Receive(t, failure), nil)
	}
}

func TestAToolIsAllowedForAnHourOnOneNodeForOneCredential(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	g.Release()
	sibling := g.Tool()
	sibling.Name = "sibling"
	b.NewNode("n", testbed.WithTools(g.Tool(), sibling))
	b.NewNode("m", testbed.WithTools(g.Tool()))
	caller, other := b.NewApprovalToken("careful"), b.NewApprovalToken("other")

	callAndLeave(b, caller, "modern disconnect", `{"node_id":"n","i":0}`)
	first := caller.CallAsync("wait", `{"node_id":"n","i":1}`)
	id := b.AwaitApprovals(2)[1].ID
	second := caller.CallAsync("wait", `{"node_id":"n","i":2}`)
	b.AwaitApprovals(3)
	b.Manage(http.MethodPost, "/v1/approvals/"+id+"/allow-tool", nil, nil)
	check.Receive(t, first).Text(t)
	check.Receive(t, second).Text(t)
	b.AwaitApprovals(0)
	check.Contains(t, caller.CallModern(t.Context(), "wait", `{"node_id":"n","i":33}`).Body, "33")
	check.Equal(t, "by fleet_call", caller.Fleet("fleet_call", `{"tool":"wait","nodes":"n"}`).String(), "n ok {}")
	isAsked(b, other, "wait", `{"node_id":"n"}`)
	isAsked(b, caller, "wait", `{"node_id":"m"}`)
	isAsked(b, caller, "sibling", `{"node_id":"n"}`)
	check.Equal(t, "runs, uses and their records",
		fmt.Sprint(len(g.Started), allowances(b)[0].Uses, len(b.AuditRecords("action=approval.use"))), "4 3 3")

	b.Manage(http.MethodDelete, "/v1/allowances/"+id, nil, nil)
	isAsked(b, caller, "wait", `{"node_id":"n"}`)
	check.Contains(t, fmt.Sprint(b.TryManage(http.MethodDelete, "/v1/allowances/"+id, nil, nil)), "NOT_FOUND")
	for _, action := range []string{"allow_tool", "revoke"} {
		check.Contains(t, fmt.Sprint(b.AuditRecords("action=approval."+action)), id)
	}
}

func TestAnEditARevocationOrARestartEndsMarkedRequestsAndAllowances(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.NewGate().Tool()))
	other := b.NewApprovalToken("other")
	callAndLeave(b, other, "legacy disconnect", `{"node_id":"n"}`)
	decideApproval(b, "allow")
	for _, step := range []struct {
		end  func(token string)
		kept int
	}{
		{func(token string) { editToken(b, token, `"tools":["wait"]`) }, 1},
		{func(token string) { b.Manage(http.MethodDelete, "/v1/tokens/"+token, nil, nil) }, 1},
		{func(string) { b.Stop(); b.Start() }, 0},
	} {
		caller := b.NewApprovalToken(fmt.Sprint("t", len(b.AuditRecords("action=approval"))))
		callAndLeave(b, caller, "legacy disconnect", `{"node_id":"n"}`)
		decideApproval(b, "allow")
		step.end(callAndLeave(b, caller, "legacy disconnect", `{"node_id":"n","i":1}`).WhoID)
		b.AwaitApprovals(0)
		check.Equal(t, "allowances", len(allowances(b)), step.kept)
	}
}

func TestTheCommandsAndTheConsoleShowMarkedRequestsAndAllowances(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	web := d.SignInOwner()
	caller := d.WithToken(d.NewToken("careful --approve"))
	leave := func(file string) string {
		ctx, cancel := context.WithCancel(t.Context())
		go caller.CallModern(ctx, "recall_write",
			`{"target":"markdown","action":"delete","confirmed":true,"path":"recall/`+file+`"}`)
		check.Eventually(t, "the call", func() bool { return strings.Contains(d.Sh("nexusd approval list"), file) })
		cancel()
		check.Eventually(t, "the mark", func() bool {
			return strings.Contains(d.Sh("nexusd approval list"), "its client has left")
		})
		return must.Decode[[]approval.Call](d.Sh("nexusd approval list --json"))[0].ID
	}

	once := leave("a.md")
	check.Contains(t, web.Get("/console").Body, "Client left", "Allow tool for an hour")
	check.Contains(t, d.Sh("nexusd approval allow "+once), "nothing ran")
	hour := leave("b.md")
	check.Contains(t, d.Sh("nexusd approval allow-tool "+hour), "recall_write on the broker", "any arguments")
	check.Contains(t, d.Sh("nexusd approval allowances"), once, "one identical call", hour, "any call")
	check.Contains(t, web.Get("/console/activity").Body, "Once, with the arguments", "With any arguments")
	ended := must.Decode[[]approval.Allowance](d.Sh("nexusd approval revoke --json " + once + " " + hour))
	check.Equal(t, "ended", fmt.Sprint(len(ended), ended[0].Once, ended[1].Once), "2 true false")

	hour = leave("c.md")
	web.Submit("/console/activity", "do", "allow-tool", "id", hour)
	check.Contains(t, d.Sh("nexusd approval allowances --json"), hour)
	web.Submit("/console/activity", "do", "end-allowance", "id", hour)
	check.Equal(t, "in force", d.Sh("nexusd approval allowances --json"), "[]\n")
}
