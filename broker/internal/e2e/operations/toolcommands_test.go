package operations

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/mcp"
)

// brokerWithCommands returns a broker in this process, and a machine whose commands reach it.
func brokerWithCommands(t *testing.T, changes ...func(*broker.Config)) (*testbed.Broker, *testbed.Machine) {
	m := testbed.NewMachine(t)
	return testbed.NewBroker(t, append(changes, func(c *broker.Config) { c.DataDir = m.DataDir })...), m
}

func listedTools(m *testbed.Machine) map[string]admin.ToolInfo {
	byName := map[string]admin.ToolInfo{}
	for _, tool := range must.Decode[[]admin.ToolInfo](m.Sh("nexusd tool list --json")) {
		byName[tool.Name] = tool
	}
	return byName
}

func TestTheOwnerCuratesToolsByCommand(t *testing.T) {
	t.Parallel()
	b, m := brokerWithCommands(t)
	wipe := mock.Renamed(mock.Echo, "wipe", false)
	wipe.Description = "Wipes a disk."
	b.NewNode("n", testbed.WithTools(mock.Echo, wipe))
	careful := b.ScopedToken("careful", authz.ScopeSpec{Tools: []string{"!wipe"}})
	announced := careful.Listen(`{"toolsListChanged":true}`)
	announced.Await(t, "acknowledged")
	listed := listedTools(m)["wipe"]
	check.Equal(t, "its size", listed.Bytes, len(b.ToolDefinitions()["wipe"]))
	check.Equal(t, "its nodes", fmt.Sprint(listed.Nodes, listed.NodeCount), "[n] 1")

	check.Contains(t, m.Sh("nexusd tool hide echo"), "echo", "hidden")
	announced.Await(t, testbed.ToolsChanged)
	check.Equal(t, "a hidden tool exists", b.HasTool("echo") || careful.HasTool("echo"), false)
	check.Contains(t, m.ShFails("nexusd call echo"), "no tool named")
	check.Equal(t, "it is listed as hidden", listedTools(m)["echo"].Hidden, true)
	check.Lacks(t, m.Sh("nexusd tool unhide echo"), "hidden")
	check.Equal(t, "it is back", careful.HasTool("echo"), true)

	check.Contains(t, m.Sh("nexusd tool rename wipe erase"), "erase")
	check.Equal(t, "the new name, for all", b.HasTool("erase"), true)
	check.Equal(t, "the new name, past an exclusion", careful.HasTool("erase"), false)

	check.Contains(t, m.Sh("nexusd tool describe erase 'Ask before you use it.'"), "described")
	check.Contains(t, string(b.ToolDefinitions()["erase"]), "Ask before you use it.")
	check.Lacks(t, b.ListTools(), "Wipes a disk.")
	m.Sh("nexusd tool describe erase ''")
	check.Contains(t, string(b.ToolDefinitions()["erase"]), "Wipes a disk.")

	for command, words := range map[string]string{
		"hide none": `named "none"`, "rename erase echo": "Another tool", "rename erase 'a b'": "letters, digits",
		"rename erase ''": "letters, digits", "rename fleet_call run": "cannot be renamed", "accept echo": "change",
		"describe erase": "TEXT", "preview nobody": "No token or grant",
		"hide ''": "no name or id", "preview ''": "no name or id",
	} {
		check.Contains(t, m.ShFails("nexusd tool "+command), words)
	}
	b.WithToken(testbed.APIToken).Do(http.MethodPatch, "/v1/tools/echo", `{}`).Contains(t, 400, "nothing to change")
	b.WithToken(testbed.APIToken).Do(http.MethodPatch, "/v1/tools/echo", `{"hide":true}`).Contains(t, 400, "hide")
	check.Equal(t, "audited edits", len(b.AuditRecords("action=tool.change")), 5)
	check.Contains(t, m.Sh("nexusd audit --action tool"), "echo (hide)", "wipe (rename to erase)")
}

func TestAToolsRecentCallsAreCountedOnceByWhateverWayAndName(t *testing.T) {
	t.Parallel()
	b, m := brokerWithCommands(t)
	b.NewNode("n", testbed.WithTools(mock.Echo, mock.Renamed(mock.Echo, "wipe", false)))
	reader := b.ScopedToken("reader", authz.ScopeSpec{ReadOnly: true})
	check.Contains(t, reader.Call("wipe", `{"node_id":"n"}`).Body, "UNKNOWN_TOOL")
	reader.Call("echo", `{"node_id":"n"}`).Text(t)
	b.Fleet("fleet_call", `{"tool":"echo","nodes":["n"]}`)
	m.Sh("nexusd tool rename echo repeat")
	b.AtServer("n", "agentlink").Call("echo", `{}`).Text(t)
	b.Call("repeat", `{}`).Text(t)
	m.Sh("nexusd tool rename wipe echo") // which also writes the records that are queued
	// A cluster's counts can be a moment old.
	check.Eventually(t, "4 calls of the tool, 1 of fleet_call, and none of the tool that took its name", func() bool {
		tools := listedTools(m)
		return fmt.Sprint(tools["repeat"].Calls, tools["fleet_call"].Calls, tools["echo"].Calls) == "4 1 0"
	})
}

func TestACredentialsListIsCompactByChoiceAndIsPreviewedExactly(t *testing.T) {
	t.Parallel()
	b, m := brokerWithCommands(t)
	b.NewNode("n", testbed.WithTools(mock.Echo, mock.Renamed(mock.Echo, "wipe", false)))
	brief := b.WithToken(m.NewToken("brief --list compact"))
	previewed := func(credential string, client testbed.Client) {
		t.Helper()
		preview := must.Decode[admin.ToolPreview](b.WithToken(testbed.APIToken).Get("/v1/tools/preview/" + credential).
			Body)
		got := mcp.AsObject(mcp.Raw(client.ListTools())).Object("result").Get("tools")
		check.Equal(t, "the tools of "+credential, string(preview.Tools), string(got))
		check.Equal(t, "their size", preview.Bytes, len(got))
		check.Equal(t, "the instructions", preview.Instructions,
			client.SDKSession("2025-11-25", nil).InitializeResult().Instructions)
	}
	check.Equal(t, "a compact list", brief.ToolNames(), "agentdock_context")
	check.Contains(t, m.Sh("nexusd token list"), "(compact list)")
	check.Contains(t, m.Sh("nexusd tool feature echo"), "featured")
	check.Equal(t, "with a featured tool", brief.ToolNames(), "agentdock_context echo")
	previewed("brief", brief)
	shown := m.Sh("nexusd tool preview brief")
	check.Contains(t, shown, "5 tools", "Instructions: This server", "\necho ")
	check.Lacks(t, shown, "\nwipe ")
	m.Sh("nexusd tool unfeature echo; nexusd token edit brief --read-only")
	check.Equal(t, "after another edit", brief.ToolNames(), "agentdock_context")
	check.Lacks(t, m.Sh("nexusd token edit brief --list full"), "compact")
	check.Equal(t, "a full list", brief.ToolNames(), "agentdock_context echo")
	previewed("brief", brief)
	for _, command := range []string{"create other --list short", "edit brief --list short"} {
		check.Contains(t, m.ShFails("nexusd token "+command), "compact")
	}
	check.Contains(t, m.ShFails("nexusd token create other --list ''"), "--list is empty")

	web, app := b.SignInOwner(), b.NewOAuthClient("app")
	granted := b.WithToken(web.Grant(app).Access)
	check.Contains(t, m.Sh("nexusd grant edit --list compact "+b.Grants()[0].ID), "(compact list)")
	check.Equal(t, "a grant's list", granted.ToolNames(), "agentdock_context")
	previewed(b.Grants()[0].ID, granted)

	m.Sh("nexusd grant revoke " + b.Grants()[0].ID)
	code := web.Consent(app.AuthorizeURL("resource", b.URL+"/nodes/n/agentlink/mcp"), "tools", "wipe")
	atServer := b.WithToken(app.Exchange(code).Access).AtServer("n", "agentlink")
	previewed(b.Grants()[0].ID, atServer)
}

func TestTheOwnerReadsAndAcceptsAToolsChangeByCommand(t *testing.T) {
	t.Parallel()
	b, m := brokerWithCommands(t)
	offer := func(description string, readOnly bool) agentlink.Config {
		tool := mock.Renamed(mock.Echo, "wipe", readOnly)
		tool.Description = description
		return testbed.WithTools(tool)
	}
	n := b.NewNode("n", offer("Wipes.", false))
	reader := b.ScopedToken("reader", authz.ScopeSpec{ReadOnly: true})
	check.Equal(t, "at first", m.Sh("nexusd tool changes; nexusd tool changes --json"), "No tool has changed.\n[]\n")

	n.Restart(offer("Looks.\x1b[2J\r\u009b\u202e\U000e0041", true))
	shown := m.Sh("nexusd tool changes")
	check.Contains(t, shown, "wipe on n", "newly claims", "\n-  \"description\": \"Wipes.\",\n",
		`+  "description": "Looks.\u001b[2J\r\u009b\u202e\udb40\udc41",`, `+    "readOnlyHint": true`)
	check.Lacks(t, shown, "\x1b", "\r", "\u009b", "\u202e")
	check.Contains(t, m.Sh("nexusd tool list"), "changed")
	check.Contains(t, reported(runDoctor(b, check.Timeout), "tools"), "warn: Newly claiming", "wipe", "tool accept")

	advised := regexp.MustCompile(`To accept: (.*)`)
	n.Restart(offer("Looks again.", true))
	m.ShFails(advised.FindStringSubmatch(shown)[1])
	check.Contains(t, m.ShFails("nexusd tool accept wipe --change ''"), "id is empty")
	check.Equal(t, "the reader has it before", reader.HasTool("wipe"), false)
	check.Equal(t, "accepting", m.Sh(advised.FindStringSubmatch(m.Sh("nexusd tool changes"))[1]), "Accepted wipe.\n")
	check.Equal(t, "the reader has it after", reader.HasTool("wipe"), true)

	n.Restart(offer("Looks\x1b[2J\u202e ahead.", true))
	check.Contains(t, m.Sh("nexusd tool preview reader"), "Looks\ufffd[2J ahead. On n.")

	n.Restart(offer("Only looks.", true))
	harmless := reported(runDoctor(b, check.Timeout), "tools")
	check.Contains(t, harmless, "ok: Changed", "wipe")
	check.Lacks(t, harmless, "warn")
	m.Sh("nexusd tool accept wipe")
	check.Contains(t, m.Sh("nexusd tool changes"), "No tool has changed.")
	check.Equal(t, "audited acceptances", len(b.AuditRecords("action=tool.accept")), 2)
}

func TestTheDoctorNamesWhatTheListsLeaveOut(t *testing.T) {
	t.Parallel()
	b, m := brokerWithCommands(t, func(c *broker.Config) { c.Limits.ListedTools = 6 })
	check.Contains(t, reported(runDoctor(b, check.Timeout), "tools"), "ok: No tool is left out")
	b.NewNode("n", testbed.WithServers(
		mock.LegacyServer("git", mock.Definition("log"), mock.Definition("show"), mock.Definition("status"))))
	b.AwaitTools("agentdock_context log show")
	check.Contains(t, m.Sh("nexusd doctor --wait 1m"), "1 tool of git (status)", "--max-listed-tools", "tool feature")
	check.Equal(t, "it is marked", listedTools(m)["status"].LeftOut, true)
	check.Contains(t, m.Sh("nexusd tool preview everything"), "Left out for lack of room: 1 tool of git (status).")

	check.Lacks(t, m.Sh("nexusd tool feature status"), "left out")
	check.Contains(t, reported(runDoctor(b, check.Timeout), "tools"), "warn", "1 tool of git (show)")
	m.Sh("nexusd tool hide show")
	check.Contains(t, reported(runDoctor(b, check.Timeout), "tools"), "ok: No tool is left out")

	long := strings.Repeat("x", 8000)
	m.Sh("nexusd tool feature log; nexusd tool describe log " + long + "; nexusd tool describe status " + long)
	check.Contains(t, reported(runDoctor(b, check.Timeout), "tools"), "warn: The compact list", "of git", "unfeature")
}
