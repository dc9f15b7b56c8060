package servers

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestServersOfEveryKindAreAttached(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		http    *sdk.StreamableHTTPOptions
		version string
	}{
		"modern stdio": {nil, "2026-07-28"},
		"modern HTTP":  {&sdk.StreamableHTTPOptions{Stateless: true, PropagateRequestCancellation: true}, "2026-07-28"},
		"legacy HTTP":  {&sdk.StreamableHTTPOptions{}, "2025-11-25"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := testbed.NewBroker(t)
			server := mock.StdioServer("s", "sdk", "WHO", "me")
			if c.http != nil {
				server = mock.NewHTTPServer(t, c.http).Config
			}
			b.NewNode("n", testbed.WithServers(server))
			b.AwaitTools(mock.SDKTools) // three pages
			check.Lacks(t, b.ListTools(), "x-mcp-header")
			check.Equal(t, "call", b.Call("whoami", `{"node_id":"n","region":"Zürich "}`).Text(t),
				"me "+c.version+` {"region":"Zürich "}`)
			check.Lacks(t, b.Call("whoami", `{"node_id":"n"}`).Body, "resultType", "serverInfo")

			streamed := b.PostMCP(testbed.RPC("1", "tools/call",
				`{"name":"count","arguments":{"node_id":"n"},"_meta":{"progressToken":"p"}}`), "Accept",
				"text/event-stream")
			check.Equal(t, "progress", strings.Count(streamed.Body, `"progressToken":"p"`), 3)

			ctx, cancel := context.WithCancel(t.Context())
			done := testbed.Async(func() testbed.Response { return b.CallModern(ctx, "hang", `{"node_id":"n"}`) })
			b.AwaitHangs(1, 0)
			cancel()
			check.Receive(t, done)
			b.AwaitHangs(1, 1)

			b.Call("grow", `{"node_id":"n"}`).Text(t)
			b.AwaitTools("agentdock_context count grow grown hang hangs whoami")
		})
	}
}

func TestAnHTTPServerThatRestartedIsInitializedAgain(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	server := mock.NewHTTPServer(t, &sdk.StreamableHTTPOptions{JSONResponse: true})
	locked := server.Config
	locked.Name = "locked"
	locked.Headers = nil
	n := b.NewNode("n", testbed.WithServers(server.Config, locked))
	b.AwaitTools(mock.SDKTools)
	server.Restart()
	check.Contains(t, b.Call("whoami", `{"node_id":"n"}`).Text(t), "me+ ")
	b.Call("whoami", `{"node_id":"n","region":"`+strings.Repeat("x", 5<<20)+`"}`).Fails(t, "REQUEST_TOO_LARGE",
		"did not run")
	n.Log.Await(t, "HTTP 401 Unauthorized; sign in with")
	check.Lacks(t, n.Log.String()+must.Encode(b.NodeInfo("n")), "in-the-url", "the-servers-own")
}

func TestAnHTTPServerThatWentAwayIsFoundAgain(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	address := fmt.Sprint("127.0.0.1:", testbed.FreePort())
	start := func(who string) *httptest.Server {
		mcpServer := mock.NewSDKServer(who)
		server := &httptest.Server{Listener: must.Get(net.Listen("tcp", address)), Config: &http.Server{
			Handler: sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server {
				return mcpServer
			}, &sdk.StreamableHTTPOptions{Stateless: true}),
		}}
		server.Start()
		t.Cleanup(func() {
			server.CloseClientConnections()
			server.Close()
		})
		return server
	}
	first := start("first")
	b.NewNode("n", testbed.WithServers(mcpconfig.Server{Name: "s", URL: "http://" + address}))
	b.AwaitTools(mock.SDKTools)
	check.Contains(t, b.Call("whoami", `{"node_id":"n"}`).Text(t), "first")

	must.Do(first.Listener.Close())
	first.CloseClientConnections()
	check.Eventually(t, "the node to notice", func() bool { return b.NodeInfo("n").Servers[0].Status == "error" })
	b.Call("whoami", `{"node_id":"n"}`).Fails(t, "SERVER_UNAVAILABLE", "connection refused", "did not run")
	start("second")
	check.Contains(t, b.Call("whoami", `{"node_id":"n"}`).Text(t), "second")
}

func TestALegacyStreamThatClosesEarlyIsResumed(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	var callID atomic.Value
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		if r.Header.Get("Last-Event-Id") == "e1" {
			fmt.Fprintf(w, "data: {\"jsonrpc\":\"2.0\",\"id\":%v,\r\ndata: "+
				"\"result\":{\"content\":[{\"text\":\"resumed\"}]}}\r\n\r\n", callID.Load())
			return
		}
		var m struct {
			ID     int
			Method string
		}
		_ = json.NewDecoder(r.Body).Decode(&m)
		results := map[string]string{
			"initialize": `{"protocolVersion":"2025-11-25"}`, "tools/list": `{"tools":[` + mock.Definition("t") + `]}`,
		}
		switch {
		case m.Method == "tools/call":
			callID.Store(m.ID)
			fmt.Fprint(w, ": a comment\nid: e1\nretry: 1\ndata:\n\n")
		case results[m.Method] != "":
			fmt.Fprintf(w, "data: {\"jsonrpc\":\"2.0\",\"id\":%d,\"result\":%s}\n\n", m.ID, results[m.Method])
		default:
			w.WriteHeader(http.StatusMethodNotAllowed)
		}
	}))
	t.Cleanup(server.Close)
	b.NewNode("n", testbed.WithServers(mcpconfig.Server{Name: "s", URL: server.URL}))
	b.AwaitTools("agentdock_context t")
	check.Equal(t, "answer", b.Call("t", `{"node_id":"n"}`).Text(t), "resumed")
}

func TestLegacyServersThatDislikeTheProbeAreAttached(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithServers(mock.StdioServer("a", "silent", "TOOLS", mock.Definition("silent")),
		mock.StdioServer("b", "strict", "TOOLS", mock.Definition("strict"))))
	b.AwaitTools("agentdock_context silent strict")
	for _, tool := range []string{"silent", "strict"} {
		check.Contains(t, b.Call(tool, `{"node_id":"n"}`).Text(t), tool)
	}
	check.Equal(t, "set aside", must.Encode(b.NodeInfo("n").Rejected), "[]")
}

func TestAServerLivesBetweenCallsAndIsRestarted(t *testing.T) {
	t.Parallel()
	br := testbed.NewBroker(t)
	n := br.NewNode("n",
		testbed.WithServers(mock.LegacyServer("a", mock.Definition("a")), mock.LegacyServer("b", mock.Definition("b"))))
	br.AwaitTools("agentdock_context a b")
	pid := func(tool string) string { return br.Call(tool, `{"node_id":"n","do":"pid"}`).Text(t) }
	a := pid("a")
	b := pid("b")
	check.Equal(t, "between calls", pid("a"), a)

	br.Call("a", `{"node_id":"n","do":"crash","secret":"hunter2"}`).Fails(t, "OUTCOME_UNKNOWN",
		"may have run", "exit status 1")
	check.Equal(t, "tools meanwhile", br.ToolNames(), "agentdock_context a b")
	check.Equal(t, "a is new", pid("a") != a, true)
	check.Equal(t, "b is not", pid("b"), b)
	br.Call("b", `{"node_id":"n","do":"answer","with":"\"result\":{oops}"}`).Fails(t, "INVALID_RESULT")

	n.Stop()
	check.Lacks(t, n.Log.String(), "hunter2")
	check.Equal(t, "the child has gone", errors.Is(syscall.Kill(must.Get(strconv.Atoi(b)), 0), syscall.ESRCH), true)
}

func TestOneDeadServerAffectsOnlyItsOwnTools(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	healthy := mock.LegacyServer("healthy", mock.Definition("good"))
	n := b.NewNode("n", testbed.WithServers(mock.LegacyServer("flaky", mock.Definition("was_here")), healthy))
	b.AwaitTools("agentdock_context good was_here")
	n.Stop()

	n.Connect(testbed.WithServers(mock.StdioServer("flaky", "broken", "API_KEY", "sk-very-secret"),
		mcpconfig.Server{Name: "missing", Command: "no-such-program"}, healthy))
	b.Call("was_here", `{"node_id":"n"}`).Fails(t, "SERVER_UNAVAILABLE", "exit status 3", "did not run")
	b.Call("good", `{"node_id":"n"}`).Text(t)
	check.Contains(t, must.Encode(b.NodeInfo("n").Servers), "executable file not found")
	stderr := b.ManageNode("GET mcp/flaky/logs", nil)
	check.Contains(t, stderr, "cannot log in with $API_KEY", "exit status 3")
	check.Lacks(t, stderr+n.Log.String(), "sk-very-secret")
	check.Lacks(t, n.Log.String(), "cannot log in")
}

func TestServersWithTheSameToolBothStayReachable(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	tools := mock.Definition("search") + "," + mock.Definition("echo")
	config := testbed.WithServers(mock.StdioServer("my docs", "legacy", "WHO", "docs", "TOOLS", tools),
		mock.StdioServer("web", "legacy", "WHO", "web", "TOOLS", mock.Definition("search")))
	config.Tools = append(config.Tools, mock.Echo)
	first := config
	first.Servers = config.Servers[:1]
	n := b.NewNode("n", first)
	b.AwaitTools("agentdock_context echo my_docs_echo search")
	n.Restart(config)
	b.AwaitTools("agentdock_context echo my_docs_echo search web_search")
	check.Contains(t, b.Call("search", `{"node_id":"n"}`).Text(t), `docs{"name":"search"`)
	check.Contains(t, b.Call("web_search", `{"node_id":"n"}`).Text(t), `web{"name":"search"`)
	check.Equal(t, "the node's own", b.Call("echo", `{"node_id":"n"}`).Text(t), "{}")
}

func TestANodeDoesNotAttachItsOwnBroker(t *testing.T) {
	t.Parallel()
	entry := func(name string, b *testbed.Broker) mcpconfig.Server {
		return mcpconfig.Server{
			Name: name, URL: b.URL + "/mcp", Headers: map[string]string{"Authorization": "Bearer " + b.Token},
		}
	}
	plain := func(c *broker.Config) { c.SelfSigned = false }
	b := testbed.NewBroker(t, plain)
	other := testbed.NewBroker(t, plain)
	b.NewNode("private", testbed.WithTools(mock.Mirror))
	other.NewNode("far", testbed.WithTools(mock.Echo))
	b.NewNode("n", testbed.WithServers(entry("own", b), entry("other", other)))
	check.Eventually(t, "both verdicts", func() bool {
		servers := b.NodeInfo("n").Servers
		return strings.Contains(servers[0].Error, "this node's own broker") && servers[1].Status == "ready"
	})
	check.Equal(t, "tools", must.Encode(b.NodeInfo("n").Tools), `["echo"]`)
}

func TestCommandsAreFoundAsTheirEntryMeans(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	dir := t.TempDir()
	must.Do(os.Symlink(must.Get(os.Executable()), filepath.Join(dir, "only-here")))
	must.Do(os.WriteFile(filepath.Join(dir, ".env"), []byte("KEY=1"), 0o600))
	onPath := mock.LegacyServer("a", mock.Definition("on_path"))
	relative := mock.LegacyServer("b", mock.Definition("relative"))
	lost := mock.LegacyServer("c")
	onPath.Command = "only-here"
	onPath.Env["PATH"] = "/nowhere:" + dir
	onPath.EnvFile = filepath.Join(dir, ".env")
	relative.Command = "./only-here"
	relative.Dir = dir
	lost.Dir = dir + "/missing"
	config := testbed.WithServers(onPath,
		relative, lost, mcpconfig.Server{Name: "d", Command: "node server.js --key hunter2"})
	config.Shares = []string{dir}
	config.ShareHidden = true
	b.NewNode("n", config)
	b.AwaitTools("agentdock_context file_find file_publish list_dir on_path read_file relative")
	check.Contains(t, must.Encode(b.NodeInfo("n").Servers), "missing, is not a folder", "the rest goes in")
	check.Lacks(t, must.Encode(b.NodeInfo("n").Servers), "hunter2")
	b.Call("read_file", `{"node_id":"n","path":".env"}`).Fails(t, "private")
}

func TestAChildInheritsNoSecret(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewNode("n",
		testbed.WithServers(mock.StdioServer("s", "legacy", "TOOLS", mock.Definition("t"), "GREETING", "hello")))
	b.AwaitTools("agentdock_context t")
	env := b.Call("t", `{"node_id":"n","do":"env"}`).Text(t)
	check.Contains(t, env, "GREETING=hello", "PATH=")
	check.Lacks(t, env, "AGENTLINK_", n.Token, n.Config.StateDir)
}
