package servers

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func refusedOnNode(b *testbed.Broker, request string, body any, parts ...string) {
	b.T.Helper()
	method, path, _ := strings.Cut(request, " ")
	check.Contains(b.T, request+": "+fmt.Sprint(b.TryManage(method, "/v1/nodes/n/"+path, body, nil)), parts...)
}

func setOnNode(b *testbed.Broker, server, key, text string) {
	b.T.Helper()
	b.ManageNode("PUT mcp/"+server+"/env/"+key, api.Variable{Value: &text})
}

// addLegacy adds a server whose one tool has the server's name.
func addLegacy(b *testbed.Broker, name string, fromEnv map[string]string) {
	b.T.Helper()
	server := mock.LegacyServer(name, mock.Definition(name))
	check.Contains(b.T, b.ManageNode("POST mcp", mcpconfig.Dynamic{
		Name: name, Command: server.Command, EnvFromEnv: fromEnv, Enabled: new(false),
	}), `"status":"idle"`)
	for key, text := range server.Env {
		setOnNode(b, name, key, text)
	}
	b.ManageNode("POST mcp/"+name+"/enable", nil)
}

func askLegacy(b *testbed.Broker, tool, do string) string {
	b.T.Helper()
	return b.Call(tool, `{"node_id":"n","do":"`+do+`"}`).Text(b.T)
}

func processHasGone(pid string) bool {
	return errors.Is(syscall.Kill(must.Get(strconv.Atoi(pid)), 0), syscall.ESRCH)
}

func TestRuntimeAddedServersKeepTheirOwnVariables(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	managed := agentlink.Config{AllowRemoteManage: true}
	n := b.NewNode("n", managed)
	addLegacy(b, "b", nil)
	addLegacy(b, "a", map[string]string{"ALIAS": "HOME"})
	// agentlink's own does not count
	refusedOnNode(b, "POST mcp/a/refresh", nil, "SERVER_UNAVAILABLE", "needs the variable HOME")
	check.Contains(t, b.ManageNode("GET mcp/a/env", nil), `{"key":"HOME","configured":false}`,
		`{"key":"TOOLS","configured":true}`)
	setOnNode(b, "a", "HOME", "hunter2")
	b.AwaitTools("agentdock_context a b")
	check.Contains(t, askLegacy(b, "a", "env"), "ALIAS=hunter2")
	check.Lacks(t, askLegacy(b, "b", "env"), "hunter2")

	pid := askLegacy(b, "a", "pid")
	setOnNode(b, "a", "HOME", "hunter2")
	check.Contains(t, b.ManageNode("POST mcp/a/refresh", nil), `"tool_count":1`, mock.Definition("a"))
	check.Equal(t, "the process after no change", askLegacy(b, "a", "pid"), pid)
	setOnNode(b, "a", "EXTRA", "hunter3")
	check.Equal(t, "the old process has gone", processHasGone(pid), true)
	check.Contains(t, askLegacy(b, "a", "env"), "EXTRA=hunter3")
	check.Contains(t, b.ManageNode("DELETE mcp/a/env/EXTRA", nil), `"removed":true`)
	check.Contains(t, b.ManageNode("DELETE mcp/a/env/EXTRA", nil), `"removed":false`)
	check.Lacks(t, askLegacy(b, "a", "env"), "hunter3")

	holders := func() (count int) {
		for _, file := range must.Get(filepath.Glob(filepath.Join(n.Config.StateDir, "servers", "*"))) {
			check.Equal(t, "mode", must.Get(os.Stat(file)).Mode().Perm(), 0o600)
			count += strings.Count(string(must.Get(os.ReadFile(file))), "hunter")
		}
		return count
	}
	check.Equal(t, "values on disk", holders(), 1)
	records := must.Encode(b.AuditRecords("limit=1000"))
	check.Contains(t, records, `"node.mcp.add"`, `"node.mcp.env_set"`, `"subject":"a EXTRA"`, `"node.mcp.env_unset"`)
	check.Lacks(t, records, must.Get(os.Executable()))
	check.Lacks(t, records+b.Log.String()+n.Log.String()+
		b.ManageNode("GET mcp", nil)+b.ManageNode("GET mcp/a", nil)+b.ManageNode("GET mcp/a/env", nil), "hunter")

	b.ManageNode("POST mcp/b/disable", nil)
	check.Equal(t, "the tools at once", b.ToolNames(), "agentdock_context a")
	n.Restart(agentlink.Config{})
	b.AwaitTools("agentdock_context")
	check.Contains(t, b.ManageNode("GET mcp/a", nil), "--allow-remote-manage")
	refusedOnNode(b, "POST mcp/b/enable", nil, "FORBIDDEN", "--allow-remote-manage")
	refusedOnNode(b, "POST mcp/a/refresh", nil, "FORBIDDEN", "--allow-remote-manage")

	n.Restart(agentlink.Config{
		AllowRemoteManage: true, Servers: []mcpconfig.Server{mock.LegacyServer("a", mock.Definition("mine"))},
	})
	b.AwaitTools("agentdock_context mine")
	check.Lacks(t, askLegacy(b, "mine", "env"), "hunter2")

	n.Restart(managed)
	b.AwaitTools("agentdock_context a")
	check.Contains(t, askLegacy(b, "a", "env"), "ALIAS=hunter2")
	pid = askLegacy(b, "a", "pid")
	check.Contains(t, b.ManageNode("DELETE mcp/a", nil), `"removed":true`)
	check.Equal(t, "the removed process has gone", processHasGone(pid), true)
	check.Equal(t, "values on disk", holders(), 0)
	check.Equal(t, "the tools at once", b.ToolNames(), "agentdock_context")
}

func TestRuntimeLeavesTheUsersOwnServersToTheUser(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	own := mock.LegacyServer("own", mock.Definition("own"))
	remote := mock.NewHTTPServer(t, nil).Config
	own.Args = []string{"in-the-args"}
	own.Env["KEY"] = "in-the-env"
	config := testbed.WithServers(own, remote)
	n := b.NewNode("n", config)
	shown := b.ManageNode("GET mcp", nil) +
		b.ManageNode("GET mcp/own", nil) + b.ManageNode("GET mcp/s", nil) + b.ManageNode("GET mcp/own/env", nil)
	check.Contains(t, shown, `"count":2`, `"transport":"streamable_http"`, `"url":"http://127.0.0.1:`,
		`{"key":"KEY","configured":true}`)
	check.Lacks(t, shown, "in-the-", "the-servers-own")

	refusedOnNode(b, "POST mcp", mcpconfig.Dynamic{Name: "x", Command: "true"}, "FORBIDDEN", "--allow-remote-manage")
	refusedOnNode(b, "PUT mcp/own/env/KEY", api.Variable{Value: new("x")}, "FORBIDDEN", "--allow-remote-manage")
	refusedOnNode(b, "DELETE mcp/own/env/KEY", nil, "FORBIDDEN", "--allow-remote-manage")
	refusedOnNode(b, "DELETE mcp/own", nil, "CONFLICT", "Disable it instead")
	check.Equal(t, "the refusal's record", b.AuditRecords("action=node.mcp.add")[0].Outcome, "FORBIDDEN")
	b.ManageNode("POST mcp/s/disable", nil)
	refusedOnNode(b, "POST mcp/s/refresh", nil, "CONFLICT", "disabled")

	config.AllowRemoteManage = true
	n.Restart(config)
	b.AwaitTools("agentdock_context own")
	refusedOnNode(b, "DELETE mcp/own/env/KEY", nil, "CONFLICT", "never rewrites")
	refusedOnNode(b, "PUT mcp/s/env/KEY", api.Variable{Value: new("x")}, "CONFLICT", "takes no variables")
	setOnNode(b, "own", "KEY", "from-the-broker")
	check.Contains(t, askLegacy(b, "own", "env"), "KEY=from-the-broker")

	n.Restart(testbed.WithServers(own, remote))
	check.Contains(t, askLegacy(b, "own", "env"), "KEY=in-the-env")
	check.Contains(t, b.ManageNode("POST mcp/s/enable", nil), `"enabled":true`)
	check.Eventually(t, "the enabled server's tools", func() bool { return strings.Contains(b.ToolNames(), "whoami") })
}

func TestRuntimeTellsACallThatItsServerWasStopped(t *testing.T) {
	t.Parallel()
	for name, opts := range map[string]*sdk.StreamableHTTPOptions{
		"stdio": nil, "HTTP": {Stateless: true, PropagateRequestCancellation: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := testbed.NewBroker(t)
			server := mock.StdioServer("s", "sdk")
			if opts != nil {
				server = mock.NewHTTPServer(t, opts).Config
			}
			b.NewNode("n", testbed.WithServers(server))
			b.AwaitTools(mock.SDKTools)
			call := b.CallAsync("hang", `{"node_id":"n"}`)
			b.AwaitHangs(1, 0)
			b.ManageNode("POST mcp/s/disable", nil)
			check.Receive(t, call).Fails(t, "OUTCOME_UNKNOWN", "Someone stopped", "may have run")
			b.AwaitTools("agentdock_context")
		})
	}
}

func TestRuntimeFillsHeadersAndLimitsCalls(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	server := mock.NewHTTPServer(t, &sdk.StreamableHTTPOptions{Stateless: true, PropagateRequestCancellation: true})
	b.NewNode("n", agentlink.Config{AllowRemoteManage: true})
	b.ManageNode("POST mcp", mcpconfig.Dynamic{
		Name: "s", URL: server.Config.URL, HeaderEnv: map[string]string{"Authorization": "AUTH"}, TimeoutMS: 50,
	})
	setOnNode(b, "s", "AUTH", "Bearer the-servers-own")
	b.AwaitTools(mock.SDKTools)
	b.Call("hang", `{"node_id":"n"}`).Fails(t, "OUTCOME_UNKNOWN", "timeout_ms")
	check.Lacks(t, b.ManageNode("GET mcp/s", nil)+must.Encode(b.AuditRecords("")), "in-the-url", "the-servers-own")
}

func TestRuntimeRefusalsNameTheirCause(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewNode("n", agentlink.Config{AllowRemoteManage: true})
	for _, request := range []string{
		"GET tasks?status=active&limit=5", "GET tasks/t", "DELETE tasks/t", "GET skills", "GET skills/s?skill_ref=a/b",
		"GET skills/s/files", "GET skills/s/files/a/b%20c",
	} {
		refusedOnNode(b, request, nil, "NOT_FOUND", "no tasks or Skills")
	}
	for _, request := range []string{
		"GET tasks/..%2Fmcp", "DELETE tasks/%2E%2E", "GET skills/s%2Ffiles", "GET skills/s/files/a%2F..%2Fb",
		"GET skills/s/files/", "GET mcp/%252e%252e", "GET mcp/a%5Cb", "POST mcp/a%0A/enable",
		"GET mcp/..%2Fstatus", "POST mcp/a%2F%2Fb/enable",
	} {
		refusedOnNode(b, request, nil, "INVALID_ARGUMENT", "A name or id")
	}
	refusedOnNode(b, "GET tasks?status=done", nil, "INVALID_ARGUMENT", "status must")
	refusedOnNode(b, "GET tasks?limit=201", nil, "INVALID_ARGUMENT", "limit must")
	refusedOnNode(b, "GET mcp/none", nil, "NOT_FOUND", `no MCP server "none"`)
	for body, cause := range map[string]string{
		`{"name":"x"}`:                                       `either a "command" or a "url"`,
		`{"name":"x y","command":"c"}`:                       "A server's name",
		`{"name":"agentlink","command":"c"}`:                 "CONFLICT",
		`{"name":"x","url":"ftp://127.0.0.1"}`:               "must start with http",
		`{"name":"x","command":"c","transport":"smoke"}`:     `"transport" must`,
		`{"name":"x","command":"c","cwd":"here"}`:            "absolute",
		`{"name":"x","command":"c","timeout_ms":-1}`:         `"timeout_ms" must`,
		`{"name":"x","command":"c","header_env":{"A":"B"}}`:  `needs a "url"`,
		`{"name":"x","command":"c","env_from_env":{"A":""}}`: "variable's name",
		`{"name":"x","command":"c","action":"remove"}`:       `unknown field "action"`,
	} {
		refusedOnNode(b, "POST mcp", json.RawMessage(body), cause)
	}
	server := mcpconfig.Dynamic{Name: "x", Command: "c", Enabled: new(false)}
	b.ManageNode("POST mcp", server)
	refusedOnNode(b, "POST mcp", server, "CONFLICT", "already has")
	refusedOnNode(b, "POST mcp/x/authorize", nil, "CONFLICT", "disabled")
	refusedOnNode(b, "POST mcp/x/deauthorize", nil, "INVALID_ARGUMENT", "no URL")
	refusedOnNode(b, "GET mcp/y/logs", nil, "NOT_FOUND")
	refusedOnNode(b, "PUT mcp/x/env/A", nil, "INVALID_ARGUMENT", `"value"`)
	refusedOnNode(b, "PUT mcp/x/env/A=b", api.Variable{Value: new("")}, "variable's name")
	refusedOnNode(b, "PUT mcp/x/env/A", api.Variable{Value: new("\x00")}, "NUL")
	refusedOnNode(b, "PUT mcp/x/env/A", api.Variable{Value: new(strings.Repeat("x", 64<<10))}, "REQUEST_TOO_LARGE")
	check.Equal(t, "with an MCP token", b.Get("/v1/nodes/n/mcp").Status, http.StatusUnauthorized)

	n.Stop()
	b.AwaitOnline("n", false)
	refusedOnNode(b, "GET mcp", nil, "NODE_OFFLINE", "Nothing was sent")
	b.ChangeNode("n", fleet.Change{Enabled: new(false)})
	refusedOnNode(b, "GET mcp", nil, "NODE_DISABLED")

	must.Do(os.WriteFile(must.Get(filepath.Glob(filepath.Join(n.Config.StateDir, "servers", "*")))[0],
		[]byte("{"), 0o600))
	check.Contains(t, fmt.Sprint(agentlink.Run(t.Context(), n.Config)), "is damaged")
}

func TestRuntimeByTheCommands(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t, "NEXUS_SELF_SIGNED=true")
	broker, _ := m.Serve("--listen 127.0.0.1:0")
	m.Pair("n")
	check.Contains(t, m.ShFails("nexusd mcp list n"), "NODE_OFFLINE")
	node := m.Start("agentlink run --allow-remote-manage")
	m.AwaitOnline()
	check.Equal(t, "an empty list", m.Sh("nexusd mcp list n --json"), "[]\n")
	for _, command := range []string{
		"task list n --status active", "task inspect n t", "task delete n t", "skill list n",
		"skill inspect n s --skill-ref r", "skill files n s", "skill file n s a/b",
	} {
		check.Contains(t, m.ShFails("nexusd "+command), "no tasks or Skills")
	}
	check.Contains(t, m.ShFails("nexusd skill file n s ../../mcp"), "A name or id")
	check.Contains(t, m.ShFails("nexusd mcp add n s"), "either --url")

	m.Sh(`nexusd mcp add n s --description "$(printf 'a\033[2Jb\302\233c\342\200\256d')" -- ` + mock.ServerCommand())
	shown := m.Sh("nexusd mcp inspect n s") + m.Sh("nexusd mcp inspect n s --json")
	check.Contains(t, shown, "a\uFFFD[2Jb\uFFFDc", `\u009bc\u202ed`, "stdio")
	check.Lacks(t, shown, "\x1b", "\u009b")
	refusal := m.ShFails("nexusd mcp env set n s WHO=hunter2")
	check.Contains(t, refusal, "standard input")
	check.Lacks(t, refusal, "hunter2")
	check.Contains(t, m.ShFails("nexusd mcp env set n s WHO"), "holds no value")
	m.Sh("echo hunter2 | nexusd mcp env set n s WHO")
	check.Contains(t, m.Sh("nexusd mcp env list n s"), "WHO   set")
	check.Eventually(t, "the server's tools", func() bool {
		return strings.Contains(m.Sh("nexusd node list --json"), "whoami")
	})
	check.Contains(t, m.Sh(`nexusd call whoami '{"node_id":"n"}'`), "hunter2 ")
	check.Contains(t, m.Sh("nexusd mcp refresh n s"), "ready")
	check.Contains(t, m.Sh("nexusd mcp disable n s"), "disabled")
	check.Contains(t, m.Sh("nexusd mcp env unset n s WHO"), "Unset WHO")
	check.Contains(t, m.Sh("nexusd mcp enable n s --json"), `"enabled": true`)
	check.Contains(t, m.Sh("nexusd mcp remove n s"), "Removed")

	broker.Stop(syscall.SIGKILL)
	m.Serve("--listen 127.0.0.1:0")
	records := m.Sh("nexusd audit --json")
	check.Contains(t, records, "node.mcp.remove")
	check.Equal(t, "agentlink's exit", node.Stop(syscall.SIGTERM), 0)
	check.Lacks(t, records+broker.Output.String()+node.Output.String(), "hunter2")
}
