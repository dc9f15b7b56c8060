package e2e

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
			w, server := newWorld(t), child("s", "sdk", "WHO", "me")
			if c.http != nil {
				server = newHTTPServer(t, c.http).config
			}
			w.newNode("n", attaching(server))
			w.awaitNames(sdkTools) // three pages
			lacks(t, w.list(), "x-mcp-header")
			equal(t, "call", w.call("whoami", `{"node_id":"n","region":"Zürich "}`).text(t),
				"me "+c.version+` {"region":"Zürich "}`)
			lacks(t, w.call("whoami", `{"node_id":"n"}`).body, "resultType", "serverInfo")

			streamed := w.post(rpc("1", "tools/call",
				`{"name":"count","arguments":{"node_id":"n"},"_meta":{"progressToken":"p"}}`), "Accept",
				"text/event-stream")
			equal(t, "progress", strings.Count(streamed.body, `"progressToken":"p"`), 3)

			ctx, cancel := context.WithCancel(t.Context())
			done := async(func() response { return w.callModern(ctx, "hang", `{"node_id":"n"}`) })
			w.awaitHangs(1, 0)
			cancel()
			receive(t, done)
			w.awaitHangs(1, 1)

			w.call("grow", `{"node_id":"n"}`).text(t)
			w.awaitNames("agentdock_context count grow grown hang hangs whoami")
		})
	}
}

// httpServer is an MCP server that demands a header, and can lose its sessions.
type httpServer struct {
	config  mcpconfig.Server
	opts    *sdk.StreamableHTTPOptions
	current atomic.Pointer[http.Handler]
	servers []*sdk.Server
}

func newHTTPServer(t *testing.T, opts *sdk.StreamableHTTPOptions) *httpServer {
	s := &httpServer{opts: opts}
	s.restart()
	listener := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Authorization") != "Bearer the-servers-own":
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == "/mcp":
			http.Redirect(w, r, "/mcp/", http.StatusTemporaryRedirect)
		default:
			(*s.current.Load()).ServeHTTP(w, r)
		}
	}))
	t.Cleanup(func() {
		for _, server := range s.servers {
			for session := range server.Sessions() {
				_ = session.Close()
			}
		}
		listener.Close()
	})
	s.config = mcpconfig.Server{
		Name: "s", URL: listener.URL + "/mcp?key=in-the-url",
		Headers: map[string]string{"authorization": "Bearer the-servers-own"},
	}
	return s
}

func (s *httpServer) restart() {
	server := newSDKServer(fmt.Sprint("me", strings.Repeat("+", len(s.servers))))
	s.servers = append(s.servers, server)
	s.current.Store(new(http.Handler(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server {
		return server
	}, s.opts))))
}

func TestAnHTTPServerThatRestartedIsGreetedAgain(t *testing.T) {
	t.Parallel()
	w, server := newWorld(t), newHTTPServer(t, &sdk.StreamableHTTPOptions{JSONResponse: true})
	locked := server.config
	locked.Name, locked.Headers = "locked", nil
	n := w.newNode("n", attaching(server.config, locked))
	w.awaitNames(sdkTools)
	server.restart()
	contains(t, w.call("whoami", `{"node_id":"n"}`).text(t), "me+ ")
	w.call("whoami", `{"node_id":"n","region":"`+strings.Repeat("x", 5<<20)+`"}`).fails(t, "REQUEST_TOO_LARGE",
		"did not run")
	n.log.await(t, "HTTP 401 Unauthorized; check its")
	lacks(t, n.log.String()+encode(w.info("n")), "in-the-url", "the-servers-own")
}

func TestAnHTTPServerThatWentAwayIsFoundAgain(t *testing.T) {
	t.Parallel()
	w, address := newWorld(t), fmt.Sprint("127.0.0.1:", freePort())
	start := func(who string) *httptest.Server {
		mcpServer := newSDKServer(who)
		server := &httptest.Server{Listener: value(net.Listen("tcp", address)), Config: &http.Server{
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
	w.newNode("n", attaching(mcpconfig.Server{Name: "s", URL: "http://" + address}))
	w.awaitNames(sdkTools)
	contains(t, w.call("whoami", `{"node_id":"n"}`).text(t), "first")

	must(first.Listener.Close())
	first.CloseClientConnections()
	eventually(t, "the node to notice", func() bool { return w.info("n").Servers[0].Status == "error" })
	w.call("whoami", `{"node_id":"n"}`).fails(t, "SERVER_UNAVAILABLE", "connection refused", "did not run")
	start("second")
	contains(t, w.call("whoami", `{"node_id":"n"}`).text(t), "second")
}

func TestALegacyStreamThatClosesEarlyIsResumed(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	var callID atomic.Value
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		if r.Header.Get("Last-Event-Id") == "e1" {
			fmt.Fprintf(w,
				"data: {\"jsonrpc\":\"2.0\",\"id\":%v,\r\ndata: "+
					"\"result\":{\"content\":[{\"text\":\"resumed\"}]}}\r\n\r\n", callID.Load())
			return
		}
		var m struct {
			ID     int
			Method string
		}
		_ = json.NewDecoder(r.Body).Decode(&m)
		results := map[string]string{
			"initialize": `{"protocolVersion":"2025-11-25"}`, "tools/list": `{"tools":[` + definition("t") + `]}`,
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
	w.newNode("n", attaching(mcpconfig.Server{Name: "s", URL: server.URL}))
	w.awaitNames("agentdock_context t")
	equal(t, "answer", w.call("t", `{"node_id":"n"}`).text(t), "resumed")
}

func TestLegacyServersThatDislikeTheProbeAreAttached(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n", attaching(child("a", "silent", "TOOLS", definition("silent")),
		child("b", "touchy", "TOOLS", definition("touchy"))))
	w.awaitNames("agentdock_context silent touchy")
	for _, tool := range []string{"silent", "touchy"} {
		contains(t, w.call(tool, `{"node_id":"n"}`).text(t), tool)
	}
	equal(t, "set aside", encode(w.info("n").Rejected), "[]")
}

func TestAServerLivesBetweenCallsAndIsRestarted(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.newNode("n", attaching(legacy("a", definition("a")), legacy("b", definition("b"))))
	w.awaitNames("agentdock_context a b")
	pid := func(tool string) string { return w.call(tool, `{"node_id":"n","do":"pid"}`).text(t) }
	a, b := pid("a"), pid("b")
	equal(t, "between calls", pid("a"), a)

	w.call("a",
		`{"node_id":"n","do":"crash","secret":"hunter2"}`).fails(t, "OUTCOME_UNKNOWN", "may have run", "exit status 1")
	equal(t, "tools meanwhile", w.names(), "agentdock_context a b")
	equal(t, "a is new", pid("a") != a, true)
	equal(t, "b is not", pid("b"), b)
	w.call("b", `{"node_id":"n","do":"answer","with":"\"result\":{oops}"}`).fails(t, "INVALID_RESULT")

	n.stop()
	lacks(t, n.log.String(), "hunter2")
	equal(t, "the child has gone", errors.Is(syscall.Kill(value(strconv.Atoi(b)), 0), syscall.ESRCH), true)
}

func TestOneDeadServerAffectsOnlyItsOwnTools(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	healthy := legacy("healthy", definition("good"))
	n := w.newNode("n", attaching(legacy("flaky", definition("was_here")), healthy))
	w.awaitNames("agentdock_context good was_here")
	n.stop()

	n.serve(attaching(child("flaky", "broken", "API_KEY", "sk-very-secret"),
		mcpconfig.Server{Name: "missing", Command: "no-such-program"}, healthy))
	w.call("was_here", `{"node_id":"n"}`).fails(t, "SERVER_UNAVAILABLE", "exit status 3", "did not run")
	w.call("good", `{"node_id":"n"}`).text(t)
	contains(t, encode(w.info("n").Servers), "executable file not found")
	n.log.await(t, "cannot log in with $API_KEY")
	lacks(t, n.log.String(), "sk-very-secret")
}

func TestServersWithTheSameToolBothStayReachable(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	tools := definition("search") + "," + definition("echo")
	config := attaching(child("my docs", "legacy", "WHO", "docs", "TOOLS", tools),
		child("web", "legacy", "WHO", "web", "TOOLS", definition("search")))
	config.Tools = append(config.Tools, echo)
	w.newNode("n", config)
	w.awaitNames("agentdock_context echo my_docs_echo my_docs_search web_search")
	contains(t, w.call("my_docs_search", `{"node_id":"n"}`).text(t), `docs{"name":"search"`)
	contains(t, w.call("web_search", `{"node_id":"n"}`).text(t), `web{"name":"search"`)
	equal(t, "the node's own", w.call("echo", `{"node_id":"n"}`).text(t), "{}")
}

func TestANodeDoesNotAttachItsOwnBroker(t *testing.T) {
	t.Parallel()
	entry := func(name string, w *world) mcpconfig.Server {
		return mcpconfig.Server{
			Name: name, URL: w.url + "/mcp", Headers: map[string]string{"Authorization": "Bearer " + w.token},
		}
	}
	plain := func(c *broker.Config) { c.SelfSigned = false }
	w, other := newWorld(t, plain), newWorld(t, plain)
	w.newNode("private", serving(mirror))
	other.newNode("far", serving(echo))
	w.newNode("n", attaching(entry("own", w), entry("other", other)))
	eventually(t, "both verdicts", func() bool {
		servers := w.info("n").Servers
		return strings.Contains(servers[0].Error, "this node's own broker") && servers[1].Status == "ready"
	})
	equal(t, "tools", encode(w.info("n").Tools), `["echo"]`)
}

func TestCommandsAreFoundAsTheirEntryMeans(t *testing.T) {
	t.Parallel()
	w, dir := newWorld(t), t.TempDir()
	must(os.Symlink(value(os.Executable()), filepath.Join(dir, "only-here")))
	must(os.WriteFile(filepath.Join(dir, ".env"), []byte("KEY=1"), 0o600))
	onPath, relative, lost := legacy("a", definition("on_path")), legacy("b", definition("relative")), legacy("c")
	onPath.Command, onPath.Env["PATH"], onPath.EnvFile = "only-here", "/nowhere:"+dir, filepath.Join(dir, ".env")
	relative.Command, relative.Dir, lost.Dir = "./only-here", dir, dir+"/missing"
	config := attaching(onPath, relative, lost, mcpconfig.Server{Name: "d", Command: "node server.js --key hunter2"})
	config.Shares, config.ShareHidden = []string{dir}, true
	w.newNode("n", config)
	w.awaitNames("agentdock_context file_publish list_dir on_path read_file relative")
	contains(t, encode(w.info("n").Servers), "missing, is not a folder", "the rest goes in")
	lacks(t, encode(w.info("n").Servers), "hunter2")
	w.call("read_file", `{"node_id":"n","path":".env"}`).fails(t, "private")
}

func TestAChildInheritsNoSecret(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.newNode("n", attaching(child("s", "legacy", "TOOLS", definition("t"), "GREETING", "hello")))
	w.awaitNames("agentdock_context t")
	env := w.call("t", `{"node_id":"n","do":"env"}`).text(t)
	contains(t, env, "GREETING=hello", "PATH=")
	lacks(t, env, "AGENTLINK_", n.Token, n.config.StateDir)
}
