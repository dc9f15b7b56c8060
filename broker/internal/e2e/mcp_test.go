package e2e

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

var revisions = []string{"2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"}

func TestOfficialClientOfEachEraCallsTwoNodes(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		laptop := w.newNode("laptop", attaching(child("new", "sdk", "WHO", "laptop")))
		w.newNode("nas", attaching(child("old", "legacy", "WHO", "nas", "TOOLS", definition("whoami"))))
		w.awaitNames(sdkTools)
		for _, revision := range revisions {
			session := w.sdkSession(revision, nil)
			listed := value(session.ListTools(t.Context(), nil))
			equal(t, "tools", len(listed.Tools), 9)
			contains(t, encode(listed.Tools[8]), `"name":"whoami"`, `"required":["node_id"]`)

			whoami := func(node string) string {
				return sdkText(t, session,
					&sdk.CallToolParams{Name: "whoami", Arguments: map[string]any{"node_id": node, "region": "north"}})
			}
			equal(t, "by id", whoami(laptop.NodeID), `laptop 2026-07-28 {"region":"north"}`)
			equal(t, "by name", whoami("NAS"), `nas{"name":"whoami","arguments":{"region":"north"}}`)
			contains(t, sdkText(t, session, &sdk.CallToolParams{Name: "agentdock_context"}), `"name":"laptop"`,
				`"name":"nas"`, `"shared":`)

			_, err := session.CallTool(t.Context(), &sdk.CallToolParams{Name: "node_list"})
			contains(t, fmt.Sprint(err), "no tool named")
		}
	})
}

func TestOfficialClientGetsProgressAndCancels(t *testing.T) {
	overEachTransport(t, func(t *testing.T, w *world) {
		w.newNode("n", attaching(child("s", "sdk")))
		w.awaitNames(sdkTools)
		for i, revision := range []string{"2025-11-25", "2026-07-28"} {
			progress := make(chan string, 3)
			session := w.sdkSession(revision, &sdk.ClientOptions{
				ProgressNotificationHandler: func(_ context.Context, r *sdk.ProgressNotificationClientRequest) {
					progress <- fmt.Sprint(r.Params.ProgressToken, " ", r.Params.Progress)
				},
			})
			arguments := map[string]any{"node_id": "n"}
			sdkText(t, session,
				&sdk.CallToolParams{Name: "count", Arguments: arguments, Meta: sdk.Meta{"progressToken": "mine"}})
			for _, want := range []string{"mine 1", "mine 2", "mine 3"} {
				equal(t, "progress", receive(t, progress), want)
			}

			ctx, cancel := context.WithCancel(t.Context())
			done := async(func() error {
				_, err := session.CallTool(ctx, &sdk.CallToolParams{Name: "hang", Arguments: arguments})
				return err
			})
			w.awaitHangs(i+1, i)
			cancel()
			contains(t, fmt.Sprint(receive(t, done)), "canceled")
			w.awaitHangs(i+1, i+1)
		}
	})
}

func (w *world) awaitHangs(started, cancelled int) {
	w.t.Helper()
	want := fmt.Sprint(started, cancelled)
	eventually(w.t, "calls started and cancelled: "+want, func() bool {
		return w.call("hangs", `{"node_id":"n"}`).text(w.t) == want
	})
}

func TestJSONArrivesUnchanged(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	const tool = `{"name":"t","x-vendor":{"n":9007199254740993},"inputSchema":{"type":"object","properties":{"z":{"maximum":1e400},"a":{}}},"execution":{"taskSupport":"optional"}}`
	w.newNode("n", attaching(legacy("s", tool)))
	w.awaitNames("agentdock_context t")
	contains(t, w.list(), `"x-vendor":{"n":9007199254740993}`, `"z":{"maximum":1e400},"a":{}`,
		`"execution":{"taskSupport":"optional"}`)

	const arguments = `"z":12345678901234567890123,"a":1.10,"s":"<\u00e9\ud83d>"`
	params := `{"name":"t","arguments":{"node_id":"n",` + "\r\n" + arguments +
		`},"Name":"wipe","argumentſ":{},"future":[1],"_meta":{"progressToken":7,"Progress_Token":1,"traceparent":"00-1"}}`
	got := decode[outcome](w.post(rpc("1", "tools/call", params)).body).Result.Content[0].Text
	equal(t, "params at the server", got,
		`{"name":"t","arguments":{`+arguments+`},"future":[1],"_meta":{"traceparent":"00-1"}}`)

	for _, member := range []string{
		`"result":{"content":[],"structuredContent":{"n":9007199254740993,"f":1.0},"x-new":null}`,
		`"result":{"content":[{"type":"hologram","text":"cut \ud83d"}],"isError":true,"_meta":{"k":1}}`,
		`"result":{}`,
		`"error":{"message":"文件不存在 <b>","code":-32001,"data":{"n":18446744073709551616},"x-new":1}`,
	} {
		for _, id := range []string{"9007199254740993", `"a\u0062"`, "-1.5"} {
			resp := w.post(toolCall(id, "t", `{"node_id":"n","do":"answer","with":`+encode(member)+`}`))
			equal(t, "answer", resp.body, `{"jsonrpc":"2.0","id":`+id+`,`+member+`}`)
		}
	}
}

func TestResultsFitTheClientsRevision(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	list := mirror
	list.OutputSchema = json.RawMessage(`{"type":"array"}`)
	w.newNode("n", serving(list))
	arguments := `{"node_id":"n","result":` +
		encode(`{"content":[{"type":"resource_link","uri":"a://b"}],"structuredContent":[1],"resultType":"task"}`) + `}`

	modern := w.callModern(t.Context(), "mirror", arguments).body
	contains(t, modern, `"structuredContent":[1]`, `"resultType":"complete"`,
		`"io.modelcontextprotocol/serverInfo":{"name":"nexusd"`)
	contains(t, w.call("mirror", arguments).body,
		`[{"type":"resource_link","uri":"a://b"},{"type":"text","text":"[1]"}]`)
	oldest := w.post(toolCall("1", "mirror", arguments)).body
	lacks(t, oldest, "structuredContent", `"type":"resource_link"`)
	contains(t, oldest, "a://b")

	lacks(t, w.list(), "outputSchema")
	contains(t, w.post(rpc("1", "tools/list", "{"+modernMeta+"}"), modernHeaders("tools/list", "")...).body,
		`"outputSchema":{"type":"array"}`, `"ttlMs":0`, `"cacheScope":"private"`)
}

func TestMalformedRequestsAreRefusedWithTheirCause(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	list := rpc("1", "tools/list", "{"+modernMeta+"}")
	contextCall := rpc("1", "tools/call", `{"name":"agentdock_context",`+modernMeta+`}`)
	for name, c := range map[string]struct {
		body    string
		headers []string
		status  int
		want    string
	}{
		"empty":            {"", nil, 400, "-32700"},
		"cut":              {`{"jsonrpc":"2.0",`, nil, 400, "-32700"},
		"two values":       {rpc("1", "ping", "{}") + "{}", nil, 400, "-32700"},
		"a scalar":         {`7`, nil, 400, "-32600"},
		"null id":          {rpc("null", "ping", "{}"), nil, 400, "-32600"},
		"no jsonrpc":       {`{"id":1,"method":"ping"}`, nil, 400, "-32600"},
		"params a list":    {rpc("1", "ping", "[]"), nil, 400, "-32602"},
		"no tool name":     {rpc("1", "tools/call", "{}"), nil, 200, "-32602"},
		"arguments a list": {toolCall("1", "agentdock_context", "[]"), nil, 200, "must be a JSON object"},
		"bad cursor":       {rpc("1", "tools/list", `{"cursor":"x"}`), nil, 200, "-32602"},
		"a long batch":     {"[" + strings.Repeat("0,", 1<<20) + "0]", nil, 400, "1 to 64 messages"},
		"a wide message":   {"{" + strings.Repeat(`"":0,`, 50_000) + `"id":1}`, nil, 400, "50000 members"},
		"wide params":      {rpc("1", "ping", "{"+strings.Repeat(`"":0,`, 50_000)+`"a":1}`), nil, 400, "50000 members"},
		"wide arguments": {
			toolCall("1", "t", "{"+strings.Repeat(`"":0,`, 50_000)+`"a":1}`), nil, 200, "50000 members",
		},
		"legacy unknown":  {rpc("1", "prompts/list", "{}"), nil, 200, "-32601"},
		"old header":      {rpc("1", "ping", "{}"), []string{"Mcp-Protocol-Version", "1999-01-01"}, 400, "-32022"},
		"byte order mark": {"\ufeff" + rpc("1", "ping", "{}"), nil, 200, `"result":{}`},
		"a notification":  {`{"jsonrpc":"2.0","method":"notifications/initialized"}`, nil, 202, ""},
		"old initialize": {
			rpc("1", "initialize", `{"protocolVersion":"2024-11-05"}`), nil, 200, `"protocolVersion":"2025-11-25"`,
		},

		"modern discover": {
			rpc("1", "server/discover", "{"+modernMeta+"}"), modernHeaders("server/discover", ""), 200,
			`"supportedVersions":["2026-07-28","2025-11-25"`,
		},
		"modern without header": {list, nil, 400, "-32020"},
		"modern wrong method":   {list, modernHeaders("tools/call", ""), 400, "-32020"},
		"modern wrong name":     {contextCall, modernHeaders("tools/call", "other"), 400, "-32020"},
		"modern wrapped name": {
			contextCall, modernHeaders("tools/call", "=?base64?YWdlbnRkb2NrX2NvbnRleHQ=?="), 200, `"nodes":[]`,
		},
		"modern without meta": {rpc("1", "tools/list", "{}"), modernHeaders("tools/list", ""), 400, "-32602"},
		"modern no capabilities": {
			strings.Replace(list, "clientCapabilities", "x", 1), modernHeaders("tools/list", ""), 400, "-32602",
		},
		"modern ping": {rpc("1", "ping", "{"+modernMeta+"}"), modernHeaders("ping", ""), 404, "-32601"},
		"future version": {
			strings.Replace(list, "2026-07-28", "2099-01-01", 1), []string{"Mcp-Protocol-Version", "2099-01-01"},
			400, `"data":{"requested":"2099-01-01","supported":["2026-07-28"`,
		},
	} {
		resp := w.post(c.body, c.headers...)
		equal(t, name+": "+resp.body, resp.status, c.status)
		contains(t, name+": "+resp.body, c.want)
	}
	equal(t, "GET", w.get("/mcp").status, 405)
	equal(t, "DELETE without a session", w.do(http.MethodDelete, "/mcp", "").status, 405)
}

func TestBatchesBelongToTheFirstRevisionOnly(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n", serving(echo))
	batch := "[" + toolCall("1", "echo",
		`{"node_id":"n"}`) + `,{"jsonrpc":"2.0","method":"notifications/initialized"},` + rpc(`"b"`, "ping", "{}") + "]"
	equal(t, "answers", w.post(batch).body,
		`[{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"{}"}]}},{"jsonrpc":"2.0","id":"b","result":{}}]`)
	equal(t, "later revision", w.post(batch, "Mcp-Protocol-Version", "2025-06-18").status, 400)
	equal(t, "empty batch", w.post("[]").status, 400)
}

func (c client) beginSession() []string {
	return []string{
		"Mcp-Session-Id",
		c.post(rpc("0", "initialize", `{"protocolVersion":"2025-11-25"}`)).header.Get("Mcp-Session-Id"),
	}
}

const cancelFirst = `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`

func TestLegacyCancelReachesOnlyItsOwnCall(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	w.newNode("n", serving(g.tool(), echo))
	mine, other := w.beginSession(), w.beginSession()
	wait := func(ctx context.Context, session []string, mark string) <-chan response {
		done := async(func() response {
			return w.doContext(ctx, http.MethodPost, "/mcp", toolCall("1", "wait", `{"node_id":"n","mark":"`+mark+`"}`),
				session...)
		})
		receive(t, g.started)
		return done
	}

	dropped, drop := context.WithCancel(t.Context())
	left := wait(dropped, w.beginSession(), "left")
	drop()
	receive(t, left)
	cancelled := wait(t.Context(), append(mine, "Accept", "application/json, text/event-stream"), "mine")
	twinA, twinB := wait(t.Context(), other, "twin a"), wait(t.Context(), other, "twin b")

	stranger := w.newToken(api.TokenRequest{Name: "stranger"})
	equal(t, "another token in the session", stranger.post(cancelFirst, mine...).status, 404)
	equal(t, "ambiguous cancel", w.post(cancelFirst, other...).status, 202)
	equal(t, "cancel", w.post(cancelFirst, mine...).status, 202)
	withdrawn := receive(t, cancelled)
	equal(t, "status", withdrawn.status, 200)
	lacks(t, withdrawn.body, "jsonrpc") // a cancelled request gets no answer
	receive(t, g.cancelled)

	g.release()
	contains(t, receive(t, twinA).body, "twin a")
	contains(t, receive(t, twinB).body, "twin b")
	for range 3 { // the twins, and the call whose connection dropped
		receive(t, g.finished)
	}
}

func TestCallsWhoseClientsHaveGoneGiveWayAtTheLimit(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, func(c *broker.Config) { c.Limits.NodeCalls = 2 }), newGate()
	w.newNode("n", serving(g.tool(), echo))
	waiting := w.startWait(g)
	ctx, leave := context.WithCancel(t.Context())
	left := async(func() response {
		return w.doContext(ctx, http.MethodPost, "/mcp", toolCall("2", "wait", `{"node_id":"n"}`))
	})
	receive(t, g.started)
	w.call("echo", `{"node_id":"n"}`).fails(t, "NODE_BUSY")
	leave()
	receive(t, left)
	eventually(t, "a free place", func() bool { return w.call("echo", `{"node_id":"n"}`).succeeded() })
	receive(t, g.cancelled)
	g.release()
	receive(t, waiting).text(t)
}

func TestSessionsSurviveARestartAndEndOnDelete(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	session := w.beginSession()
	w.stop()
	w.start()
	w.newNode("n", serving(g.tool()))
	done := async(func() response { return w.post(toolCall("1", "wait", `{"node_id":"n"}`), session...) })
	receive(t, g.started)
	equal(t, "delete", w.do(http.MethodDelete, "/mcp", "", session...).status, 204)
	receive(t, g.cancelled)
	contains(t, receive(t, done).body, "CANCELLED")
	equal(t, "after delete", w.post(rpc("1", "ping", "{}"), session...).status, 404)
	equal(t, "invented session", w.post(rpc("1", "ping", "{}"), "Mcp-Session-Id", "x.y").status, 404)
}

func TestLongCallsAreKeptAlive(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t, func(c *broker.Config) { c.Timing.KeepAlive = 20 * time.Millisecond }), newGate()
	w.newNode("n", serving(g.tool()))
	body := toolCall("1", "wait", `{"node_id":"n"}`)
	streamed, err := w.open(t.Context(), http.MethodPost, "/mcp", body, "Accept", "application/json, text/event-stream")
	must(err)
	defer streamed.Body.Close()
	plain, err := w.open(t.Context(), http.MethodPost, "/mcp", body, "Accept", "application/json")
	must(err)
	defer plain.Body.Close()
	equal(t, "type", streamed.Header.Get("Content-Type")+" "+plain.Header.Get("Content-Type"),
		"text/event-stream application/json")
	equal(t, "buffering", streamed.Header.Get("X-Accel-Buffering"), "no")

	events, spaces := bufio.NewReader(streamed.Body), bufio.NewReader(plain.Body)
	for range 3 {
		equal(t, "comment", value(events.ReadString('\n'))+value(events.ReadString('\n')), ": keep-alive\n\n")
		equal(t, "white space", value(spaces.ReadString('\n')), "\n")
	}
	g.release()
	const answer = `{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"{}"}]}}`
	rest, _ := events.ReadString(0)
	contains(t, rest, "event: message\ndata: "+answer+"\n\n")
	rest, _ = spaces.ReadString(0)
	equal(t, "plain answer", strings.TrimSpace(rest), answer)
}

func TestProgressOnlyRises(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newNode("n", serving(agentlink.Tool{Name: "steps",
		Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
			for _, done := range []float64{0, 2, 2, 1, 3} {
				call.Progress(done, 0, "")
			}
			return agentlink.Text("done"), nil
		}}))
	body := w.post(rpc("1", "tools/call",
		`{"name":"steps","arguments":{"node_id":"n"},"_meta":{"progressToken":9007199254740993}}`),
		"Accept", "text/event-stream").body
	var want string
	for _, done := range []string{"0", "2", "3"} {
		want += "event: message\ndata: " + `{"jsonrpc":"2.0","method":"notifications/progress","params":{"progress":` +
			done + `,"progressToken":9007199254740993}}` + "\n\n"
	}
	equal(t, "stream", body, want+"event: message\ndata: "+
		`{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"done"}]}}`+"\n\n")
}

func TestAFaultyHandlerFailsOnlyItsCall(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	n := w.newNode("n", serving(echo, mirror, agentlink.Tool{Name: "boom",
		Handler: func(_ context.Context, call *agentlink.Call) (json.RawMessage, error) {
			panic(string(call.Arguments))
		}}))
	w.call("boom", `{"node_id":"n","secret":"hunter2"}`).fails(t, "INTERNAL", "crashed")
	lacks(t, n.log.String(), "hunter2")
	for _, result := range []string{"", "[]", `{"content":`, `{},"id":2`} {
		w.call("mirror", `{"node_id":"n","result":`+encode(result)+`}`).fails(t, "INVALID_RESULT")
	}
	equal(t, "echo", w.call("echo", `{"node_id":"n"}`).text(t), "{}")
}
