package access

import (
	"fmt"
	"html"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func editToken(b *testbed.Broker, token, members string) (edited authn.Token) {
	b.T.Helper()
	b.Manage(http.MethodPatch, "/v1/tokens/"+token, must.Decode[map[string]any]("{"+members+"}"), &edited)
	return edited
}

func summary(token authn.Token) string {
	return fmt.Sprint(token.Nodes, token.Tools, token.Permissions,
		token.ReadOnly, token.Approve, !token.ExpiresAt.IsZero())
}

func TestAnEditChangesOnlyWhatIsGivenAndKeepsTheSecret(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	web := d.SignInOwner()
	secrets := []string{d.NewToken("t"), web.Grant(d.NewOAuthClient("editor"), "permission", "notes.private").Access}
	grant := must.Decode[[]authn.Grant](d.Sh("nexusd grant list --json"))[0].ID
	for i, command := range []string{"nexusd token edit t ", "nexusd grant edit " + grant + " "} {
		for _, step := range []struct {
			flags, want string
			recall      bool
		}{
			{"--node tag:lab", "[tag:lab] [] [notes.private] false false false", false},
			{"--permission recall.read", "[tag:lab] [] [notes.private recall.read] false false false", true},
			{"--read-only --approve --expires 1h", "[tag:lab] [] [notes.private recall.read] true true true", true},
			{"--tool '!recall_*'", "[tag:lab] [!recall_*] [notes.private recall.read] true true true", false},
			{"--all-tools --read-only=false", "[tag:lab] [] [notes.private recall.read] false true true", true},
			{"--without recall.read,notes.private", "[tag:lab] [] [] false true true", false},
			{"--all-nodes --approve=false --expires never", "[] [] [] false false false", true},
			{"--tool echo", "[] [echo] [] false false false", false},
		} {
			check.Equal(t, command+step.flags,
				summary(must.Decode[authn.Token](d.Sh(command+step.flags+" --json"))), step.want)
			check.Equal(t, command+step.flags+" reaches Recall",
				d.WithToken(secrets[i]).HasTool("recall_read"), step.recall)
		}
		for flags, want := range map[string]string{
			"": "what to change", "--node ''": "is empty", "--tool ''": "is empty", "--node typo": "typo",
			"--tool '['": "not a tool name", "--expires 2001-01-01": "not in the future",
			"--permission recall.wrote": "No plugin has",
			"--node tag:a --all-nodes":  "all-nodes", "--all-tools --without recall.write": "withholds nothing",
		} {
			check.Contains(t, d.ShFails(command+flags), want)
		}
		check.Contains(t, d.Sh(command+"--permission workflow.read"), "echo +workflow.read")
	}
	check.Contains(t, d.ShFails("nexusd token edit absent --read-only"), "No token has")
	check.Contains(t, d.ShFails("nexusd grant edit absent --read-only"), "No grant has")
	check.Contains(t, d.Sh("nexusd __complete grant edit ''"), grant)
	check.Contains(t, d.Sh("nexusd __complete token edit t --permission recall."), "recall.read\nrecall.write\n:4")

	d.CrashAndRestart()
	for _, secret := range secrets {
		check.Equal(t, "after a crash", d.WithToken(secret).ToolNames(), "agentdock_context workflow_template_manage")
	}
	for _, action := range []string{"token.edit", "grant.edit"} {
		check.Equal(t, action, len(must.Decode[[]struct{}](d.Sh("nexusd audit --json --action "+action))), 9)
	}
}

func TestAnEditThatIsUnclearIsRefused(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	for body, want := range map[string]string{
		`{}`: "nothing to change", `{"nodes":null}`: "nothing to change",
		`{"nodes":[]}`: "empty list", `{"tools":[]}`: "empty list",
		`{"tools":["a"],"all_tools":true}`: "both", `{"readonly":true}`: "unknown field",
		`{"expires_at":"2100-01-01T00:00:00Z","never_expires":true}`: "both",
	} {
		err := b.TryManage(http.MethodPatch, "/v1/tokens/everything", must.Decode[map[string]any](body), nil)
		check.Contains(t, fmt.Sprint(err), want)
	}

	b.NewNode("n", testbed.WithTools(mock.Echo, mock.Mirror))
	web := b.SignInOwner()
	app := b.NewOAuthClient("editor")
	code := web.Consent(app.AuthorizeURL("resource", b.URL+"/nodes/n/agentlink/mcp"))
	granted := b.WithToken(app.Exchange(code).Access).AtServer("n", "agentlink")
	id := b.Grants()[0].ID
	err := b.TryManage(http.MethodPatch, "/v1/grants/"+id, admin.ScopeChange{AllNodes: true}, nil)
	check.Contains(t, fmt.Sprint(err), "one server")
	editScope(web, id, "level", "full", "tools", "!mirror", "life", "keep")
	check.Equal(t, "a grant for one server", granted.AllToolNames(), "echo")
}

func TestAnEditCancelsOnlyTheCallsThatItNoLongerAllows(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	for _, narrowing := range []string{`"nodes":["kept"]`, `"tools":["!wait"]`, `"read_only":true`} {
		lost := mock.NewGate()
		kept := mock.NewGate()
		nodes := []*testbed.Node{
			b.NewNode("lost", testbed.WithTools(lost.Tool())),
			b.NewNode("kept", testbed.WithTools(mock.Renamed(kept.Tool(), "watch", true))),
		}
		caller := tokenWith(b, "t", `"nodes":["lost","kept"],"tools":["wait","watch"]`)
		direct := caller.CallAsync("wait", `{"node_id":"lost"}`)
		spared := caller.CallAsync("watch", `{"node_id":"kept"}`)
		atServer := caller.AtServer("lost", "agentlink").CallAsync("wait", "{}")
		others := b.CallAsync("wait", `{"node_id":"lost"}`)
		handle := caller.Fleet("fleet_call", `{"tool":"wait","nodes":"lost","wait_seconds":0}`).Handle
		for range 4 {
			check.Receive(t, lost.Started)
		}
		check.Receive(t, kept.Started)

		editToken(b, "t", `"all_nodes":true,"all_tools":true`)
		check.Contains(t, caller.Fleet("fleet_result", `{"handle":"`+handle+`","wait_seconds":0}`).String(),
			"lost running")
		editToken(b, "t", narrowing)
		check.Receive(t, direct).Fails(t, "FORBIDDEN", "was edited")
		check.Receive(t, atServer).Fails(t, "FORBIDDEN", "was edited")
		check.Equal(t, narrowing,
			caller.Fleet("fleet_result", `{"handle":"`+handle+`"}`).String(), "lost error FORBIDDEN")
		for range 3 {
			check.Receive(t, lost.Cancelled)
		}
		lost.Release()
		kept.Release()
		check.Receive(t, spared).Text(t)
		check.Receive(t, others).Text(t)

		b.Manage(http.MethodDelete, "/v1/tokens/t", nil, nil)
		for _, n := range nodes {
			n.Stop()
			b.Manage(http.MethodDelete, "/v1/nodes/"+n.NodeID, nil, nil)
		}
	}
}

func TestAnEditWithholdsJobResultsAndEndsWaitingApprovals(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	b.NewNode("a", testbed.WithTools(g.Tool()))
	b.NewNode("b", testbed.WithTools(g.Tool()))
	caller := tokenWith(b, "t", `"read_only":false`)
	handle := `{"handle":"` + caller.Fleet("fleet_call", `{"tool":"wait","nodes":"*","wait_seconds":0}`).Handle + `"}`
	g.Release()
	check.Equal(t, "before", caller.Fleet("fleet_result", handle).String(), "a ok {}; b ok {}")
	editToken(b, "t", `"nodes":["b"]`)
	check.Equal(t, "after", caller.Fleet("fleet_result", handle).String(), "a error FORBIDDEN; b ok {}")

	editToken(b, "t", `"all_nodes":true,"approve":true`)
	onA := caller.CallAsync("wait", `{"node_id":"a"}`)
	onB := caller.CallAsync("wait", `{"node_id":"b"}`)
	b.AwaitApprovals(2)
	editToken(b, "t", `"nodes":["b"]`)
	check.Receive(t, onA).Fails(t, "FORBIDDEN")
	check.Equal(t, "what still waits", decideApproval(b, "allow").Node, "b")
	check.Receive(t, onB).Text(t)
	check.Equal(t, "calls that ran", len(g.Finished), 3)
}

func TestAnEditEndsAPluginsCallThatLosesWhatItWasTold(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(fixture.Options{Name: "alpha"})
	for i, narrowing := range []string{
		`"without":["alpha.read"]`, `"without":["alpha.write"],"permissions":["alpha.read"]`,
		`"without":["alpha.secrets"]`, `"read_only":true`,
	} {
		name := fmt.Sprint("t", i)
		caller := tokenWith(b, name, `"nodes":["tag:a"],"permissions":["alpha.write","alpha.secrets"]`)
		running := testbed.Async(func() testbed.CallResult { return caller.CallAlpha("wait") })
		waits := fmt.Sprint(i+1, i)
		check.Eventually(t, "the call", func() bool { return b.CallAlpha("waits").Text(t) == waits })
		editToken(b, name, `"nodes":["tag:b"],"permissions":["alpha.read"]`)
		check.Equal(t, "after another edit", b.CallAlpha("waits").Text(t), waits)
		editToken(b, name, narrowing)
		check.Receive(t, running).Fails(t, "FORBIDDEN", "was edited")
	}
}

func TestAnEditReachesDownloadLinks(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	_, data := b.NewNodeWithFile(b.URL, "f", testbed.StallSize)
	link := tokenWith(b, "t", `"tools":["file_*"]`).Publish("f").URL
	others := b.Publish("f").URL
	running := b.StallDownload(link) //nolint:bodyclose // at cleanup
	editToken(b, "t", `"all_tools":true,"read_only":true`)
	check.Equal(t, "the rest of a download that is still allowed",
		len(must.Get(io.ReadAll(running.Body))), testbed.StallSize-1)
	for _, narrowing := range []string{`"tools":["!file_publish"]`, `"nodes":["tag:other"]`} {
		running := b.StallDownload(link) //nolint:bodyclose // at cleanup
		editToken(b, "t", narrowing)
		_, err := io.ReadAll(running.Body)
		check.Equal(t, narrowing+" cuts the download", err != nil, true)
		check.Contains(t, b.Get(link).Body, "no longer available")
		editToken(b, "t", `"all_tools":true,"all_nodes":true`)
	}
	b.Get(others).Equals(t, http.StatusOK, data)
}

func TestAnEditReachesOpenStreams(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full"))
	caller := tokenWith(b, "t", `"expires_at":"2100-01-01T00:00:00Z"`)
	modern := caller.Listen(`{"toolsListChanged":true}`)
	legacy := caller.OpenStream(http.MethodGet, "", caller.Initialize("{}")...)
	others := b.Listen(`{"toolsListChanged":true}`)
	atServer := caller.AtServer("n", "s").
		Listen(`{"toolsListChanged":true,"resourceSubscriptions":["` + mock.NoteURI + `"]}`)
	b.AwaitCounts("subscribed 1, held 0, released 0")

	editToken(b, "t", `"tools":["!secret_tool"]`)
	for _, s := range []testbed.Stream{modern, legacy, atServer} {
		s.Await(t, testbed.ToolsChanged)
	}
	check.Lacks(t, caller.ListTools(), "secret_tool")
	b.AwaitCounts("subscribed 0, held 0, released 0")
	editToken(b, "t", `"nodes":["tag:other"]`)
	check.Receive(t, atServer.Ended)
	check.Eventually(t, "a second notification", func() bool { return modern.Count(testbed.ToolsChanged) == 2 })
	editToken(b, "t", `"all_nodes":true,"all_tools":true`)
	check.Eventually(t, "a third notification", func() bool { return modern.Count(testbed.ToolsChanged) == 3 })
	check.Contains(t, caller.ListTools(), "secret_tool")

	editToken(b, "t", `"expires_at":`+must.Encode(time.Now().Add(2*time.Second)))
	check.Receive(t, modern.Ended)
	check.Receive(t, legacy.Ended)
	check.Equal(t, "expired", b.Accepts(caller.Token), false)
	editToken(b, "t", `"never_expires":true`)
	check.Equal(t, "renewed", b.Accepts(caller.Token), true)
	check.Lacks(t, others.String(), testbed.ToolsChanged)
}

// openScope loads a credential's form, and returns a function that saves it with these fields.
func openScope(web *testbed.WebClient, id string) (save func(fields ...string)) {
	path := "/console/access/edit/" + id
	was := html.UnescapeString(
		regexp.MustCompile(`name="was" value="([^"]*)"`).FindStringSubmatch(web.Get(path).Body)[1])
	return func(fields ...string) {
		web.T.Helper()
		resp := web.Submit(path, append(fields, "do", "save", "was", was)...)
		check.Equal(web.T, strings.Join(fields, " ")+resp.Body, resp.Status, http.StatusSeeOther)
	}
}

func editScope(web *testbed.WebClient, id string, fields ...string) { openScope(web, id)(fields...) }

func TestTheConsoleEditsOnlyWhatItsFormChanged(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.Install(fixture.Options{Name: "alpha"})
	web := b.SignInOwner()
	id := editToken(b,
		"everything", `"nodes":["tag:a"],"permissions":["alpha.read"],"expires_at":"2100-01-01T00:00:00Z"`).ID
	stored := func() string {
		var list api.TokenList
		b.Manage(http.MethodGet, "/v1/tokens", nil, &list)
		return summary(list.Tokens[0])
	}
	save := openScope(web, id)
	editToken(b, id, `"read_only":true,"permissions":["alpha.secrets"]`)
	save("level", "full", "reach", "some", "node", "tag:a", "tools", "!wipe",
		"permission", "alpha.write", "life", "keep")
	check.Equal(t, "both edits", stored(), "[tag:a] [!wipe] [alpha.read alpha.secrets alpha.write] true false true")
	editScope(web, id, "level", "approve", "reach", "all", "life", "")
	check.Equal(t, "every limit lifted", stored(), "[] [] [] false true false")
	editScope(web, id, "level", "approve", "reach", "all", "life", "keep")
	check.Contains(t, web.Get("/console/access").Body, "Nothing was changed")
}
