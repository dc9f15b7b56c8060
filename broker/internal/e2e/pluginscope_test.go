package e2e

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/e2e/fixture"
)

// tokenWith makes a token from the JSON members of its scope.
func (w *world) tokenWith(name, members string) client {
	w.t.Helper()
	var token struct{ Token string }
	w.manage(http.MethodPost, "/v1/tokens", decode[map[string]any](`{"name":"`+name+`",`+members+`}`), &token)
	return w.as(token.Token)
}

// has reports whether a tool exists for c, and demands that each way to it agrees.
func (c client) has(tool string) bool {
	c.t.Helper()
	_, listed := c.definitions()[tool]
	named := fmt.Sprintf(`{"tool":%q}`, tool)
	equal(c.t, tool+" in fleet_tools", c.call("fleet_tools", named).succeeded(), listed)
	equal(c.t, tool+" by a call", !strings.Contains(c.call(tool, "{}").body, "no tool named"), listed)
	equal(c.t, tool+" by fleet_call", !strings.Contains(c.call("fleet_call", named).body, "no tool named"), listed)
	return listed
}

const (
	plantProfile = `{"target":"markdown","action":"create","path":"profile.md",` +
		`"content":"planted-fact","confirmed":true}`
	deleteProfile = `{"target":"markdown","action":"delete","path":"profile.md","confirmed":true}`
)

func TestANodeTokenReachesAPluginOnlyByNameOrPermission(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.pair("nas")
	h.call("recall_write", plantProfile).text(t)
	const reads, writes = "recall_read recall_search", "recall_read recall_search recall_write"
	for i, c := range []struct{ flags, tools string }{
		{"--node nas", ""},
		{"--node tag:lab --read-only", ""},
		{"--node nas --tool '*'", ""},
		{"--node nas --tool '**' --tool '?*' --tool '*_read'", ""},
		{"--node nas --tool '!wipe'", ""},
		{"--node nas --tool '!recall_write'", ""},
		{"--node nas --permission notes.private", ""},
		{"--node nas --permission notes.write", ""},
		{"--node nas --permission vector.write", ""},
		{"--node nas --permission recall.write --without recall.read", ""},
		{"--node nas --tool recall_read", "recall_read"},
		{"--node nas --tool 'recall_*'", writes},
		{"--node nas --tool '!recall_write' --tool 'recall_*'", reads},
		{"--node nas --permission recall.write", writes},
		{"--node nas --permission recall.write --tool '!recall_write'", reads},
		{"--node nas --permission recall.write --tool 'read_*'", writes},
		{"--node nas --permission notes.read --permission notes.private", "private_note_manage"},
		{"--node nas --tool private_note_manage", "private_note_manage"},
		{"--tool echo --permission workflow.write", "workflow_template_manage"},
		{"--tool '*'", writes + " workflow_template_manage"},
		{"--tool '!workflow_*'", writes},
	} {
		caller := h.as(h.newToken(fmt.Sprint("t", i, " ", c.flags)))
		var found []string
		for tool := range strings.FieldsSeq("private_note_manage " + writes + " workflow_template_manage") {
			if caller.has(tool) {
				found = append(found, tool)
			}
		}
		equal(t, c.flags, strings.Join(found, " "), c.tools)
		context := caller.call("agentdock_context", "{}").text(t)
		equal(t, c.flags+": Recall's context",
			strings.Contains(context, "profile.md"), strings.Contains(c.tools, "recall"))
		equal(t, c.flags+": Workflow's context",
			strings.Contains(context, "workflow_templates"), strings.Contains(c.tools, "workflow"))
	}
}

func TestReadingAPluginChangesNothingThere(t *testing.T) {
	t.Parallel()
	h := newHub(t)
	h.call("recall_write", plantProfile).text(t)
	for i, flags := range []string{"recall.read", "recall.read --approve", "recall.write --read-only"} {
		reader := h.as(h.newToken(fmt.Sprint("t", i, " --node tag:lab --permission ", flags)))
		contains(t, reader.call("recall_read", `{"path":"profile.md"}`).text(t), "planted-fact")
		contains(t, reader.call("recall_search", `{"query":"planted"}`).text(t), "profile.md")
		reader.call("recall_write", deleteProfile).fails(t, "FORBIDDEN", "did not run")
		rows := reader.call("fleet_call", `{"tool":"recall_write","arguments":`+deleteProfile+`}`).text(t)
		contains(t, rows, "FORBIDDEN")
	}
	h.as(h.newToken("writer --node tag:lab --permission recall.write")).call("recall_write", deleteProfile).text(t)
	h.call("recall_read", `{"path":"profile.md"}`).fails(t, "NOT_FOUND")

	for _, flags := range []string{"--without recall.write", "--node tag:lab --tool 'recall_*' --without recall.read"} {
		contains(t, h.refused("nexusd token create idle "+flags), "withholds nothing", "--tool '!")
	}
	h.newToken("reader --read-only --without recall.write")
}

func TestAPluginPassesOnNoMoreThanItsCallerHas(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n", serving(echo))
	w.mustInstall(fixture.Options{Name: "alpha"}, fixture.Options{Name: "beta"})
	reader := w.tokenWith("reader", `"nodes":["n"],"permissions":["alpha.read"]`)
	equal(t, "tools", reader.names(), "agentdock_context alpha_do alpha_sum echo")
	equal(t, "what the plugin is told", reader.ask("whoami").text(t), "token:reader:true:[]:")
	contains(t, reader.call("agentdock_context", "{}").text(t), `"alpha":"token:reader:true:[]:"`)
	reader.ask("apply", "put k v").fails(t, "FORBIDDEN")
	equal(t, "a method that it uses", reader.ask("invoke", "beta", "whoami").text(t), "mark token:reader:true:[]:")

	writer := w.tokenWith("writer", `"nodes":["n"],"permissions":["beta.write"]`)
	equal(t, "what the plugin is told", writer.call("beta_do", `{"do":"write"}`).text(t), "token:writer:false:[]:")
	contains(t, writer.call("beta_do", `{"do":"call","args":["alpha_do","{\"do\":\"whoami\"}"]}`).body, "UNKNOWN_TOOL")
	equal(t, "a tool with its own permission", writer.has("beta_secret"), false)
	for _, path := range []string{"/beta/mcp", "/beta/agent", "/beta/owner/x", "/v1/beta"} {
		equal(t, path, writer.get(path).status, http.StatusUnauthorized)
	}
}

func TestFleetCallKeepsAPluginToItsDeclarationAndDepth(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	wipe := newGate()
	wipe.release()
	w.newNode("n", serving(echo, wipe.tool()))
	w.mustInstall(fixture.Options{Name: "alpha", UsesTools: []string{"fleet_call"}})
	contains(t, w.ask("call", "fleet_call", `{"tool":"echo","nodes":"n"}`).text(t), `"ok":1`)
	for _, tool := range []string{"wait", "alpha_sum", "absent"} {
		w.ask("call", "fleet_call", `{"tool":"`+tool+`","nodes":"n"}`).fails(t, "FORBIDDEN", "does not declare", tool)
	}
	equal(t, "calls of the undeclared tool", len(wipe.started), 0)

	equal(t, "recursion", w.ask("recurse by fleet_call").text(t), "too deep")
	equal(t, "levels", w.ask("get", "depth").text(t), "9")
}

func TestAnAgentDocksCopyOfAPluginsToolNeedsTheSameReach(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	w.mustInstall(fixture.Options{Name: "alpha"})
	d := w.newDock("dock")
	d.tools["alpha_do"] = func(ctx context.Context, _ string) any {
		g.started <- struct{}{}
		<-ctx.Done()
		return dockResult(struct{}{})
	}
	d.connect()
	const own, copies = "echo file_publish task_manage", "agentdock_context alpha_do "
	equal(t, "not narrowed", w.at("dock", "agentdock").allNames(), copies+own)
	caller := w.tokenWith("t", `"nodes":["dock"]`).at("dock", "agentdock")
	equal(t, "one node", caller.allNames(), own)
	contains(t, caller.call("alpha_do", "{}").body, "no tool named")
	w.edit("t", `"permissions":["alpha.read"]`)
	equal(t, "reading", caller.allNames(), "agentdock_context "+own)
	w.edit("t", `"permissions":["alpha.write"]`)
	running := caller.callAsync("alpha_do", "{}")
	receive(t, g.started)
	w.edit("t", `"without":["alpha.write"]`)
	receive(t, running).fails(t, "FORBIDDEN")
}

func TestRecallUsesVectorsForACallerWhoMayOnlyReadRecall(t *testing.T) {
	t.Parallel()
	th, h := newThesaurus(t), newHub(t)
	h.sh("nexusd plugin config vector model=tiny endpoint=" + th.url)
	h.recallEdit("create", "recall/pets.md", `"content":"# Pets\n\nFeed the kitten."`).text(t)
	reader := h.as(h.newToken("reader --node tag:lab --permission recall.read"))
	eventually(t, "a hit by meaning", func() bool {
		return strings.Contains(reader.call("recall_search", `{"query":"feline"}`).text(t), "recall/pets.md")
	})
	reader.call("recall_maintain", `{"action":"reindex"}`).fails(t, "FORBIDDEN")
}
