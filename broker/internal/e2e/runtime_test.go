package e2e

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
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// onNode makes a request, such as "GET mcp", of the node "n".
func (w *world) onNode(request string, body any) string {
	w.t.Helper()
	var answer json.RawMessage
	method, path, _ := strings.Cut(request, " ")
	w.manage(method, "/v1/nodes/n/"+path, body, &answer)
	return string(answer)
}

func (w *world) refusedOnNode(request string, body any, parts ...string) {
	w.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	contains(w.t, request+": "+fmt.Sprint(w.tryManage(method, "/v1/nodes/n/"+path, body, nil)), parts...)
}

func (w *world) setOnNode(server, key, text string) {
	w.t.Helper()
	w.onNode("PUT mcp/"+server+"/env/"+key, api.Variable{Value: &text})
}

// addLegacy adds a server whose one tool has the server's name.
func (w *world) addLegacy(name string, fromEnv map[string]string) {
	w.t.Helper()
	server := legacy(name, definition(name))
	contains(w.t, w.onNode("POST mcp", mcpconfig.Dynamic{
		Name: name, Command: server.Command, EnvFromEnv: fromEnv, Enabled: new(false),
	}), `"status":"idle"`)
	for key, text := range server.Env {
		w.setOnNode(name, key, text)
	}
	w.onNode("POST mcp/"+name+"/enable", nil)
}

func (w *world) askLegacy(tool, do string) string {
	w.t.Helper()
	return w.call(tool, `{"node_id":"n","do":"`+do+`"}`).text(w.t)
}

func (n *node) restartWith(config agentlink.Config) {
	n.stop()
	n.world.awaitOnline("n", false)
	n.serve(config)
}

func processHasGone(pid string) bool {
	return errors.Is(syscall.Kill(value(strconv.Atoi(pid)), 0), syscall.ESRCH)
}

func TestRuntimeAddedServersKeepTheirOwnVariables(t *testing.T) {
	t.Parallel()
	w, managed := newWorld(t), agentlink.Config{AllowRemoteManage: true}
	n := w.newNode("n", managed)
	w.addLegacy("b", nil)
	w.addLegacy("a", map[string]string{"ALIAS": "HOME"})
	// agentlink's own does not count
	w.refusedOnNode("POST mcp/a/refresh", nil, "SERVER_UNAVAILABLE", "needs the variable HOME")
	contains(t, w.onNode("GET mcp/a/env", nil), `{"key":"HOME","configured":false}`,
		`{"key":"TOOLS","configured":true}`)
	w.setOnNode("a", "HOME", "hunter2")
	w.awaitNames("agentdock_context a b")
	contains(t, w.askLegacy("a", "env"), "ALIAS=hunter2")
	lacks(t, w.askLegacy("b", "env"), "hunter2")

	pid := w.askLegacy("a", "pid")
	w.setOnNode("a", "HOME", "hunter2")
	contains(t, w.onNode("POST mcp/a/refresh", nil), `"tool_count":1`, definition("a"))
	equal(t, "the process after no change", w.askLegacy("a", "pid"), pid)
	w.setOnNode("a", "EXTRA", "hunter3")
	equal(t, "the old process has gone", processHasGone(pid), true)
	contains(t, w.askLegacy("a", "env"), "EXTRA=hunter3")
	contains(t, w.onNode("DELETE mcp/a/env/EXTRA", nil), `"removed":true`)
	contains(t, w.onNode("DELETE mcp/a/env/EXTRA", nil), `"removed":false`)
	lacks(t, w.askLegacy("a", "env"), "hunter3")

	holders := func() (count int) {
		for _, file := range value(filepath.Glob(filepath.Join(n.config.StateDir, "servers", "*"))) {
			equal(t, "mode", value(os.Stat(file)).Mode().Perm(), 0o600)
			count += strings.Count(string(value(os.ReadFile(file))), "hunter")
		}
		return count
	}
	equal(t, "values on disk", holders(), 1)
	records := encode(w.audited("limit=1000"))
	contains(t, records, `"node.mcp.add"`, `"node.mcp.env_set"`, `"subject":"a EXTRA"`, `"node.mcp.env_unset"`)
	lacks(t, records, value(os.Executable()))
	lacks(t, records+w.log.String()+n.log.String()+w.onNode("GET mcp", nil)+w.onNode("GET mcp/a",
		nil)+w.onNode("GET mcp/a/env", nil), "hunter")

	w.onNode("POST mcp/b/disable", nil)
	equal(t, "the tools at once", w.names(), "agentdock_context a")
	n.restartWith(agentlink.Config{})
	w.awaitNames("agentdock_context")
	contains(t, w.onNode("GET mcp/a", nil), "--allow-remote-manage")
	w.refusedOnNode("POST mcp/b/enable", nil, "FORBIDDEN", "--allow-remote-manage")
	w.refusedOnNode("POST mcp/a/refresh", nil, "FORBIDDEN", "--allow-remote-manage")

	n.restartWith(agentlink.Config{
		AllowRemoteManage: true, Servers: []mcpconfig.Server{legacy("a", definition("mine"))},
	})
	w.awaitNames("agentdock_context mine")
	lacks(t, w.askLegacy("mine", "env"), "hunter2")

	n.restartWith(managed)
	w.awaitNames("agentdock_context a")
	contains(t, w.askLegacy("a", "env"), "ALIAS=hunter2")
	pid = w.askLegacy("a", "pid")
	contains(t, w.onNode("DELETE mcp/a", nil), `"removed":true`)
	equal(t, "the removed process has gone", processHasGone(pid), true)
	equal(t, "values on disk", holders(), 0)
	equal(t, "the tools at once", w.names(), "agentdock_context")
}

func TestRuntimeLeavesTheUsersOwnServersToTheUser(t *testing.T) {
	t.Parallel()
	w, own, remote := newWorld(t), legacy("own", definition("own")), newHTTPServer(t, nil).config
	own.Args, own.Env["KEY"] = []string{"in-the-args"}, "in-the-env"
	config := attaching(own, remote)
	n := w.newNode("n", config)
	shown := w.onNode("GET mcp", nil) + w.onNode("GET mcp/own", nil) + w.onNode("GET mcp/s",
		nil) + w.onNode("GET mcp/own/env", nil)
	contains(t, shown, `"count":2`, `"transport":"streamable_http"`, `"url":"http://127.0.0.1:`,
		`{"key":"KEY","configured":true}`)
	lacks(t, shown, "in-the-", "the-servers-own")

	w.refusedOnNode("POST mcp", mcpconfig.Dynamic{Name: "x", Command: "true"}, "FORBIDDEN", "--allow-remote-manage")
	w.refusedOnNode("PUT mcp/own/env/KEY", api.Variable{Value: new("x")}, "FORBIDDEN", "--allow-remote-manage")
	w.refusedOnNode("DELETE mcp/own/env/KEY", nil, "FORBIDDEN", "--allow-remote-manage")
	w.refusedOnNode("DELETE mcp/own", nil, "CONFLICT", "Disable it instead")
	equal(t, "the refusal's record", w.audited("action=node.mcp.add")[0].Outcome, "FORBIDDEN")
	w.onNode("POST mcp/s/disable", nil)
	w.refusedOnNode("POST mcp/s/refresh", nil, "CONFLICT", "disabled")

	config.AllowRemoteManage = true
	n.restartWith(config)
	w.awaitNames("agentdock_context own")
	w.refusedOnNode("DELETE mcp/own/env/KEY", nil, "CONFLICT", "never rewrites")
	w.refusedOnNode("PUT mcp/s/env/KEY", api.Variable{Value: new("x")}, "CONFLICT", "takes no variables")
	w.setOnNode("own", "KEY", "from-the-broker")
	contains(t, w.askLegacy("own", "env"), "KEY=from-the-broker")

	n.restartWith(attaching(own, remote))
	contains(t, w.askLegacy("own", "env"), "KEY=in-the-env")
	contains(t, w.onNode("POST mcp/s/enable", nil), `"enabled":true`)
	eventually(t, "the enabled server's tools", func() bool { return strings.Contains(w.names(), "whoami") })
}

func TestRuntimeTellsACallThatItsServerWasStopped(t *testing.T) {
	t.Parallel()
	for name, opts := range map[string]*sdk.StreamableHTTPOptions{
		"stdio": nil, "HTTP": {Stateless: true, PropagateRequestCancellation: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w, server := newWorld(t), child("s", "sdk")
			if opts != nil {
				server = newHTTPServer(t, opts).config
			}
			w.newNode("n", attaching(server))
			w.awaitNames(sdkTools)
			call := w.callAsync("hang", `{"node_id":"n"}`)
			w.awaitHangs(1, 0)
			w.onNode("POST mcp/s/disable", nil)
			receive(t, call).fails(t, "OUTCOME_UNKNOWN", "owner stopped", "may have run")
			w.awaitNames("agentdock_context")
		})
	}
}

func TestRuntimeFillsHeadersAndLimitsCalls(t *testing.T) {
	t.Parallel()
	w, server := newWorld(t), newHTTPServer(t,
		&sdk.StreamableHTTPOptions{Stateless: true, PropagateRequestCancellation: true})
	w.newNode("n", agentlink.Config{AllowRemoteManage: true})
	w.onNode("POST mcp", mcpconfig.Dynamic{
		Name: "s", URL: server.config.URL, HeaderEnv: map[string]string{"Authorization": "AUTH"}, TimeoutMS: 50,
	})
	w.setOnNode("s", "AUTH", "Bearer the-servers-own")
	w.awaitNames(sdkTools)
	w.call("hang", `{"node_id":"n"}`).fails(t, "OUTCOME_UNKNOWN", "timeout_ms")
	lacks(t, w.onNode("GET mcp/s", nil)+encode(w.audited("")), "in-the-url", "the-servers-own")
}

func TestRuntimeRefusalsNameTheirCause(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.newNode("n", agentlink.Config{AllowRemoteManage: true})
	for _, request := range []string{
		"GET tasks?status=active&limit=5", "GET tasks/t", "DELETE tasks/t", "GET skills", "GET skills/s?skill_ref=a/b",
		"GET skills/s/files", "GET skills/s/files/a/b%20c",
	} {
		w.refusedOnNode(request, nil, "NOT_FOUND", "no tasks or Skills")
	}
	for _, request := range []string{
		"GET tasks/..%2Fmcp", "DELETE tasks/%2E%2E", "GET skills/s%2Ffiles", "GET skills/s/files/a%2F..%2Fb",
		"GET skills/s/files/", "GET mcp/%252e%252e", "GET mcp/a%5Cb", "POST mcp/a%0A/enable",
	} {
		w.refusedOnNode(request, nil, "INVALID_ARGUMENT", "A name or id")
	}
	w.refusedOnNode("GET tasks?status=done", nil, "INVALID_ARGUMENT", "status must")
	w.refusedOnNode("GET tasks?limit=201", nil, "INVALID_ARGUMENT", "limit must")
	w.refusedOnNode("GET mcp/none", nil, "NOT_FOUND", `no MCP server "none"`)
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
		w.refusedOnNode("POST mcp", json.RawMessage(body), cause)
	}
	server := mcpconfig.Dynamic{Name: "x", Command: "c", Enabled: new(false)}
	w.onNode("POST mcp", server)
	w.refusedOnNode("POST mcp", server, "CONFLICT", "already has")
	w.refusedOnNode("POST mcp/x/authorize", nil, "OAuth")
	w.refusedOnNode("PUT mcp/x/env/A", nil, "INVALID_ARGUMENT", `"value"`)
	w.refusedOnNode("PUT mcp/x/env/A=b", api.Variable{Value: new("")}, "variable's name")
	w.refusedOnNode("PUT mcp/x/env/A", api.Variable{Value: new("\x00")}, "NUL")
	w.refusedOnNode("PUT mcp/x/env/A", api.Variable{Value: new(strings.Repeat("x", 64<<10))}, "REQUEST_TOO_LARGE")
	equal(t, "with an MCP token", w.get("/v1/nodes/n/mcp").status, http.StatusUnauthorized)

	n.stop()
	w.awaitOnline("n", false)
	w.refusedOnNode("GET mcp", nil, "NODE_OFFLINE", "Nothing was sent")
	w.change("n", fleet.Change{Enabled: new(false)})
	w.refusedOnNode("GET mcp", nil, "NODE_DISABLED")

	must(os.WriteFile(value(filepath.Glob(filepath.Join(n.config.StateDir, "servers", "*")))[0], []byte("{"), 0o600))
	contains(t, fmt.Sprint(agentlink.Run(t.Context(), n.config)), "is damaged")
}

func TestRuntimeByTheCommands(t *testing.T) {
	t.Parallel()
	m := newMachine(t, "NEXUS_SELF_SIGNED=true")
	broker, _ := m.serve("--listen 127.0.0.1:0")
	m.pair("n")
	contains(t, m.refused("nexusd mcp list n"), "NODE_OFFLINE")
	node := m.start("agentlink run --allow-remote-manage")
	m.awaitOnline()
	equal(t, "an empty list", m.sh("nexusd mcp list n --json"), "[]\n")
	for _, command := range []string{
		"task list n --status active", "task inspect n t", "task delete n t", "skill list n",
		"skill inspect n s --skill-ref r", "skill files n s", "skill file n s a/b",
	} {
		contains(t, m.refused("nexusd "+command), "no tasks or Skills")
	}
	contains(t, m.refused("nexusd skill file n s ../../mcp"), "A name or id")
	contains(t, m.refused("nexusd mcp add n s"), "either --url")

	m.sh(`nexusd mcp add n s --description "$(printf 'a\033[2Jb\302\233c\342\200\256d')" -- ` + serverCommand())
	shown := m.sh("nexusd mcp inspect n s") + m.sh("nexusd mcp inspect n s --json")
	contains(t, shown, "a\uFFFD[2Jb\uFFFDc", `\u009bc\u202ed`, "stdio")
	lacks(t, shown, "\x1b", "\u009b")
	refusal := m.refused("nexusd mcp env set n s WHO=hunter2")
	contains(t, refusal, "standard input")
	lacks(t, refusal, "hunter2")
	contains(t, m.refused("nexusd mcp env set n s WHO"), "holds no value")
	m.sh("echo hunter2 | nexusd mcp env set n s WHO")
	contains(t, m.sh("nexusd mcp env list n s"), "WHO   set")
	eventually(t, "the server's tools", func() bool {
		return strings.Contains(m.sh("nexusd node list --json"), "whoami")
	})
	contains(t, m.sh(`nexusd call whoami '{"node_id":"n"}'`), "hunter2 ")
	contains(t, m.sh("nexusd mcp refresh n s"), "ready")
	contains(t, m.sh("nexusd mcp disable n s"), "disabled")
	contains(t, m.sh("nexusd mcp env unset n s WHO"), "Unset WHO")
	contains(t, m.sh("nexusd mcp enable n s --json"), `"enabled": true`)
	contains(t, m.sh("nexusd mcp remove n s"), "Removed")

	broker.end(syscall.SIGKILL)
	m.serve("--listen 127.0.0.1:0")
	records := m.sh("nexusd audit --json")
	contains(t, records, "node.mcp.remove")
	equal(t, "agentlink's exit", node.end(syscall.SIGTERM), 0)
	lacks(t, records+broker.output.String()+node.output.String(), "hunter2")
}
