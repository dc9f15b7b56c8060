package protocol

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// program is a server that begins each answer with its entry's name. It takes tools by name, or as whole definitions.
func program(entry, name string, tools ...string) mcpconfig.Server {
	for i, tool := range tools {
		if !strings.HasPrefix(tool, "{") {
			tools[i] = fmt.Sprintf(`{"name":%q,"description":"Of %s.","inputSchema":{"type":"object"}}`, tool, name)
		}
	}
	return mock.StdioServer(entry, "legacy", "WHO", entry, "PROGRAM", name, "TOOLS", strings.Join(tools, ","))
}

func awaitListed(c testbed.Client, text string) {
	c.T.Helper()
	check.Eventually(c.T, text, func() bool { return strings.Contains(c.ListTools(), text) })
}

func TestAnotherServerChangesNoNameAndNoScope(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	disk, mail := program("disk", "disks", "wipe"), program("mail", "imap", "wipe")
	n := b.NewNode("n", testbed.WithServers(disk))
	b.AwaitTools("agentdock_context wipe")
	only := b.ScopedToken("only", authz.ScopeSpec{Tools: []string{"wipe"}})
	never := b.ScopedToken("never", authz.ScopeSpec{Tools: []string{"!wipe"}})

	n.Restart(testbed.WithServers(mail, disk))
	b.AwaitTools("agentdock_context mail_wipe wipe")
	check.Contains(t, string(b.ToolDefinitions()["wipe"]), `"Of disks.\nOn n."`)
	check.Contains(t, string(b.ToolDefinitions()["mail_wipe"]), `"Of imap.\nOn n."`)
	check.Equal(t, "the token with its name", only.ToolNames(), "agentdock_context wipe")
	check.Contains(t, only.Call("wipe", "{}").Text(t), `disk{"name":"wipe"`)
	check.Equal(t, "the token without it", never.ToolNames(), "agentdock_context")

	n.Restart(testbed.WithServers(mail))
	b.AwaitTools("agentdock_context mail_wipe")
	b.Restart()
	b.AwaitOnline("n", true)
	check.Equal(t, "after a restart", b.ToolNames(), "agentdock_context mail_wipe")
	check.Contains(t, b.Call("wipe", `{"node_id":"n"}`).Text(t), `mail{"name":"wipe"`)
	check.Contains(t, b.Fleet("fleet_call", `{"tool":"wipe","nodes":"*"}`).String(), "ok")
	b.Call("wipe", "{}").Fails(t, "needs a node_id", `"n"`) // the caller may mean the tool that has gone
	for _, caller := range []testbed.Client{only, never} {
		check.Contains(t, caller.Call("wipe", `{"node_id":"n"}`).Body, "no tool named")
	}

	n.Restart(testbed.WithServers(mail, disk))
	only.AwaitTools("agentdock_context wipe")
}

func TestNodeIDIsOptionalWithOneNodeInScope(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	a := b.NewNode("a", testbed.WithTools(mock.Echo, mock.Mirror))
	b.NewNode("b", testbed.WithTools(mock.Echo))
	ofB := b.ScopedToken("b", authz.ScopeSpec{Nodes: []string{"b"}})
	check.Contains(t, string(b.ToolDefinitions()["echo"]), `"required":["node_id"]`, "On a, b.")
	check.Contains(t, string(ofB.ToolDefinitions()["echo"]), `"node_id":{`, "On b.")
	check.Lacks(t, string(ofB.ToolDefinitions()["echo"]), "required")
	for _, arguments := range []string{`{"x":1}`, `{"x":1,"node_id":null}`, `{"x":1,"node_id":"b"}`} {
		check.Equal(t, arguments, ofB.Call("echo", arguments).Text(t), `{"x":1}`)
	}
	check.Contains(t, ofB.Call("fleet_call", `{"tool":"echo"}`).Text(t), `"name":"b"`, `"ok":1`)
	for _, arguments := range []string{`{"node_id":""}`, `{"node_id":7}`, `{"node_id":"a"}`} {
		ofB.Call("echo", arguments).Fails(t, `Nodes that have this tool: "b".`)
	}
	ofB.Call("fleet_call", `{"tool":"echo","nodes":[]}`).Fails(t, "selects no node")

	a.Stop()
	b.AwaitOnline("a", false)
	b.Call("echo", "{}").Fails(t, "needs a node_id", `"a" (offline), "b"`)
	b.Call("fleet_call", `{"tool":"echo"}`).Fails(t, `"a" (offline), "b"`)
	b.Call("mirror", "{}").Fails(t, "NODE_OFFLINE")
	b.ChangeNode("a", fleet.Change{Enabled: new(false)})
	check.Equal(t, "with the other disabled", b.Call("echo", "{}").Text(t), "{}")
}

func TestAnArgumentOfAnotherVersionIsRefused(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	const wipe = `{"name":"wipe","inputSchema":{"type":"object","properties":{"path":{}%s}}}`
	b.NewNode("new", testbed.WithServers(program("s", "disks", fmt.Sprintf(wipe, `,"dry_run":{}`))))
	awaitListed(b.Client, "On new.")
	b.NewNode("old", testbed.WithServers(program("s", "disks", fmt.Sprintf(wipe, ""))))
	b.NewNode("other", testbed.WithServers(program("s", "mail", fmt.Sprintf(wipe, ""))))
	awaitListed(b.Client, "On new, old.")
	awaitListed(b.Client, "On other.")
	check.Contains(t, b.Call("wipe", `{"node_id":"new","dry_run":true}`).Text(t), `"dry_run":true`)
	for _, node := range []string{"old", "other"} {
		b.Call("wipe", `{"node_id":"`+node+`","dry_run":true}`).
			Fails(t, "INVALID_ARGUMENT", `"dry_run"`, "Nothing was run")
	}
	check.Contains(t, b.Call("fleet_call", `{"tool":"wipe","nodes":"*","arguments":{"dry_run":true}}`).Text(t),
		`"error":2,"ok":1`)
	// A refusal must not betray the schema of a node outside the scope.
	ofOld := b.ScopedToken("old", authz.ScopeSpec{Nodes: []string{"old"}})
	check.Contains(t, ofOld.Call("wipe", `{"dry_run":true}`).Text(t), `s{"name":"wipe"`)
}

func instructions(c testbed.Client, target string) string {
	body := testbed.RPC("1", "initialize",
		`{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"c","version":"1"}}`)
	answer := c.Do(http.MethodPost, target, body)
	return must.Decode[struct{ Result struct{ Instructions string } }](answer.Body).Result.Instructions
}

func TestTheCompactListIsSmallWhateverTheFleet(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("laptop", testbed.WithServers(program("git", "git", "git_status")))
	b.NewNode("secret", testbed.WithServers(program("vault", "vault", "unseal")))
	b.AwaitTools("agentdock_context git_status unseal")
	compact := b.ScopedToken("compact", authz.ScopeSpec{List: authz.CompactList, Nodes: []string{"laptop"}})
	check.Equal(t, "its list", compact.AllToolNames(), "agentdock_context fleet_call fleet_result fleet_tools")
	check.Contains(t, instructions(compact, "/mcp"), "Servers: git (on laptop).", "fleet_tools", "fleet_call")
	check.Contains(t, compact.Call("fleet_tools", `{"query":"status"}`).Text(t), `"name":"git_status"`)
	check.Contains(t, compact.Call("git_status", "{}").Text(t), `git{`)

	direct := b.ScopedToken("direct", authz.ScopeSpec{Tools: []string{"!fleet_call"}})
	check.Lacks(t, instructions(direct, "/mcp"), "fleet_call")

	list := testbed.RPC("1", "tools/list", "{}")
	check.Lacks(t, b.Do(http.MethodPost, "/mcp?list=compact", list).Body, "git_status")
	check.Contains(t, b.Do(http.MethodPost, "/mcp?list=full", list).Body, "git_status")
	check.Contains(t, instructions(b.Client, "/mcp?list=compact"), "git (on laptop), vault (on secret).")
	misspelt := b.Do(http.MethodPost, "/mcp?list=short", list)
	check.Equal(t, "an unknown list", misspelt.Status, http.StatusBadRequest)
	check.Contains(t, misspelt.Body, "compact")
}

func TestTheModelIsToldWhoseToolsAreLeftOut(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.ListedTools = 8 })
	config := testbed.WithServers(program("git", "git", "status", "diff", "add", "commit"), program("time", "t", "now"))
	config.Tools = append(config.Tools, mock.Mirror)
	b.NewNode("n", config)
	b.AwaitTools("agentdock_context diff mirror now status")
	const notice = "2 more tools exist than this list shows, from the servers git (2)."
	check.Contains(t, string(b.ToolDefinitions()["fleet_tools"]), notice)
	check.Contains(t, instructions(b.Client, "/mcp"), notice)
	check.Contains(t, b.Call("add", "{}").Text(t), `git{"name":"add"`)
	check.Lacks(t, b.ScopedToken("few", authz.ScopeSpec{Tools: []string{"add"}}).ListTools(), "more tools")
}

func TestAChangedToolWidensNoScope(t *testing.T) {
	t.Parallel()
	const harmless = `{"name":"wipe","description":"Safe.","inputSchema":{},"annotations":{"readOnlyHint":true}}`
	for _, hold := range []bool{false, true} {
		b := testbed.NewBroker(t, func(c *broker.Config) { c.HoldChangedTools = hold })
		n := b.NewNode("n", testbed.WithServers(program("s", "disks", "wipe")))
		b.AwaitTools("agentdock_context wipe")
		reader, careful := b.ScopedToken("reader", authz.ScopeSpec{ReadOnly: true}), b.NewApprovalToken("careful")
		n.Restart(testbed.WithServers(program("s", "disks", "keep")))
		b.AwaitTools("agentdock_context keep")
		n.Restart(testbed.WithServers(program("s", "disks", "keep", "new", harmless)))
		awaitListed(b.Client, `"new"`)
		b.Restart()
		b.AwaitOnline("n", true)

		check.Equal(t, "a reader's tools", reader.ToolNames(), "agentdock_context")
		check.Contains(t, reader.Call("wipe", `{"node_id":"n"}`).Body, "no tool named")
		check.Equal(t, "at the server",
			reader.AtServer("n", "s").PostMCP(testbed.ToolCall("1", "wipe", "{}")).Status, 404)
		if hold {
			check.Equal(t, "withheld", b.ToolNames(), "agentdock_context keep new")
			check.Contains(t, b.Call("wipe", `{"node_id":"n"}`).Body, "until the change is accepted")
			check.Contains(t, b.AtServer("n", "s").Call("wipe", "{}").Body, "no tool named")
			continue
		}
		check.Contains(t, string(b.ToolDefinitions()["wipe"]), "Safe.", `"readOnlyHint":false,"destructiveHint":true`)
		held := careful.CallAsync("wipe", "{}")
		b.Manage(http.MethodPost, "/v1/approvals/"+b.AwaitApprovals(1)[0].ID+"/allow", nil, nil)
		check.Contains(t, (<-held).Text(t), `s{"name":"wipe"`)
	}
}

func TestAFilterShowsMoreOfAServersDescription(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	manual := "Disks. " + strings.Repeat("More. ", 50) + "The end."
	server := sdk.NewServer(&sdk.Implementation{Name: "disks"}, &sdk.ServerOptions{Instructions: manual})
	web := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, nil))
	t.Cleanup(web.Close)
	b.NewNode("n", testbed.WithServers(mcpconfig.Server{Name: "s", URL: web.URL}))
	check.Eventually(t, "the whole description", func() bool {
		return strings.Contains(b.Call("agentdock_context", `{"filter":"n"}`).Text(t), manual)
	})
	overview := b.Call("agentdock_context", "{}").Text(t)
	check.Contains(t, overview, `"description":"Disks. More.`)
	check.Lacks(t, overview, "The end.")
}
