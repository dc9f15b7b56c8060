package plugins

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func withGuards(plugin string, guards ...fixture.Guard) fixture.Options {
	return fixture.Options{Name: plugin, Guards: guards}
}

// guarded has the node "n", tagged prod, with the tools echo and wipe, and the plugin alpha with these guards.
func guarded(t *testing.T, guards ...fixture.Guard) *testbed.Broker {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo, mock.Renamed(mock.Echo, "wipe", false)))
	b.ChangeNode("n", fleet.Change{AddTags: []string{"prod"}})
	b.Install(withGuards("alpha", guards...))
	return b
}

func verdicts(b *testbed.Broker) string {
	var all []string
	for _, r := range b.AuditRecords("") {
		if r.Action == "guard.before" || r.Action == "guard.after" {
			all = append(all, fmt.Sprint(r.Action, " ", r.Subject, " ", r.Tool, " ", r.Outcome))
		}
	}
	slices.Sort(all)
	return strings.Join(all, "\n")
}

func editGuard(b *testbed.Broker, name, change string) error {
	return b.TryManage(http.MethodPatch, "/v1/guards/"+name, json.RawMessage(change), nil)
}

func TestAGuardAllowsRefusesAndChangesCallsAndResults(t *testing.T) {
	b := guarded(t, fixture.Guard{Name: "g"})
	check.Equal(t, "allowed", b.Call("echo", `{"a":12345678901234567890}`).Text(t), `{"a":12345678901234567890}`)
	b.Call("echo", `{"g":"refuse"}`).Fails(t, "REFUSED", "alpha.g", "did not run: Not today.")
	check.Equal(t, "changed", b.Call("echo", `{"g":"sign"}`).Text(t), `{"g":"sign","signed":"g"}`)
	check.Equal(t, "its result", b.Call("echo", `{"a":"secret"}`).Text(t), `{"a":"blue secret"}`)
	withheld := b.Call("echo", `{"a":"withhold 4711"}`)
	withheld.Fails(t, "RESULT_WITHHELD", "The call ran", "It is not for you.")
	check.Lacks(t, withheld.Body, "4711")
	check.Equal(t, "the audit log", verdicts(b), `guard.after alpha.g echo RESULT_WITHHELD
guard.after alpha.g echo changed
guard.after alpha.g echo ok
guard.after alpha.g echo ok
guard.before alpha.g echo REFUSED
guard.before alpha.g echo changed
guard.before alpha.g echo ok
guard.before alpha.g echo ok
guard.before alpha.g echo ok`)
	check.Lacks(t, b.Get("/v1/audit", "Authorization", "Bearer "+testbed.APIToken).Body+b.Log.String(), "today")
}

func TestAGuardSeesACallOnEveryPath(t *testing.T) {
	b := guarded(t, fixture.Guard{Name: "g"})
	b.Install(fixture.Options{Name: "beta"})
	ada, args := b.NamedToken("ada"), `{"g":"describe"}`
	ada.Call("wipe", args).Fails(t, "token:ada||tools/call|wipe|wipe|n[prod]|agentlink||false|true|plugin")
	ada.AtServer("n", "agentlink").Call("echo", args).Fails(t, "|echo|echo|n[prod]|agentlink||true|false|")
	ada.Call("beta_do", args).Fails(t, "|beta_do|beta_do|[]||beta|false|true|")
	ada.Call("agentdock_context", args).Fails(t, "|agentdock_context|[]|||true|false|")
	ada.Call("fleet_copy", args).Fails(t, "|fleet_copy|[]|||true|false|")
	check.Contains(t, ada.Call("fleet_call", `{"tool":"echo","nodes":"*","arguments":`+args+`}`).Text(t),
		`"REFUSED"`, "token:ada|fleet_call|tools/call|echo|")
	ada.Call("beta_do", `{"do":"call","args":["echo","{\"g\":\"describe\"}"]}`).Fails(t,
		"token:ada|beta|tools/call|echo|")
	err := b.TryManage(http.MethodPost, "/v1/tools/echo/call", json.RawMessage(args), nil)
	check.Contains(t, fmt.Sprint(err), "REFUSED", "owner:")
	endpoint := b.WithToken(strings.Fields(b.CallAlphaAsOwner("issue", "agent", "bot"))[1])
	endpoint.URL += "/alpha"
	endpoint.Call("send", args).Fails(t, "credential:", "|send|send|[]||alpha|")

	b.Manage(http.MethodPatch, "/v1/tools/wipe", map[string]string{"name": "clean"}, nil)
	ada.Call("clean", args).Fails(t, "|wipe|clean|")
}

func TestAGuardSeesResourcesAndTheErrorsOfTools(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("app", "full"))
	b.Install(withGuards("alpha", fixture.Guard{Name: "g"}))
	request := func(method, params string) string {
		return b.AtServer("n", "app").PostMCP(testbed.RPC("1", method, params)).Body
	}
	check.Contains(t, request("resources/read", `{"uri":"page://secret"}`), "text of page://blue secret")
	check.Contains(t, request("resources/read", `{"uri":"page://describe"}`), "|resources/read|||n[]|app||true|")
	check.Contains(t, request("prompts/get", `{"name":"secret"}`), `"error":`, "blue secret")
	b.CallAlpha("call", "secret", "{}").Fails(t, "FORBIDDEN", "blue secret")
	for _, code := range []string{"UNAVAILABLE", "OUTCOME_UNKNOWN", "NODE_OFFLINE"} { // the broker has these too
		b.CallAlpha("fail", code, "a secret").Fails(t, code, "a blue secret")
	}
	b.CallAlpha("fail", "FORBIDDEN", "withhold").Fails(t, "RESULT_WITHHELD", "failed and may have run", "its error")
}

func TestAGuardSeesTheReadOfAToolsPage(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewAgentDock("dock").Connect()
	read := func() string {
		return b.PostMCP(testbed.RPC("1", "resources/read", `{"uri":"`+testbed.TaskViewURI+`"}`)).Body
	}
	b.Install(withGuards("alpha", fixture.Guard{Name: "refuse", Nodes: []string{"dock"}}))
	check.Contains(t, read(), "alpha.refuse refused the call")
	b.Call("task_manage", "{}").Fails(t, "REFUSED")

	b.Install(withGuards("alpha", fixture.Guard{Name: "ask", Nodes: []string{"dock"}}))
	page := make(chan string, 1)
	go func() { page <- read() }()
	b.Manage(http.MethodPost, "/v1/approvals/"+b.AwaitApprovals(1)[0].ID+"/allow", nil, nil)
	check.Contains(t, check.Receive(t, page), testbed.ViewMIMEType)
}

func TestACopyThatAGuardStopsSaysThatNothingWasCopied(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	dir := t.TempDir()
	must.Do(os.WriteFile(filepath.Join(dir, "withhold"), []byte("a"), 0o600))
	b.NewNode("n", agentlink.Config{WriteShares: []string{dir}})
	b.Install(withGuards("alpha", fixture.Guard{Name: "g"}))
	b.Call("fleet_copy", `{"from_node":"n","from_path":"withhold","to_node":"n","to_path":"copy"}`).
		Fails(t, "RESULT_WITHHELD", "Nothing was copied. file_publish")
}

func TestAGuardSeesOnlyWhatItWatchesAndTheCallerMayUse(t *testing.T) {
	b := guarded(t, fixture.Guard{
		Name: "g", Tools: []string{"W*"}, Nodes: []string{"tag:Prod", "spare"}, Credentials: []string{"Ada", "reader"},
	})
	b.NewNode("dev", testbed.WithTools(mock.Renamed(mock.Echo, "wipe", false)))
	ada, bob := b.NamedToken("ada"), b.NamedToken("bob")
	ada.Call("echo", `{"g":"refuse"}`).Text(t)
	ada.Call("wipe", `{"node_id":"dev","g":"refuse","g":"twice"}`).Text(t)
	bob.Call("wipe", `{"node_id":"n","g":"refuse"}`).Text(t)
	check.Contains(t, b.ScopedToken("reader", authz.ScopeSpec{ReadOnly: true}).Call("wipe", `{"node_id":"n"}`).Body,
		"UNKNOWN_TOOL")
	check.Equal(t, "verdicts", verdicts(b), "")

	ada.Call("wipe", `{"node_id":"n","g":"refuse"}`).Fails(t, "REFUSED")
	b.ChangeNode("dev", fleet.Change{AddTags: []string{"prod"}})
	b.Manage(http.MethodPatch, "/v1/tools/wipe", map[string]string{"name": "clean"}, nil)
	ada.Call("clean", `{"node_id":"dev","g":"refuse"}`).Fails(t, "REFUSED")
}

func TestArgumentsThatDecodersReadDifferentlyNeverPassAGuard(t *testing.T) {
	b := guarded(t, fixture.Guard{Name: "g"})
	for _, args := range []string{
		`{"g":"refuse","g":"allow"}`, `{"G":"refuse","g":"allow"}`, `{"a":{"b":1,"\u0062":2}}`, `{"a":"\ud800"}`,
	} {
		b.Call("echo", args).Fails(t, "INVALID_ARGUMENT", "Nothing was run")
	}
	b.Call("echo", `{"env":{"http_proxy":"a","HTTP_PROXY":"a"}}`).Text(t)
}

func TestChangedArgumentsStayWithinTheScope(t *testing.T) {
	b := guarded(t, fixture.Guard{Name: "rewrite", Tools: []string{"alpha_do"}})
	b.ScopedToken("reader", authz.ScopeSpec{ReadOnly: true}).CallAlpha("who").Fails(t, "FORBIDDEN", "read-only")
}

func TestGuardsRunInTheOwnersOrderAndBeforeApproval(t *testing.T) {
	b := guarded(t, fixture.Guard{Name: "b"}, fixture.Guard{Name: "a"})
	b.Install(withGuards("beta", fixture.Guard{Name: "c"}))
	const args = `{"a":"sign","b":"sign","c":"sign"}`
	check.Contains(t, b.Call("echo", args).Text(t), `"signed":"bac"`)

	order := func(names ...string) error {
		return b.TryManage(http.MethodPatch, "/v1/guards", api.GuardOrder{Order: names}, nil)
	}
	check.Contains(t, fmt.Sprint(order("beta.c", "beta.d")), "NOT_FOUND", "beta.d")
	check.Contains(t, fmt.Sprint(order("beta.c", "beta.c")), "named twice")
	check.Equal(t, "the change", order("beta.c"), nil)
	web := b.SignInOwner()
	web.Follow(web.Submit("/console/plugins", "do", "move-guard", "guard", "alpha.a"))
	b.Restart()
	b.AwaitOnline("n", true)

	result := b.NewApprovalToken("careful").CallAsync("wipe", args)
	waiting := b.AwaitApprovals(1)[0]
	check.Contains(t, string(waiting.Arguments), `"signed":"cab"`)
	b.Manage(http.MethodPost, "/v1/approvals/"+waiting.ID+"/allow", nil, nil)
	check.Equal(t, "what ran", check.Receive(t, result).Text(t), string(waiting.Arguments))
}

func TestAGuardCanDemandApprovalThatNoOtherAllowanceCovers(t *testing.T) {
	b := guarded(t, fixture.Guard{Name: "g"})
	careful := b.NewApprovalToken("careful")
	first := careful.CallAsync("wipe", `{}`)
	b.Manage(http.MethodPost, "/v1/approvals/"+b.AwaitApprovals(1)[0].ID+"/allow-tool", nil, nil)
	check.Receive(t, first).Text(t)

	for tool, client := range map[string]testbed.Client{"wipe": careful, "echo": b.Client} {
		result := client.CallAsync(tool, `{"g":"ask"}`)
		waiting := b.AwaitApprovals(1)[0]
		check.Equal(t, "the request", fmt.Sprint(waiting.Tool, waiting.Demands), tool+"[{alpha.g It looks risky.}]")
		b.Manage(http.MethodPost, "/v1/approvals/"+waiting.ID+"/deny", nil, nil)
		check.Receive(t, result).Fails(t, "NOT_APPROVED")
	}
	result := b.CallAsync("echo", `{"g":"ask"}`)
	id := b.AwaitApprovals(1)[0].ID
	check.Contains(t, b.SignInOwner().Get("/console").Body, "alpha.g", "It looks risky.")
	b.Manage(http.MethodPost, "/v1/approvals/"+id+"/allow", nil, nil)
	check.Equal(t, "the answer", check.Receive(t, result).Text(t), `{"g":"ask"}`)
}

func TestACommandThatAGuardHoldsSaysHowToAllowIt(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.WriteFile("alpha", testbed.FixtureScript(withGuards("alpha", fixture.Guard{Name: "g"}), ""))
	d.Sh("chmod +x alpha && nexusd plugin install ./alpha")
	held := d.Start(`nexusd call agentdock_context '{"g":"ask"}'`)
	d.Sh(held.Find(t, `alpha.g holds agentdock_context: It looks risky.*"(nexusd approval allow \w+)"`))
	held.Find(t, `(total_nodes)`)

	const rule = "a && b < 2"
	check.Contains(t, d.Sh(`nexusd plugin config alpha colour='`+rule+`'`), rule)
}

func TestAGuardThatFailsRefusesUnlessTheOwnerHasChosenOtherwise(t *testing.T) {
	b := guarded(t, fixture.Guard{Name: "g", Only: "before"})
	failures := []string{"move", "garble", "forget", "fail"}
	causes := map[string]string{"move": "another node", "garble": "JSON object", "forget": "decision", "fail": "choked"}
	for _, failure := range failures {
		refused := b.Call("echo", `{"g":"`+failure+`"}`)
		refused.Fails(t, "GUARD_UNAVAILABLE", "alpha.g", "did not run")
		check.Lacks(t, refused.Body, "choked")
		check.Contains(t, b.Plugin("alpha").Guards[0].LastFailure.Cause, causes[failure])
	}

	pid := b.Plugin("alpha").PID
	b.Call("echo", `{"g":"exit"}`).Fails(t, "GUARD_UNAVAILABLE")
	check.Eventually(t, "a new process", func() bool {
		if testbed.Balanced() { // the one that ended gave only one broker's verdicts
			return b.Call("echo", "{}").Succeeded()
		}
		return !slices.Contains([]int{0, pid}, b.Plugin("alpha").PID)
	})

	check.Contains(t, fmt.Sprint(editGuard(b, "alpha.g", `{"timeout_ms":0}`)), "between")
	check.Contains(t, fmt.Sprint(editGuard(b, "alpha.g", `{"on_failure":"open"}`)), `"refuse" or "allow"`)
	check.Equal(t, "the change", editGuard(b, "alpha.g", `{"timeout_ms":20}`), nil)
	b.Call("echo", `{"g":"hang"}`).Fails(t, "GUARD_UNAVAILABLE")
	check.Contains(t, b.Plugin("alpha").Guards[0].LastFailure.Cause, "within 20ms")

	web := b.SignInOwner()
	edit := func(timeout string) testbed.Response {
		return web.Submit("/console/plugins", "do", "edit-guard", "guard", "alpha.g", "on_failure", "allow",
			"timeout", timeout)
	}
	check.Contains(t, edit("soon").Body, "is not a time")
	check.Contains(t, web.Follow(edit("30ms")), `value="allow" selected`, "30ms")
	for _, failure := range append(failures, "hang") {
		args := `{"g":"` + failure + `"}`
		check.Equal(t, "the unchecked call", b.Call("echo", args).Text(t), args)
	}
	check.Equal(t, "skipped", strings.Count(verdicts(b), "skipped"), len(failures)+1)

	b.Manage(http.MethodDelete, "/v1/plugins/alpha", nil, nil)
	b.Call("echo", `{"g":"refuse"}`).Text(t)
	b.Install(withGuards("alpha", fixture.Guard{Name: "g"}))
	b.Call("echo", `{"g":"fail"}`).Fails(t, "GUARD_UNAVAILABLE")
	b.Manage(http.MethodPost, "/v1/plugins/alpha/disable", nil, nil)
	b.Call("echo", `{"g":"refuse"}`).Text(t)
}

func TestAGuardsOwnCallsPassOnlyOtherPluginsGuards(t *testing.T) {
	b := guarded(t, fixture.Guard{Name: "g", Only: "before"})
	b.Install(withGuards("beta", fixture.Guard{Name: "h", Only: "before"}))
	b.Call("echo", `{"g":"call","h":"sign"}`).Fails(t, `It heard {"g":"call","h":"sign","signed":"h"}`)
	b.Call("echo", `{"g":"call","h":"call"}`).Fails(t, "GUARD_UNAVAILABLE")
	check.Contains(t, b.Plugin("alpha").Guards[0].LastFailure.Cause, `beta.h refused the call`, "It heard")
	b.CallAlpha("call", "echo", `{"g":"refuse"}`).Fails(t, "REFUSED") // a tool's call is its caller's
}

func TestAMisdeclaredGuardRefusesTheInstall(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	for want, guards := range map[string][]fixture.Guard{
		"a name of its own": {{Name: "g"}, {Name: "g"}},
		"nor a pattern":     {{Name: "g", Tools: []string{"!read"}}},
		"name none":         {{Name: "g", Nodes: []string{"*"}}},
		"is empty":          {{Name: "g", Nodes: []string{"tag:"}}},
	} {
		check.Contains(t, b.TryInstall(withGuards("alpha", guards...)), want)
	}
}
