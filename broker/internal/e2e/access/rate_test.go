package access

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// limitedToken makes the token "limited".
func limitedToken(b *testbed.Broker, rates ...string) testbed.Client {
	return b.ScopedToken("limited", authz.ScopeSpec{Rates: rates})
}

// expectUsed checks the first rate limit of the token "limited".
func expectUsed(b *testbed.Broker, after string, want int) {
	b.T.Helper()
	var list api.TokenList
	b.Manage(http.MethodGet, "/v1/tokens", nil, &list)
	check.Equal(b.T, "calls counted after "+after, list.Tokens[1].RateUse[0].Used, want)
}

func TestARateLimitAdmitsExactlyItsCallsAndSaysWhenToTryAgain(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	gate := mock.NewGate()
	gate.Release()
	b.NewNode("n", testbed.WithTools(gate.Tool()))
	limited, other := limitedToken(b, "5/h", "100/d"), b.ScopedToken("other", authz.ScopeSpec{Rates: []string{"5/h"}})
	var calls []<-chan testbed.CallResult
	for range 20 {
		calls = append(calls, limited.CallAsync("wait", "{}"))
	}
	for _, call := range calls {
		check.Receive(t, call)
	}
	check.Equal(t, "calls that ran", len(gate.Started), 5)
	expectUsed(b, "refusals", 5)
	check.Equal(t, "audited refusals", len(b.AuditRecords("who=limited&outcome=RATE_LIMITED")), 15)

	refused := limited.Call("wait", "{}")
	refused.Fails(t, "RATE_LIMITED", "rate limit of 5/h", "Try again in")
	check.Equal(t, "the HTTP status", refused.Status, http.StatusOK)
	check.Equal(t, refused.Body, regexp.MustCompile(`"retry_after_seconds":3\d\d\d}`).MatchString(refused.Body), true)
	check.Contains(t, limited.CallModern(t.Context(), "wait", "{}").Body, `"isError":true`, "RATE_LIMITED")
	limited.AtServer("n", "agentlink").Call("wait", "{}").Fails(t, "RATE_LIMITED")
	limited.Call("fleet_call", `{"tool":"wait"}`).Fails(t, "RATE_LIMITED")
	limited.Call("fleet_tools", "{}").Fails(t, "RATE_LIMITED")
	for _, params := range []string{`"name":"wait"`, `"name":"fleet_call","arguments":{"tool":"wait"}`} {
		asTask := testbed.RPC("1", "tools/call", `{`+params+`,"task":{}}`)
		check.Contains(t, limited.PostMCP(asTask, limited.NewSession()...).Body,
			`"data":{"code":"RATE_LIMITED","retry_after_seconds":3`)
	}
	check.Contains(t, limited.Call("fleet_result", "{}").Text(t), `"total":0`)
	check.Contains(t, limited.ListTools(), `"wait"`)
	other.Call("wait", "{}").Text(t)
}

func TestEachPieceOfWorkCountsOnce(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full"))
	b.Install(testbed.Alpha)
	from, to := t.TempDir(), t.TempDir()
	must.Do(os.WriteFile(filepath.Join(from, "f"), []byte("text"), 0o600))
	b.NewNode("a", agentlink.Config{Tools: []agentlink.Tool{mock.Echo}, Shares: []string{from}})
	b.NewNode("b", agentlink.Config{Tools: []agentlink.Tool{mock.Echo}, WriteShares: []string{to}})
	limited, used := limitedToken(b, "100/h"), 0
	counts := func(what string, calls int, answer, want string) {
		t.Helper()
		check.Contains(t, answer, want)
		used += calls
		expectUsed(b, what, used)
	}
	request := func(method, params string) string {
		return limited.AtServer("n", "s").PostMCP(testbed.RPC("1", method, params)).Body
	}
	counts("an unknown tool", 0, limited.Call("absent", "{}").Body, "UNKNOWN_TOOL")
	counts("a list", 0, request("prompts/list", "{}"), "greet")
	counts("a prompt", 1, request("prompts/get", `{"name":"greet"}`), "Greet")
	counts("a resource", 1, request("resources/read", `{"uri":"`+mock.NoteURI+`"}`), "text of")
	counts("the context", 1, limited.Call("agentdock_context", "{}").Body, "online")
	counts("a plugin's tool", 1, limited.CallAlpha("whoami").Body, "limited")
	counts("a plugin's own call", 2, limited.CallAlpha("call", "echo", `{"node_id":"a","x":"mark"}`).Body, "mark")
	counts("a fleet call", 2, limited.Call("fleet_call", `{"tool":"echo","nodes":["a","b","c"]}`).Text(t), `"ok"`)
	counts("a fleet call that selects nothing", 0, limited.Call("fleet_call", `{"tool":"absent"}`).Body, "NOT_FOUND")
	asTask := testbed.RPC("1", "tools/call", `{"name":"fleet_call","arguments":{"tool":"echo","nodes":"a"},"task":{}}`)
	session := limited.NewSession()
	task := regexp.MustCompile(`job_[0-9a-f]+`).FindString(limited.PostMCP(asTask, session...).Body)
	counts("a fleet call as a task", 1,
		limited.PostMCP(testbed.RPC("2", "tasks/result", `{"taskId":"`+task+`"}`), session...).Body, `"ok"`)
	counts("a copy", 1, limited.Call("fleet_copy", must.Encode(map[string]string{
		"from_node": "a", "from_path": filepath.Join(from, "f"), "to_node": "b", "to_path": filepath.Join(to, "f"),
	})).Text(t), "sha256")
}

func TestARateLimitComesBeforeGuardsAndSparesTheirOwnCalls(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo))
	b.Install(fixture.Options{Name: "alpha", Guards: []fixture.Guard{{Name: "g", Tools: []string{"echo"}}}})
	limited := limitedToken(b, "1/h")
	limited.Call("echo", `{"g":"call"}`).Fails(t, "It heard")
	limited.Call("echo", `{"g":"refuse"}`).Fails(t, "RATE_LIMITED")
}

func TestAFleetCallFitsItsRateLimitWholeOrNotAtAll(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	gate := mock.NewGate()
	gate.Release()
	for _, name := range []string{"a", "b", "c", "d"} {
		b.NewNode(name, testbed.WithTools(gate.Tool()))
	}
	limited := limitedToken(b, "3/h")
	limited.Call("fleet_call", `{"tool":"wait","nodes":"*"}`).Fails(t, "RATE_LIMITED", "Select at most 3 nodes")
	const onTwo = `{"tool":"wait","nodes":["a","b"]}`
	limited.Call("fleet_call", onTwo).Text(t)
	limited.Call("fleet_call", onTwo).Fails(t, "RATE_LIMITED", "no room for 2 more calls", "Try again in")
	limited.Call("wait", `{"node_id":"a"}`).Text(t)
	check.Equal(t, "calls that ran", len(gate.Started), 3)
}

func TestLongWorkIsCountedOnceAndStaysReachable(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, testbed.FastHeartbeat)
	b.NewNode("n", testbed.WithTools(mock.Renamed(mock.Echo, "wipe", false)))
	limited := b.ScopedToken("limited", authz.ScopeSpec{Approve: true, Rates: []string{"2/d"}})
	session, id := limited.NewSession(), regexp.MustCompile(`job_[0-9a-f]+`)
	handle := id.FindString(limited.Call("fleet_call", `{"tool":"wipe","arguments":{"a":"one"},"wait_seconds":0}`).Body)
	task := id.FindString(limited.PostMCP(
		testbed.RPC("1", "tools/call", `{"name":"wipe","arguments":{"a":"two"},"task":{}}`), session...).Body)
	b.AwaitApprovals(2)
	limited.Call("wipe", "{}").Fails(t, "RATE_LIMITED") // without waiting for the owner

	b.Restart()
	for _, waiting := range b.AwaitApprovals(2) {
		b.Manage(http.MethodPost, "/v1/approvals/"+waiting.ID+"/allow", nil, nil)
	}
	check.Contains(t, limited.Call("fleet_result", `{"handle":"`+handle+`"}`).Text(t), "one")
	ofTask := `{"taskId":"` + task + `"}`
	check.Contains(t, limited.PostMCP(testbed.RPC("2", "tasks/result", ofTask), session...).Body, "two")
	expectUsed(b, "a restart", 2)
	editToken(b, "limited", `"rates":["1/d"]`)
	check.Contains(t, limited.PostMCP(testbed.RPC("3", "tasks/get", ofTask), session...).Body, "completed")
}

func TestTheAnswerToAQuestionIsFreeOnce(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full"))
	limited := limitedToken(b, "2/h")
	call := func(tool, more string) string {
		meta := strings.Replace(testbed.ModernMeta, "{}", `{"elicitation":{},"sampling":{}}`, 1)
		return limited.PostMCP(testbed.RPC("1", "tools/call", fmt.Sprintf(`{"name":%q,%s%s}`, tool, more, meta)),
			testbed.ModernHeaders("tools/call", tool)...).Body
	}
	state := regexp.MustCompile(`"requestState":"[^"]+"`).FindString(call("ask", ""))
	check.Contains(t, call("sample", ""), "input_required") // this one has no state
	const name = `"inputResponses":{"who":{"action":"accept","content":{"name":"Ada"}}},`
	const sampled = `"inputResponses":{"s":{"role":"assistant","model":"m","content":{"type":"text","text":"hmm"}}},`
	check.Contains(t, call("ask", `"requestState":"made up",`+name), "RATE_LIMITED")
	check.Contains(t, call("counts", sampled), "RATE_LIMITED")
	check.Contains(t, call("ask", state+","+name), "Hello, Ada")
	check.Contains(t, call("sample", sampled), "hmm")
	check.Contains(t, call("ask", state+","+name), "RATE_LIMITED")
	check.Contains(t, call("sample", sampled), "RATE_LIMITED")

	editToken(b, "limited", `"rates":["3/h"]`)
	rounds := 0
	for answer := call("sample", ""); strings.Contains(answer, "input_required") && rounds < 100; rounds++ {
		answer = call("sample", `"inputResponses":{},`)
	}
	check.Equal(t, "rounds of a server that keeps asking", rounds, 64)
}

func TestAnEditOfRatesKeepsTheCountAndTheRunningCalls(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	gate := mock.NewGate()
	b.NewNode("n", testbed.WithTools(gate.Tool(), mock.Echo))
	limited := limitedToken(b, "2/h")
	limited.Call("echo", "{}").Text(t)
	running := limited.CallAsync("fleet_call", `{"tool":"wait","arguments":{"a":"mark"}}`)
	check.Receive(t, gate.Started)
	check.Equal(t, "the use of a new limit", editToken(b, "limited", `"rates":["1/d"]`).RateUse[0],
		authn.RateUse{Rate: "1/d", Limit: 1, Used: 2})
	gate.Release()
	check.Contains(t, check.Receive(t, running).Text(t), "mark")

	editToken(b, "limited", `"no_rates":true`)
	limited.Call("echo", "{}").Text(t)
	b.Restart()
	editToken(b, "limited", `"rates":["2/d"]`)
	limited.Call("echo", "{}").Fails(t, "RATE_LIMITED", "2/d")

	for body, want := range map[string]string{
		`{"rates":[]}`: "empty list", `{"rates":["1/m"],"no_rates":true}`: "both sets and lifts",
		`{"rates":["1/week"]}`: "not a rate limit",
	} {
		err := b.TryManage(http.MethodPatch, "/v1/tokens/limited", must.Decode[any](body), nil)
		check.Contains(t, fmt.Sprint(err), want)
	}
}

func TestTheConsoleSetsRatesAndShowsTheirUse(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web, app := b.SignInOwner(), b.NewOAuthClient("editor")
	everything := func(rates string, more ...string) []string {
		return append([]string{"level", "full", "reach", "all", "rates", rates}, more...)
	}
	check.Contains(t, web.Submit(app.AuthorizeURL(), everything("lots", "decision", "allow")...).Body,
		"is not a rate limit", `value="lots"`)
	tokens := web.Grant(app, everything("1/h, 50/d")...)
	b.WithToken(tokens.Access).Call("fleet_tools", "{}").Text(t)
	refreshed := b.WithToken(app.Refresh(tokens.Refresh).Access)
	b.Restart()
	refreshed.Call("fleet_tools", "{}").Fails(t, "RATE_LIMITED")
	check.Contains(t, web.Get("/console/access").Body, "Used 1 of 1/h", "Limit reached", "Used 1 of 50/d")

	id := b.Grants()[0].ID
	check.Contains(t, web.Get("/console/access/edit/"+id).Body, `value="1/h, 50/d"`, "Used 1 of 1/h")
	editScope(web, id, everything("", "life", "keep")...)
	refreshed.Call("fleet_tools", "{}").Text(t)
	web.Submit("/console/access/token", everything("7/m", "do", "create", "name", "new")...)
	check.Contains(t, web.Get("/console/access").Body, "Used 0 of 7/m")
}

func TestTheCommandsSetRatesWhoseCountOutlivesACrash(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	check.Contains(t, d.ShFails("nexusd token create x --rate 60"), "not a rate limit such as 60/m")
	check.Contains(t, d.ShFails("nexusd token create x --rate ''"), "--rate is empty")
	secret := d.NewToken("limited --rate 60/h --rate 1/d")
	d.WithToken(secret).Call("fleet_tools", "{}").Text(t)
	check.Eventually(t, "the count on disk", func() bool { return d.FilesContaining(`{"d":[{"last":`) != nil })
	d.CrashAndRestart()
	d.WithToken(secret).Call("fleet_tools", "{}").Fails(t, "RATE_LIMITED", "1/d")
	check.Contains(t, d.Sh("nexusd token list"), "(1 of 60/h) (1 of 1/d)")
	check.Contains(t, d.Sh("nexusd token edit limited --rate 2/d"), " (1 of 2/d)")
	check.Contains(t, d.Sh("nexusd token edit limited --rate '9/h, 3/d'"), " (1 of 9/h) (1 of 3/d)")
	check.Lacks(t, d.Sh("nexusd token edit limited --no-rates"), "/d")
}

func TestTheConsoleShowsTheUseOfCredentialsWithoutLimits(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full"))
	web := b.SignInOwner()
	token := b.ScopedToken("script", authz.ScopeSpec{})
	token.Call("fleet_tools", "{}").Text(t)
	token.Call("absent", "{}")
	token.AtServer("n", "s").PostMCP(testbed.RPC("1", "prompts/list", "{}"))
	token.AtServer("n", "s").PostMCP(testbed.RPC("1", "prompts/get", `{"name":"greet"}`))
	grant := web.Grant(b.NewOAuthClient("editor"), "level", "full", "reach", "all")
	b.WithToken(grant.Access).Call("fleet_tools", "{}").Text(t)
	b.Restart()

	id := b.Grants()[0].ID
	ofGrant := `<a href="/console/activity?who=` + id + `">1 call</a> in the last 24 hours</small>`
	check.Contains(t, web.Get("/console/access").Body,
		ofGrant, ">3 calls</a> in the last 24 hours · 1 failed", "No calls in the last 24 hours")
	check.Contains(t, web.Get("/console/access/edit/"+id).Body, ofGrant)
	activity := web.Get("/console/activity?who=" + id).Body
	check.Contains(t, activity, "fleet_tools")
	check.Lacks(t, activity, "absent")
}
