package servers

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"
	"unicode/utf8"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAToolOfAnyNameCanBeCalledOnBothEndpoints(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	listed := map[string]string{
		"team/push": "team_push", "GET:/items/{id}": "GET_items_id_", "say hello": "say_hello",
		"查询天气": fmt.Sprintf("tool_%.3x", sha256.Sum256([]byte("查询天气"))),
	}
	var definitions []string
	for name := range listed {
		definitions = append(definitions, mock.Definition(name))
	}
	b.NewNode("n", testbed.WithServers(mock.LegacyServer("s", definitions...)))
	b.AwaitTools("agentdock_context GET_items_id_ say_hello team_push " + listed["查询天气"])
	session := b.AtServer("n", "s").SDKSession("2026-07-28", nil)
	for name, fitted := range listed {
		check.Contains(t, b.Call(fitted, `{"node_id":"n"}`).Text(t), `"name":"`+name+`"`)
		check.Contains(t, testbed.SDKText(t, session, &sdk.CallToolParams{Name: name}), `"name":"`+name+`"`)
	}
	narrowed := b.ScopedToken("narrowed", authz.ScopeSpec{Tools: []string{"!GET:*", "!team/push", "!查询*"}})
	check.Equal(t, "without the excluded", narrowed.ToolNames(), "agentdock_context say_hello")
}

func TestBytesThatAreNotUTF8AreReplaced(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("other", testbed.WithServers(
		mock.LegacyServer("s", "{\"name\":\"latin\",\"description\":\"caf\xe9\",\"inputSchema\":{}}")))
	b.AwaitTools("agentdock_context latin")
	check.Contains(t, b.ListTools(), "caf\ufffd")
	b.Manage(http.MethodDelete, "/v1/nodes/other", nil, nil)

	s := newScriptedServer(t)
	s.attach(b)
	for _, answer := range []string{
		"\"result\":{\"content\":[{\"type\":\"text\",\"text\":\"caf\xe9\"}]}",
		"\"error\":{\"code\":1,\"message\":\"caf\xe9\"}",
	} {
		request := testbed.RPC("1", "tools/call",
			`{"name":"t","arguments":{"node_id":"n"},"_meta":{"progressToken":1}}`)
		done := testbed.Async(func() testbed.Response { return b.PostMCP(request, "Accept", "text/event-stream") })
		call := s.next("tools/call")
		s.send(`"method":"notifications/progress","params":{"progressToken":%s,"progress":1,"message":"%s"}`,
			call.ID, "\xff")
		s.send(`"id":%s,%s`, call.ID, answer)
		body := check.Receive(t, done).Body
		check.Contains(t, body, "caf\ufffd", `"message":"`+"\ufffd")
		check.Equal(t, "valid", utf8.ValidString(body), true)
	}
}

func TestAnAttachedAgentDocksFileIsDownloadedThroughTheBroker(t *testing.T) {
	t.Parallel()
	const content = "the report"
	server := sdk.NewServer(&sdk.Implementation{Name: "agentdock", Version: "1"}, nil)
	server.AddTool(&sdk.Tool{Name: "file_publish", InputSchema: json.RawMessage(`{"type":"object"}`)},
		func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			described := map[string]any{
				"artifact_id": "9b0c", "filename": "a.txt", "mime_type": "text/plain", "size_bytes": len(content),
				"sha256": fmt.Sprintf("%x", sha256.Sum256([]byte(content))), "expires_at": time.Now().Add(time.Hour),
				"url": must.Decode[struct{ URL string }](string(r.Params.Arguments)).URL,
			}
			result := mock.TextResult(must.Encode(described))
			result.StructuredContent = described
			return result, nil
		})
	mux := http.NewServeMux()
	mux.Handle("/mcp", sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server },
		&sdk.StreamableHTTPOptions{Stateless: true}))
	mux.HandleFunc("/artifacts/{id}", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, map[string]string{"9b0c?sig=1": content}[r.PathValue("id")+"?"+r.URL.RawQuery])
	})
	listener := httptest.NewServer(mux)
	t.Cleanup(listener.Close)
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithServers(mcpconfig.Server{Name: "dock", URL: listener.URL + "/mcp"}))
	b.AwaitTools("agentdock_context file_publish")
	publish := func(address string) testbed.CallResult {
		return b.Call("file_publish", `{"node_id":"n","url":"`+address+`"}`)
	}

	published := publish(listener.URL + "/artifacts/9b0c?sig=1")
	check.Lacks(t, published.Body, listener.URL)
	link := must.Decode[struct{ URL string }](published.Text(t)).URL
	b.WithToken("").Get(link).Equals(t, http.StatusOK, content)

	check.Contains(t, publish(listener.URL+"/artifacts/other").Body, "works only on the node", "checksum")
	public := publish("https://dock.test/artifacts/9b0c").Body
	check.Contains(t, public, "https://dock.test/artifacts/9b0c")
	check.Lacks(t, public, "download_via", "works only")
}

func TestOnlyTheOwnerReadsAServersStderr(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewNode("n", testbed.WithServers(mock.LegacyServer("s", mock.Definition("t"))))
	b.AwaitTools("agentdock_context t")
	b.NamedToken("other").Call("t", `{"node_id":"n","do":"crash","secret":"<b>hunter2"}`).Fails(t, "exit status 1")
	b.Call("t", `{"node_id":"n"}`).Text(t)
	check.Contains(t, b.ManageNode("GET mcp/s", nil), `"restarts":1`, `"exit_status":1`, "(1 in all)")
	check.Contains(t, b.ManageNode("GET mcp/s/logs", nil), "hunter2")
	b.SignInOwner().Get("/console/mcp/server?wait=yes&name=s&node="+n.NodeID).
		Contains(t, http.StatusOK, "Recent stderr", "&lt;b&gt;hunter2", "<dt>Restarts</dt>", "exit status 1")

	b.Install(testbed.Alpha)
	b.CallAlpha("request", "n", "/internal/runtime/logs/s").Fails(t, "FORBIDDEN", "A token cannot read")
	b.ManageNode("POST mcp/s/disable", nil)
	check.Contains(t, b.ManageNode("GET mcp/s/logs", nil), "hunter2")
	check.Lacks(t, n.Log.String()+b.Log.String()+must.Encode(b.NodeInfo("n")), "hunter2")
	check.Equal(t, "files with it", len(testbed.FilesContaining(n.Config.StateDir, "hunter2")), 0)
}
