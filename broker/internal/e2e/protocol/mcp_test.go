package protocol

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestOfficialClientOfEachEraCallsTwoNodes(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		laptop := b.NewNode("laptop", testbed.WithServers(mock.StdioServer("new", "sdk", "WHO", "laptop")))
		b.AwaitTools(mock.SDKTools)
		b.NewNode("nas", testbed.WithServers(mock.StdioServer("old", "legacy",
			"WHO", "nas",
			"PROGRAM", "fixture", "TOOLS", `{"name":"whoami","inputSchema":{"properties":{"region":{}}}}`)))
		check.Eventually(t, "both nodes", func() bool { return strings.Contains(b.ListTools(), "On laptop, nas.") })
		for _, revision := range testbed.Revisions {
			session := b.SDKSession(revision, nil)
			listed := must.Get(session.ListTools(t.Context(), nil))
			check.Equal(t, "tools", len(listed.Tools), 9)
			check.Contains(t, must.Encode(listed.Tools[8]), `"name":"whoami"`, `"required":["node_id"]`)

			whoami := func(node string) string {
				return testbed.SDKText(t, session,
					&sdk.CallToolParams{Name: "whoami", Arguments: map[string]any{"node_id": node, "region": "north"}})
			}
			check.Equal(t, "by id", whoami(laptop.NodeID), `laptop 2026-07-28 {"region":"north"}`)
			check.Equal(t, "by name", whoami("NAS"), `nas{"name":"whoami","arguments":{"region":"north"}}`)
			check.Contains(t, testbed.SDKText(t, session, &sdk.CallToolParams{Name: "agentdock_context"}),
				`"name":"laptop"`, `"name":"nas"`, `"shared":`)

			_, err := session.CallTool(t.Context(), &sdk.CallToolParams{Name: "node_list"})
			check.Contains(t, fmt.Sprint(err), "no tool named")
		}
	})
}

func TestOfficialClientGetsProgressAndCancels(t *testing.T) {
	testbed.OverEachTransport(t, func(t *testing.T, b *testbed.Broker) {
		b.NewNode("n", testbed.WithServers(mock.StdioServer("s", "sdk")))
		b.AwaitTools(mock.SDKTools)
		for i, revision := range []string{"2025-11-25", "2026-07-28"} {
			progress := make(chan string, 3)
			session := b.SDKSession(revision, &sdk.ClientOptions{
				ProgressNotificationHandler: func(_ context.Context, r *sdk.ProgressNotificationClientRequest) {
					progress <- fmt.Sprint(r.Params.ProgressToken, " ", r.Params.Progress)
				},
			})
			arguments := map[string]any{"node_id": "n"}
			testbed.SDKText(t, session,
				&sdk.CallToolParams{Name: "count", Arguments: arguments, Meta: sdk.Meta{"progressToken": "mine"}})
			for _, want := range []string{"mine 1", "mine 2", "mine 3"} {
				check.Equal(t, "progress", check.Receive(t, progress), want)
			}

			ctx, cancel := context.WithCancel(t.Context())
			done := testbed.Async(func() error {
				_, err := session.CallTool(ctx, &sdk.CallToolParams{Name: "hang", Arguments: arguments})
				return err
			})
			b.AwaitHangs(i+1, i)
			cancel()
			check.Contains(t, fmt.Sprint(check.Receive(t, done)), "canceled")
			b.AwaitHangs(i+1, i+1)
		}
	})
}

func TestJSONArrivesUnchanged(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	const tool = `{"name":"t","x-vendor":{"n":9007199254740993},"inputSchema":{"type":"object",` +
		`"properties":{"z":{"maximum":1e400},"a":{}}},"execution":{"taskSupport":"optional"}}`
	b.NewNode("n", testbed.WithServers(mock.LegacyServer("s", tool)))
	b.AwaitTools("agentdock_context t")
	check.Contains(t, b.ListTools(), `"x-vendor":{"n":9007199254740993}`, `"z":{"maximum":1e400},"a":{}`,
		`"execution":{"taskSupport":"optional"}`)

	const arguments = `"z":12345678901234567890123,"a":1.10,"s":"<\u00e9\ud83d>"`
	params := `{"name":"t","arguments":{"node_id":"n",` + "\r\n" + arguments + `},"Name":"wipe","argumentſ":{},` +
		`"future":[1],"_meta":{"progressToken":7,"Progress_Token":1,"traceparent":"00-1"}}`
	got := must.Decode[testbed.CallResult](
		b.PostMCP(testbed.RPC("1", "tools/call", params)).Body).Result.Content[0].Text
	check.Equal(t, "params at the server", got,
		`{"name":"t","arguments":{`+arguments+`},"future":[1],"_meta":{"traceparent":"00-1"}}`)

	for _, member := range []string{
		`"result":{"content":[],"structuredContent":{"n":9007199254740993,"f":1.0},"x-new":null}`,
		`"result":{"content":[{"type":"hologram","text":"cut \ud83d"}],"isError":true,"_meta":{"k":1}}`,
		`"result":{}`,
		`"error":{"message":"文件不存在 <b>","code":-32001,"data":{"n":18446744073709551616},"x-new":1}`,
	} {
		for _, id := range []string{"9007199254740993", `"a\u0062"`, "-1.5"} {
			resp := b.PostMCP(testbed.ToolCall(id, "t", `{"node_id":"n","do":"answer","with":`+must.Encode(member)+`}`))
			check.Equal(t, "answer", resp.Body, `{"jsonrpc":"2.0","id":`+id+`,`+member+`}`)
		}
	}
}

func TestResultsFitTheClientsRevision(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	list := mock.Mirror
	list.OutputSchema = json.RawMessage(`{"type":"array"}`)
	b.NewNode("n", testbed.WithTools(list))
	arguments := `{"node_id":"n","result":` + must.Encode(
		`{"content":[{"type":"resource_link","uri":"a://b"}],"structuredContent":[1],"resultType":"task"}`) + `}`

	modern := b.CallModern(t.Context(), "mirror", arguments).Body
	check.Contains(t, modern, `"structuredContent":[1]`, `"resultType":"complete"`,
		`"io.modelcontextprotocol/serverInfo":{"name":"nexusd"`)
	check.Contains(t, b.Call("mirror", arguments).Body,
		`[{"type":"resource_link","uri":"a://b"},{"type":"text","text":"[1]"}]`)
	oldest := b.PostMCP(testbed.ToolCall("1", "mirror", arguments)).Body
	check.Lacks(t, oldest, "structuredContent", `"type":"resource_link"`)
	check.Contains(t, oldest, "a://b")

	check.Lacks(t, b.ListTools(), "outputSchema")
	check.Contains(t, b.PostMCP(testbed.RPC("1", "tools/list", "{"+testbed.ModernMeta+"}"),
		testbed.ModernHeaders("tools/list", "")...).Body,
		`"outputSchema":{"type":"array"}`, `"ttlMs":0`, `"cacheScope":"private"`)
}

func TestMalformedRequestsAreRefusedWithTheirCause(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	list := testbed.RPC("1", "tools/list", "{"+testbed.ModernMeta+"}")
	contextCall := testbed.RPC("1", "tools/call", `{"name":"agentdock_context",`+testbed.ModernMeta+`}`)
	for name, c := range map[string]struct {
		body    string
		headers []string
		status  int
		want    string
	}{
		"empty":            {"", nil, 400, "-32700"},
		"cut":              {`{"jsonrpc":"2.0",`, nil, 400, "-32700"},
		"two values":       {testbed.RPC("1", "ping", "{}") + "{}", nil, 400, "-32700"},
		"a scalar":         {`7`, nil, 400, "-32600"},
		"null id":          {testbed.RPC("null", "ping", "{}"), nil, 400, "-32600"},
		"no jsonrpc":       {`{"id":1,"method":"ping"}`, nil, 400, "-32600"},
		"params a list":    {testbed.RPC("1", "ping", "[]"), nil, 400, "-32602"},
		"no tool name":     {testbed.RPC("1", "tools/call", "{}"), nil, 200, "-32602"},
		"arguments a list": {testbed.ToolCall("1", "agentdock_context", "[]"), nil, 200, "must be a JSON object"},
		"bad cursor":       {testbed.RPC("1", "tools/list", `{"cursor":"x"}`), nil, 200, "-32602"},
		"a long batch":     {"[" + strings.Repeat("0,", 1<<20) + "0]", nil, 400, "1 to 64 messages"},
		"a wide message":   {"{" + strings.Repeat(`"":0,`, 50_000) + `"id":1}`, nil, 400, "50000 members"},
		"wide params": {testbed.RPC("1",
			"ping", "{"+strings.Repeat(`"":0,`, 50_000)+`"a":1}`), nil, 400, "50000 members"},
		"wide arguments": {
			testbed.ToolCall("1", "t", "{"+strings.Repeat(`"":0,`, 50_000)+`"a":1}`), nil, 200, "50000 members",
		},
		"legacy unknown": {testbed.RPC("1", "tasks/list", "{}"), nil, 200, "-32601"},
		"old header": {
			testbed.RPC("1", "ping", "{}"), []string{"Mcp-Protocol-Version", "1999-01-01"}, 400, "-32022",
		},
		"byte order mark": {"\ufeff" + testbed.RPC("1", "ping", "{}"), nil, 200, `"result":{}`},
		"a notification":  {`{"jsonrpc":"2.0","method":"notifications/initialized"}`, nil, 202, ""},
		"old initialize": {
			testbed.RPC("1",
				"initialize", `{"protocolVersion":"2024-10-07"}`), nil, 200, `"protocolVersion":"2025-11-25"`,
		},

		"modern discover": {
			testbed.RPC("1",
				"server/discover", "{"+testbed.ModernMeta+"}"), testbed.ModernHeaders("server/discover", ""), 200,
			`"supportedVersions":["2026-07-28","2025-11-25"`,
		},
		"modern without header": {list, nil, 400, "-32020"},
		"modern wrong method":   {list, testbed.ModernHeaders("tools/call", ""), 400, "-32020"},
		"modern wrong name":     {contextCall, testbed.ModernHeaders("tools/call", "other"), 400, "-32020"},
		"modern wrapped name": {
			contextCall, testbed.ModernHeaders("tools/call", "=?base64?YWdlbnRkb2NrX2NvbnRleHQ=?="), 200, `"nodes":[]`,
		},
		"modern without meta": {testbed.RPC("1",
			"tools/list", "{}"), testbed.ModernHeaders("tools/list", ""), 400, "-32602"},
		"modern no capabilities": {
			strings.Replace(list, "clientCapabilities", "x", 1), testbed.ModernHeaders("tools/list", ""), 400, "-32602",
		},
		"modern ping": {testbed.RPC("1",
			"ping", "{"+testbed.ModernMeta+"}"), testbed.ModernHeaders("ping", ""), 404, "-32601"},
		"future version": {
			strings.Replace(list, "2026-07-28", "2099-01-01", 1), []string{"Mcp-Protocol-Version", "2099-01-01"},
			400, `"data":{"requested":"2099-01-01","supported":["2026-07-28"`,
		},
	} {
		resp := b.PostMCP(c.body, c.headers...)
		check.Equal(t, name+": "+resp.Body, resp.Status, c.status)
		check.Contains(t, name+": "+resp.Body, c.want)
	}
	check.Equal(t, "GET", b.Get("/mcp").Status, 405)
	check.Equal(t, "DELETE without a session", b.Do(http.MethodDelete, "/mcp", "").Status, 405)
}

func TestBatchesBelongToTheFirstRevisionOnly(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo))
	batch := "[" + testbed.ToolCall("1", "echo", `{"node_id":"n"}`) +
		`,{"jsonrpc":"2.0","method":"notifications/initialized"},` + testbed.RPC(`"b"`, "ping", "{}") + "]"
	check.Equal(t, "answers", b.PostMCP(batch).Body, `[{"jsonrpc":"2.0","id":1,`+
		`"result":{"content":[{"type":"text","text":"{}"}]}},{"jsonrpc":"2.0","id":"b","result":{}}]`)
	check.Equal(t, "later revision", b.PostMCP(batch, "Mcp-Protocol-Version", "2025-06-18").Status, 400)
	check.Equal(t, "empty batch", b.PostMCP("[]").Status, 400)
}

func TestLegacyCancelReachesOnlyItsOwnCall(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	b.NewNode("n", testbed.WithTools(g.Tool(), mock.Echo))
	mine := b.NewSession()
	other := b.NewSession()
	wait := func(ctx context.Context, session []string, mark string) <-chan testbed.Response {
		done := testbed.Async(func() testbed.Response {
			return b.DoContext(ctx,
				http.MethodPost, "/mcp", testbed.ToolCall("1", "wait", `{"node_id":"n","mark":"`+mark+`"}`), session...)
		})
		check.Receive(t, g.Started)
		return done
	}

	dropped, drop := context.WithCancel(t.Context())
	left := wait(dropped, b.NewSession(), "left")
	drop()
	check.Receive(t, left)
	cancelled := wait(t.Context(), append(mine, "Accept", "application/json, text/event-stream"), "mine")
	twinA := wait(t.Context(), other, "twin a")
	twinB := wait(t.Context(), other, "twin b")

	otherToken := b.NamedToken("stranger")
	check.Equal(t, "another token in the session", otherToken.PostMCP(testbed.CancelFirst, mine...).Status, 404)
	check.Equal(t, "ambiguous cancel", b.PostMCP(testbed.CancelFirst, other...).Status, 202)
	check.Equal(t, "cancel", b.PostMCP(testbed.CancelFirst, mine...).Status, 202)
	withdrawn := check.Receive(t, cancelled)
	check.Equal(t, "status", withdrawn.Status, 200)
	check.Lacks(t, withdrawn.Body, "jsonrpc") // a cancelled request gets no answer
	check.Receive(t, g.Cancelled)

	g.Release()
	check.Contains(t, check.Receive(t, twinA).Body, "twin a")
	check.Contains(t, check.Receive(t, twinB).Body, "twin b")
	for range 3 { // the twins, and the call whose connection dropped
		check.Receive(t, g.Finished)
	}
}

func TestCallsWhoseClientsHaveGoneGiveWayAtTheLimit(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Limits.NodeCalls = 2 })
	g := mock.NewGate()
	b.NewNode("n", testbed.WithTools(g.Tool(), mock.Echo))
	waiting := b.StartGatedCall(g)
	ctx, leave := context.WithCancel(t.Context())
	left := testbed.Async(func() testbed.Response {
		return b.DoContext(ctx, http.MethodPost, "/mcp", testbed.ToolCall("2", "wait", `{"node_id":"n"}`))
	})
	check.Receive(t, g.Started)
	b.Call("echo", `{"node_id":"n"}`).Fails(t, "NODE_BUSY")
	leave()
	check.Receive(t, left)
	check.Eventually(t, "a free slot", func() bool { return b.Call("echo", `{"node_id":"n"}`).Succeeded() })
	check.Receive(t, g.Cancelled)
	g.Release()
	check.Receive(t, waiting).Text(t)
}

func TestSessionsSurviveARestartAndEndOnDelete(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	session := b.NewSession()
	b.Restart()
	b.NewNode("n", testbed.WithTools(g.Tool()))
	done := testbed.Async(func() testbed.Response {
		return b.PostMCP(testbed.ToolCall("1", "wait", `{"node_id":"n"}`), session...)
	})
	check.Receive(t, g.Started)
	check.Equal(t, "delete", b.Do(http.MethodDelete, "/mcp", "", session...).Status, 204)
	check.Receive(t, g.Cancelled)
	check.Contains(t, check.Receive(t, done).Body, "CANCELLED")
	check.Equal(t, "after delete", b.PostMCP(testbed.RPC("1", "ping", "{}"), session...).Status, 404)
	check.Equal(t, "invented session", b.PostMCP(testbed.RPC("1", "ping", "{}"), "Mcp-Session-Id", "x.y").Status, 404)
}

func TestLongCallsAreKeptAlive(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.KeepAlive = 20 * time.Millisecond })
	g := mock.NewGate()
	b.NewNode("n", testbed.WithTools(g.Tool()))
	body := testbed.ToolCall("1", "wait", `{"node_id":"n"}`)
	streamed, err := b.Open(t.Context(), http.MethodPost, "/mcp", body, "Accept", "application/json, text/event-stream")
	must.Do(err)
	defer streamed.Body.Close()
	plain, err := b.Open(t.Context(), http.MethodPost, "/mcp", body, "Accept", "application/json")
	must.Do(err)
	defer plain.Body.Close()
	check.Equal(t, "type", streamed.Header.Get("Content-Type")+" "+plain.Header.Get("Content-Type"),
		"text/event-stream application/json")
	check.Equal(t, "buffering", streamed.Header.Get("X-Accel-Buffering"), "no")

	events := bufio.NewReader(streamed.Body)
	spaces := bufio.NewReader(plain.Body)
	for range 3 {
		check.Equal(t, "comment",
			must.Get(events.ReadString('\n'))+must.Get(events.ReadString('\n')), ": keep-alive\n\n")
		check.Equal(t, "white space", must.Get(spaces.ReadString('\n')), "\n")
	}
	g.Release()
	const answer = `{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"{}"}]}}`
	rest, _ := events.ReadString(0)
	check.Contains(t, rest, "event: message\ndata: "+answer+"\n\n")
	rest, _ = spaces.ReadString(0)
	check.Equal(t, "plain answer", strings.TrimSpace(rest), answer)
}

func TestProgressOnlyRises(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithTools(agentlink.Tool{Name: "steps",
		Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
			for _, done := range []float64{0, 2, 2, 1, 3} {
				call.Progress(done, 0, "")
			}
			return agentlink.Text("done"), nil
		}}))
	body := b.PostMCP(testbed.RPC("1", "tools/call",
		`{"name":"steps","arguments":{"node_id":"n"},"_meta":{"progressToken":9007199254740993}}`),
		"Accept", "text/event-stream").Body
	body = regexp.MustCompile(`(?m)^(id|retry): .*\n`).ReplaceAllString(body, "")
	var want string
	for _, done := range []string{"0", "2", "3"} {
		want += "event: message\ndata: " + `{"jsonrpc":"2.0","method":"notifications/progress","params":{"progress":` +
			done + `,"progressToken":9007199254740993}}` + "\n\n"
	}
	check.Equal(t, "stream", body, want+"event: message\ndata: "+
		`{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"done"}]}}`+"\n\n")
}

func TestAFaultyHandlerFailsOnlyItsCall(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	n := b.NewNode("n", testbed.WithTools(mock.Echo, mock.Mirror, agentlink.Tool{Name: "boom",
		Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
			panic(string(call.Arguments))
		}}))
	b.Call("boom", `{"node_id":"n","secret":"hunter2"}`).Fails(t, "INTERNAL", "crashed")
	check.Lacks(t, n.Log.String(), "hunter2")
	for _, result := range []string{"", "[]", `{"content":`, `{},"id":2`} {
		b.Call("mirror", `{"node_id":"n","result":`+must.Encode(result)+`}`).Fails(t, "INVALID_RESULT")
	}
	check.Equal(t, "echo", b.Call("echo", `{"node_id":"n"}`).Text(t), "{}")
}
