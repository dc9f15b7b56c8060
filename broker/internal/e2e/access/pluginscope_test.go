package access

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// tokenWith makes a token from the JSON members of its scope.
func tokenWith(b *testbed.Broker, name, members string) testbed.Client {
	b.T.Helper()
	var token struct{ Token string }
	b.Manage(http.MethodPost, "/v1/tokens", must.Decode[map[string]any](`{"name":"`+name+`",`+members+`}`), &token)
	return b.WithToken(token.Token)
}

const (
	plantProfile = `{"target":"markdown","action":"create","path":"profile.md",` +
		`"content":"planted-fact","confirmed":true}`
	deleteProfile = `{"target":"markdown","action":"delete","path":"profile.md","confirmed":true}`
)

func TestANodeTokenReachesAPluginOnlyByNameOrPermission(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Pair("nas")
	d.Call("recall_write", plantProfile).Text(t)
	const (
		reads  = "recall_read recall_search"
		writes = "recall_read recall_search recall_write"
	)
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
		caller := d.WithToken(d.NewToken(fmt.Sprint("t", i, " ", c.flags)))
		var found []string
		for tool := range strings.FieldsSeq("private_note_manage " + writes + " workflow_template_manage") {
			if caller.HasTool(tool) {
				found = append(found, tool)
			}
		}
		check.Equal(t, c.flags, strings.Join(found, " "), c.tools)
		context := caller.Call("agentdock_context", "{}").Text(t)
		check.Equal(t, c.flags+": Recall's context",
			strings.Contains(context, "profile.md"), strings.Contains(c.tools, "recall"))
		check.Equal(t, c.flags+": Workflow's context",
			strings.Contains(context, "workflow_templates"), strings.Contains(c.tools, "workflow"))
	}
}

func TestReadingAPluginChangesNothingThere(t *testing.T) {
	t.Parallel()
	d := testbed.NewDaemon(t)
	d.Call("recall_write", plantProfile).Text(t)
	for i, flags := range []string{"recall.read", "recall.read --approve", "recall.write --read-only"} {
		reader := d.WithToken(d.NewToken(fmt.Sprint("t", i, " --node tag:lab --permission ", flags)))
		check.Contains(t, reader.Call("recall_read", `{"path":"profile.md"}`).Text(t), "planted-fact")
		check.Contains(t, reader.Call("recall_search", `{"query":"planted"}`).Text(t), "profile.md")
		reader.Call("recall_write", deleteProfile).Fails(t, "FORBIDDEN", "did not run")
		rows := reader.Call("fleet_call", `{"tool":"recall_write","arguments":`+deleteProfile+`}`).Text(t)
		check.Contains(t, rows, "FORBIDDEN")
	}
	d.WithToken(d.NewToken("writer --node tag:lab --permission recall.write")).Call("recall_write", deleteProfile).Text(
		t)
	d.Call("recall_read", `{"path":"profile.md"}`).Fails(t, "NOT_FOUND")

	for _, flags := range []string{"--without recall.write", "--node tag:lab --tool 'recall_*' --without recall.read"} {
		check.Contains(t, d.ShFails("nexusd token create idle "+flags), "withholds nothing", "--tool '!")
	}
	d.NewToken("reader --read-only --without recall.write")
}

func TestAPluginPassesOnNoMoreThanItsCallerHas(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo))
	b.Install(fixture.Options{Name: "alpha"}, fixture.Options{Name: "beta"})
	reader := tokenWith(b, "reader", `"nodes":["n"],"permissions":["alpha.read"]`)
	check.Equal(t, "tools", reader.ToolNames(), "agentdock_context alpha_do alpha_sum echo")
	check.Equal(t, "what the plugin is told", reader.CallAlpha("whoami").Text(t), "token:reader:true:[]:")
	check.Contains(t, reader.Call("agentdock_context", "{}").Text(t), `"alpha":"token:reader:true:[]:"`)
	reader.CallAlpha("apply", "put k v").Fails(t, "FORBIDDEN")
	check.Equal(t, "a method that it uses",
		reader.CallAlpha("invoke", "beta", "whoami").Text(t), "mark token:reader:true:[]:")

	writer := tokenWith(b, "writer", `"nodes":["n"],"permissions":["beta.write"]`)
	check.Equal(t, "what the plugin is told",
		writer.Call("beta_do", `{"do":"write"}`).Text(t), "token:writer:false:[]:")
	check.Contains(t, writer.Call("beta_do", `{"do":"call","args":["alpha_do","{\"do\":\"whoami\"}"]}`).Body,
		"UNKNOWN_TOOL")
	check.Equal(t, "a tool with its own permission", writer.HasTool("beta_secret"), false)
	for _, path := range []string{"/beta/mcp", "/beta/agent", "/beta/owner/x", "/v1/beta"} {
		check.Equal(t, path, writer.Get(path).Status, http.StatusUnauthorized)
	}
}

func TestFleetCallKeepsAPluginToItsDeclarationAndDepth(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	wipe := mock.NewGate()
	wipe.Release()
	b.NewNode("n", testbed.WithTools(mock.Echo, wipe.Tool()))
	b.Install(fixture.Options{Name: "alpha", UsesTools: []string{"fleet_call"}})
	check.Contains(t, b.CallAlpha("call", "fleet_call", `{"tool":"echo","nodes":"n"}`).Text(t), `"ok":1`)
	for _, tool := range []string{"wait", "alpha_sum", "absent"} {
		b.CallAlpha("call", "fleet_call", `{"tool":"`+tool+`","nodes":"n"}`).Fails(t, "FORBIDDEN",
			"does not declare", tool)
	}
	check.Equal(t, "calls of the undeclared tool", len(wipe.Started), 0)

	check.Equal(t, "recursion", b.CallAlpha("recurse by fleet_call").Text(t), "too deep")
	check.Equal(t, "levels", b.CallAlpha("get", "depth").Text(t), "9")
}

func TestAnAgentDocksCopyOfAPluginsToolNeedsTheSameScope(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	b.Install(fixture.Options{Name: "alpha"})
	ad := b.NewAgentDock("dock")
	ad.Tools["alpha_do"] = func(ctx context.Context, _ string) any {
		g.Started <- struct{}{}
		<-ctx.Done()
		return testbed.AgentDockResult(struct{}{})
	}
	ad.Connect()
	const (
		own    = "echo file_publish task_manage"
		copies = "agentdock_context alpha_do "
	)
	check.Equal(t, "not narrowed", b.AtServer("dock", "agentdock").AllToolNames(), copies+own)
	caller := tokenWith(b, "t", `"nodes":["dock"]`).AtServer("dock", "agentdock")
	check.Equal(t, "one node", caller.AllToolNames(), own)
	check.Contains(t, caller.Call("alpha_do", "{}").Body, "no tool named")
	editToken(b, "t", `"permissions":["alpha.read"]`)
	check.Equal(t, "reading", caller.AllToolNames(), "agentdock_context "+own)
	editToken(b, "t", `"permissions":["alpha.write"]`)
	running := caller.CallAsync("alpha_do", "{}")
	check.Receive(t, g.Started)
	editToken(b, "t", `"without":["alpha.write"]`)
	check.Receive(t, running).Fails(t, "FORBIDDEN")
}

func TestRecallUsesVectorsForACallerWhoMayOnlyReadRecall(t *testing.T) {
	t.Parallel()
	embeddings := mock.NewEmbeddings(t)
	d := testbed.NewDaemon(t)
	d.Sh("nexusd plugin config vector model=tiny endpoint=" + embeddings.URL)
	d.RecallEdit("create", "recall/pets.md", `"content":"# Pets\n\nFeed the kitten."`).Text(t)
	reader := d.WithToken(d.NewToken("reader --node tag:lab --permission recall.read"))
	check.Eventually(t, "a hit by meaning", func() bool {
		return strings.Contains(reader.Call("recall_search", `{"query":"feline"}`).Text(t), "recall/pets.md")
	})
	reader.Call("recall_maintain", `{"action":"reindex"}`).Fails(t, "FORBIDDEN")
}
