package e2e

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
	"github.com/nexusd/nexusd/broker/internal/e2e/fixture"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func (w *world) edit(token, members string) (edited authn.Token) {
	w.t.Helper()
	w.manage(http.MethodPatch, "/v1/tokens/"+token, decode[map[string]any]("{"+members+"}"), &edited)
	return edited
}

func summary(token authn.Token) string {
	return fmt.Sprint(token.Nodes, token.Tools, token.Permissions,
		token.ReadOnly, token.Approve, !token.ExpiresAt.IsZero())
}

func TestAnEditChangesOnlyWhatIsGivenAndKeepsTheSecret(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.sh("echo " + ownerPassword + " | nexusd admin init --password-stdin")
	v := h.newVisitor()
	v.signIn(ownerPassword)
	secrets := []string{h.newToken("t"), v.grant(h.newApp("editor"), "permission", "notes.private").Access}
	grant := decode[[]authn.Grant](h.sh("nexusd grant list --json"))[0].ID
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
			equal(t, command+step.flags, summary(decode[authn.Token](h.sh(command+step.flags+" --json"))), step.want)
			equal(t, command+step.flags+" reaches Recall", h.as(secrets[i]).has("recall_read"), step.recall)
		}
		for flags, want := range map[string]string{
			"": "what to change", "--node ''": "is empty", "--tool ''": "is empty", "--node typo": "typo",
			"--tool '['": "not a tool name", "--expires 2001-01-01": "not in the future",
			"--permission recall.wrote": "No plugin has",
			"--node tag:a --all-nodes":  "all-nodes", "--all-tools --without recall.write": "withholds nothing",
		} {
			contains(t, h.refused(command+flags), want)
		}
		contains(t, h.sh(command+"--permission workflow.read"), "echo +workflow.read")
	}
	contains(t, h.refused("nexusd token edit absent --read-only"), "No token has")
	contains(t, h.refused("nexusd grant edit absent --read-only"), "No grant has")
	contains(t, h.sh("nexusd __complete grant edit ''"), grant)
	contains(t, h.sh("nexusd __complete token edit t --permission recall."), "recall.read\nrecall.write\n:4")

	h.crashBroker()
	for _, secret := range secrets {
		equal(t, "after a crash", h.as(secret).names(), "agentdock_context workflow_template_manage")
	}
	for _, action := range []string{"token.edit", "grant.edit"} {
		equal(t, action, len(decode[[]struct{}](h.sh("nexusd audit --json --action "+action))), 9)
	}
}

func TestAnEditThatIsUnclearIsRefused(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	for body, want := range map[string]string{
		`{}`: "nothing to change", `{"nodes":null}`: "nothing to change",
		`{"nodes":[]}`: "empty list", `{"tools":[]}`: "empty list",
		`{"tools":["a"],"all_tools":true}`: "both", `{"readonly":true}`: "unknown field",
		`{"expires_at":"2100-01-01T00:00:00Z","never_expires":true}`: "both",
	} {
		err := w.tryManage(http.MethodPatch, "/v1/tokens/everything", decode[map[string]any](body), nil)
		contains(t, fmt.Sprint(err), want)
	}

	w.newNode("n", serving(echo, mirror))
	v, a := w.newOwner(), w.newApp("editor")
	code := v.allow(a.request("resource", w.url+"/nodes/n/agentlink/mcp"))
	granted := w.as(a.exchange(code).Access).at("n", "agentlink")
	id := w.grants()[0].ID
	err := w.tryManage(http.MethodPatch, "/v1/grants/"+id, api.ScopeChange{AllNodes: true}, nil)
	contains(t, fmt.Sprint(err), "one server")
	v.editScope(id, "level", "full", "tools", "!mirror", "life", "keep")
	equal(t, "a grant for one server", granted.allNames(), "echo")
}

func TestAnEditCancelsOnlyTheCallsThatItNoLongerAllows(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	for _, narrowing := range []string{`"nodes":["kept"]`, `"tools":["!wait"]`, `"read_only":true`} {
		lost, kept := newGate(), newGate()
		nodes := []*node{
			w.newNode("lost", serving(lost.tool())), w.newNode("kept", serving(renamed(kept.tool(), "watch", true))),
		}
		caller := w.tokenWith("t", `"nodes":["lost","kept"],"tools":["wait","watch"]`)
		direct, spared := caller.callAsync("wait", `{"node_id":"lost"}`), caller.callAsync("watch",
			`{"node_id":"kept"}`)
		atServer := caller.at("lost", "agentlink").callAsync("wait", "{}")
		others := w.callAsync("wait", `{"node_id":"lost"}`)
		handle := caller.fleet("fleet_call", `{"tool":"wait","nodes":"lost","wait_seconds":0}`).Handle
		for range 4 {
			receive(t, lost.started)
		}
		receive(t, kept.started)

		w.edit("t", `"all_nodes":true,"all_tools":true`)
		contains(t, caller.fleet("fleet_result", `{"handle":"`+handle+`","wait_seconds":0}`).String(), "lost running")
		w.edit("t", narrowing)
		receive(t, direct).fails(t, "FORBIDDEN", "was edited")
		receive(t, atServer).fails(t, "FORBIDDEN", "was edited")
		equal(t, narrowing, caller.fleet("fleet_result", `{"handle":"`+handle+`"}`).String(), "lost error FORBIDDEN")
		for range 3 {
			receive(t, lost.cancelled)
		}
		lost.release()
		kept.release()
		receive(t, spared).text(t)
		receive(t, others).text(t)

		w.manage(http.MethodDelete, "/v1/tokens/t", nil, nil)
		for _, n := range nodes {
			n.stop()
			w.manage(http.MethodDelete, "/v1/nodes/"+n.NodeID, nil, nil)
		}
	}
}

func TestAnEditWithholdsKeptResultsAndEndsWaitingApprovals(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	w.newNode("a", serving(g.tool()))
	w.newNode("b", serving(g.tool()))
	caller := w.tokenWith("t", `"read_only":false`)
	handle := `{"handle":"` + caller.fleet("fleet_call", `{"tool":"wait","nodes":"*","wait_seconds":0}`).Handle + `"}`
	g.release()
	equal(t, "before", caller.fleet("fleet_result", handle).String(), "a ok {}; b ok {}")
	w.edit("t", `"nodes":["b"]`)
	equal(t, "after", caller.fleet("fleet_result", handle).String(), "a error FORBIDDEN; b ok {}")

	w.edit("t", `"all_nodes":true,"approve":true`)
	onA, onB := caller.callAsync("wait", `{"node_id":"a"}`), caller.callAsync("wait", `{"node_id":"b"}`)
	w.awaitHeld(2)
	w.edit("t", `"nodes":["b"]`)
	receive(t, onA).fails(t, "FORBIDDEN")
	equal(t, "what still waits", w.decide("allow").Node, "b")
	receive(t, onB).text(t)
	equal(t, "calls that ran", len(g.finished), 3)
}

func TestAnEditEndsAPluginsCallThatLosesWhatItWasTold(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.mustInstall(fixture.Options{Name: "alpha"})
	for i, narrowing := range []string{
		`"without":["alpha.read"]`, `"without":["alpha.write"],"permissions":["alpha.read"]`,
		`"without":["alpha.secrets"]`, `"read_only":true`,
	} {
		name := fmt.Sprint("t", i)
		caller := w.tokenWith(name, `"nodes":["tag:a"],"permissions":["alpha.write","alpha.secrets"]`)
		running := async(func() outcome { return caller.ask("wait") })
		waits := fmt.Sprint(i+1, i)
		eventually(t, "the call", func() bool { return w.ask("waits").text(t) == waits })
		w.edit(name, `"nodes":["tag:b"],"permissions":["alpha.read"]`)
		equal(t, "after another edit", w.ask("waits").text(t), waits)
		w.edit(name, narrowing)
		receive(t, running).fails(t, "FORBIDDEN", "was edited")
	}
}

func TestAnEditReachesDownloadLinks(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	_, data := w.nodeWithFile(w.url, "f", stallSize)
	link, others := w.tokenWith("t", `"tools":["file_*"]`).publish("f").URL, w.publish("f").URL
	running := w.stall(link) //nolint:bodyclose // stall closes it
	w.edit("t", `"all_tools":true,"read_only":true`)
	equal(t, "the rest of a download that is still allowed", len(value(io.ReadAll(running.Body))), stallSize-1)
	for _, narrowing := range []string{`"tools":["!file_publish"]`, `"nodes":["tag:other"]`} {
		running := w.stall(link) //nolint:bodyclose // stall closes it
		w.edit("t", narrowing)
		_, err := io.ReadAll(running.Body)
		equal(t, narrowing+" cuts the download", err != nil, true)
		contains(t, w.get(link).body, "no longer available")
		w.edit("t", `"all_tools":true,"all_nodes":true`)
	}
	w.get(others).is(t, http.StatusOK, data)
}

func TestAnEditReachesOpenStreams(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newRichNode(child("s", "rich"))
	caller := w.tokenWith("t", `"expires_at":"2100-01-01T00:00:00Z"`)
	modern := caller.listen(`{"toolsListChanged":true}`)
	legacy := caller.stream(http.MethodGet, "", caller.begin("{}")...)
	others := w.listen(`{"toolsListChanged":true}`)
	atServer := caller.at("n", "s").listen(`{"toolsListChanged":true,"resourceSubscriptions":["` + noteURI + `"]}`)
	w.awaitCounts("subscribed 1, held 0, released 0")

	w.edit("t", `"tools":["!secret_tool"]`)
	for _, s := range []stream{modern, legacy, atServer} {
		s.await(t, toolsChanged)
	}
	lacks(t, caller.list(), "secret_tool")
	w.awaitCounts("subscribed 0, held 0, released 0")
	w.edit("t", `"nodes":["tag:other"]`)
	receive(t, atServer.ended)
	eventually(t, "a second notification", func() bool { return modern.count(toolsChanged) == 2 })
	w.edit("t", `"all_nodes":true,"all_tools":true`)
	eventually(t, "a third notification", func() bool { return modern.count(toolsChanged) == 3 })
	contains(t, caller.list(), "secret_tool")

	w.edit("t", `"expires_at":`+encode(time.Now().Add(2*time.Second)))
	receive(t, modern.ended)
	receive(t, legacy.ended)
	equal(t, "expired", w.opens(caller.token), false)
	w.edit("t", `"never_expires":true`)
	equal(t, "renewed", w.opens(caller.token), true)
	lacks(t, others.String(), toolsChanged)
}

// openScope loads a credential's form, and returns a function that saves it with these fields.
func (v *visitor) openScope(id string) (save func(fields ...string)) {
	path := "/console/access/edit/" + id
	was := html.UnescapeString(regexp.MustCompile(`name="was" value="([^"]*)"`).FindStringSubmatch(v.get(path).body)[1])
	return func(fields ...string) {
		v.t.Helper()
		resp := v.submit(path, append(fields, "do", "save", "was", was)...)
		equal(v.t, strings.Join(fields, " ")+resp.body, resp.status, http.StatusSeeOther)
	}
}

func (v *visitor) editScope(id string, fields ...string) { v.openScope(id)(fields...) }

func TestTheConsoleEditsOnlyWhatItsFormChanged(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.mustInstall(fixture.Options{Name: "alpha"})
	v := w.newOwner()
	id := w.edit("everything", `"nodes":["tag:a"],"permissions":["alpha.read"],"expires_at":"2100-01-01T00:00:00Z"`).ID
	stored := func() string {
		var list api.TokenList
		w.manage(http.MethodGet, "/v1/tokens", nil, &list)
		return summary(list.Tokens[0])
	}
	save := v.openScope(id)
	w.edit(id, `"read_only":true,"permissions":["alpha.secrets"]`)
	save("level", "full", "reach", "some", "node", "tag:a", "tools", "!wipe",
		"permission", "alpha.write", "life", "keep")
	equal(t, "both edits", stored(), "[tag:a] [!wipe] [alpha.read alpha.secrets alpha.write] true false true")
	v.editScope(id, "level", "approve", "reach", "all", "life", "")
	equal(t, "every limit lifted", stored(), "[] [] [] false true false")
	v.editScope(id, "level", "approve", "reach", "all", "life", "keep")
	contains(t, v.get("/console/access").body, "Nothing was changed")
}
