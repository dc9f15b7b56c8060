package mcpserver

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/job"
	"github.com/nexusd/nexusd/broker/internal/testbed/inmemory"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

const (
	ping       = `{"jsonrpc":"2.0","id":1,"method":"ping"}`
	readCall   = `{"name":"read","arguments":{"node_id":"n"}}`
	modernMeta = `"_meta":{"` + mcp.MetaVersion + `":"` + mcp.Modern + `","` + mcp.MetaCapabilities + `":{}}`
)

// client sends requests straight to a Server, whose fleet has one node, n.
type client struct {
	t       *testing.T
	broker  *inmemory.Broker
	link    *inmemory.Link
	server  *Server
	caller  *authn.Principal
	session string
}

func newClient(t *testing.T) client {
	broker := inmemory.New(t)
	_, link := broker.AddNode("n", "read", "wipe")
	c := client{t: t, broker: broker, link: link, caller: broker.Token(authz.ScopeSpec{})}
	c.server = c.open(Options{
		Calls: broker.Pipeline, Store: storetest.New(t), Credentials: broker.Credentials, KeepAlive: time.Hour,
		Limits: web.BodyLimits{Bytes: memory.Small, Depth: 8}, MaxOpen: 2,
	})
	return c
}

func (c client) open(opts Options) *Server {
	server, err := Open(opts)
	if err != nil {
		c.t.Fatal(err)
	}
	return server
}

func request(method, params string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":1,"method":%q,"params":%s}`, method, params)
}

// send takes headers as pairs of name and value.
func (c client) send(method, body string, headers ...string) *httptest.ResponseRecorder {
	r := httptest.NewRequest(method, "/mcp", strings.NewReader(body))
	r.Header.Set(mcp.HeaderSession, c.session)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	w := httptest.NewRecorder()
	c.server.Serve(w, r, c.caller)
	return w
}

func (c client) post(body string, headers ...string) *httptest.ResponseRecorder {
	return c.send(http.MethodPost, body, headers...)
}

// initialized returns the client within a new session.
func (c client) initialized(version string) client {
	c.session = c.post(request("initialize", `{"protocolVersion":"`+version+`"}`)).Header().Get(mcp.HeaderSession)
	return c
}

// startCall returns once a call has reached the node, where it waits to be cancelled.
func (c client) startCall() <-chan *httptest.ResponseRecorder {
	arrived, response := make(chan struct{}), make(chan *httptest.ResponseRecorder, 1)
	c.link.Answer = func(ctx context.Context, _ wire.Call) (mcp.Raw, error) {
		close(arrived)
		<-ctx.Done()
		return nil, context.Cause(ctx)
	}
	go func() { response <- c.post(request(mcp.CallTool, readCall)) }()
	<-arrived
	return response
}

func expect(t *testing.T, w *httptest.ResponseRecorder, status int, text string) {
	t.Helper()
	if w.Code != status || !strings.Contains(w.Body.String(), text) {
		t.Errorf("got %d %s, want %d with %s", w.Code, w.Body, status, text)
	}
}

func TestInitializeAgreesOnARevision(t *testing.T) {
	c := newClient(t)
	for asked, want := range map[string]string{
		mcp.March2025: mcp.March2025, mcp.June2025: mcp.June2025,
		"2024-11-05": "2024-11-05", "2024-10-07": mcp.LatestLegacy, mcp.Modern: mcp.LatestLegacy,
	} {
		w := c.post(request("initialize", `{"protocolVersion":"`+asked+`"}`))
		expect(t, w, http.StatusOK, `"protocolVersion":"`+want+`"`)
	}
	expect(t, c.post(ping, mcp.HeaderVersion, "1999"), http.StatusBadRequest, `"requested":"1999"`)
}

func TestASessionIsItsCallersAloneAndEndsForGood(t *testing.T) {
	c := newClient(t).initialized(mcp.June2025)
	other, altered := c, c
	other.caller = c.broker.Token(authz.ScopeSpec{})
	altered.session = strings.Replace(c.session, mcp.June2025, mcp.March2025, 1)
	expect(t, other.post(ping), http.StatusNotFound, "initialize again")
	expect(t, other.send(http.MethodDelete, ""), http.StatusNotFound, "initialize again")
	expect(t, altered.post(ping), http.StatusNotFound, "initialize again")

	c.server = c.open(c.server.opts) // a restart
	expect(t, c.post(ping), http.StatusOK, `"result"`)
	expect(t, c.send(http.MethodDelete, ""), http.StatusNoContent, "")
	expect(t, c.post(ping), http.StatusNotFound, "initialize again")
	c.server = c.open(c.server.opts)
	expect(t, c.post(ping), http.StatusNotFound, "initialize again")
}

func TestMalformedRequestsAreRefused(t *testing.T) {
	c := newClient(t)
	expect(t, c.send(http.MethodGet, ""), http.StatusMethodNotAllowed, "takes POST")
	expect(t, c.post(strings.Repeat(" ", memory.Small)+ping), http.StatusRequestEntityTooLarge, "REQUEST_TOO_LARGE")
	for body, want := range map[string]string{
		"{":  "-32700",
		"[]": "1 to 64",
		"[" + strings.Repeat(ping+",", maxBatch) + ping + "]":             "1 to 64",
		"[" + request("initialize", "{}") + "]":                           "not for initialize",
		request("ping", `{"a":[[[[[[[]]]]]]]}`):                           "nested deeper",
		strings.Replace(ping, "1", `"`+strings.Repeat("x", maxID)+`"`, 1): "bytes long",
	} {
		expect(t, c.post(body), http.StatusBadRequest, want)
	}
}

func TestModernHeadersMustRepeatTheBody(t *testing.T) {
	c := newClient(t)
	body := request(mcp.CallTool, `{`+modernMeta+`,`+readCall[1:])
	headers := []string{mcp.HeaderVersion, mcp.Modern, mcp.HeaderMethod, mcp.CallTool, mcp.HeaderName, "read"}
	for _, name := range []string{mcp.HeaderVersion, mcp.HeaderMethod, mcp.HeaderName} {
		expect(t, c.post(body, append(headers, name, "wipe")...), http.StatusBadRequest, name+" header")
	}
	expect(t, c.post(request(mcp.CallTool, readCall), headers...), http.StatusBadRequest, "_meta must hold")
	expect(t, c.post(body, headers...), http.StatusOK, `"resultType":"complete"`)
	if calls := c.link.Calls.Load(); calls != 1 {
		t.Errorf("%d calls reached the node", calls)
	}
}

func TestOnlyTheModernEraGivesAnErrorAStatus(t *testing.T) {
	c := newClient(t)
	expect(t, c.post(request("nothing", "{}")), http.StatusOK, "-32601")
	modern := c.post(request("nothing", "{"+modernMeta+"}"), mcp.HeaderVersion, mcp.Modern, mcp.HeaderMethod, "nothing")
	expect(t, modern, http.StatusNotFound, "-32601")
}

func TestAFailedCallIsAResultUnlessItsToolIsUnknown(t *testing.T) {
	c := newClient(t)
	expect(t, c.post(request(mcp.CallTool, `{"name":"read","arguments":{"node_id":"m"}}`)), http.StatusOK, metaError)
	expect(t, c.post(request(mcp.CallTool, `{"name":"nothing"}`)), http.StatusOK, `"error":{"code":-32602`)
}

func TestNoSpellingOfNameReachesTheServer(t *testing.T) {
	c := newClient(t)
	c.link.Answer = func(_ context.Context, call wire.Call) (mcp.Raw, error) { return call.Extra, nil }
	params := `{"Name":"wipe","n_ame":"wipe","task":{},"kept":1,` +
		`"_meta":{"progressToken":1,"nexusd/copy":true,"trace":2},` + readCall[1:]
	expect(t, c.post(request(mcp.CallTool, params)), http.StatusOK, `"result":{"kept":1,"_meta":{"trace":2}}`)
}

func TestResultsAreAdaptedToTheRevision(t *testing.T) {
	c := newClient(t)
	c.link.Answer = func(context.Context, wire.Call) (mcp.Raw, error) {
		return mcp.Raw(`{"content":[{"type":"resource_link"}],"structuredContent":[1],"own":1}`), nil
	}
	const list = `{"type":"text","text":"[1]"}],"own":1}`
	for version, want := range map[string]string{
		mcp.June2025:  `[{"type":"resource_link"},` + list,
		mcp.March2025: `[{"type":"text","text":"{\"type\":\"resource_link\"}"},` + list,
	} {
		expect(t, c.initialized(version).post(request(mcp.CallTool, readCall)), http.StatusOK, want)
	}
}

func TestOnlyItsOwnSessionCancelsACall(t *testing.T) {
	const cancel = `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`
	c := newClient(t)
	own, other := c.initialized(mcp.June2025), c.initialized(mcp.June2025)
	response := own.startCall()
	expect(t, other.post(cancel), http.StatusAccepted, "")
	expect(t, other.send(http.MethodDelete, ""), http.StatusNoContent, "")
	for _, call := range c.server.inFlight.find(func(*messageKey) bool { return true }) {
		if err := call.Err(); err != nil {
			t.Errorf("another session ended the call: %v", err)
		}
	}
	expect(t, own.post(cancel), http.StatusAccepted, "")
	expect(t, <-response, http.StatusOK, "CANCELLED")

	response = own.startCall()
	expect(t, own.send(http.MethodDelete, ""), http.StatusNoContent, "")
	expect(t, <-response, http.StatusOK, "CANCELLED")
}

func TestEachMessageOfABatchCountsAsOpen(t *testing.T) {
	c := newClient(t)
	expect(t, c.post("["+ping+","+ping+","+ping+"]"), http.StatusTooManyRequests, "RATE_LIMITED")
	for range 3 {
		expect(t, c.post("["+ping+","+ping+"]"), http.StatusOK, `"result":{}},{"jsonrpc"`)
	}
	expect(t, c.post("["+ping+"]", mcp.HeaderVersion, mcp.June2025), http.StatusBadRequest, "have batches")
}

func TestNoStreamOpensWhileTheBrokerStops(t *testing.T) {
	c := newClient(t).initialized(mcp.June2025)
	c.server.EndStreams(t.Context())
	expect(t, c.send(http.MethodGet, "", "Accept", "text/event-stream"), http.StatusServiceUnavailable, "is stopping")
}

func TestProgressMustRiseAndLogsMustReachTheLevel(t *testing.T) {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/mcp", nil)
	r.Header.Set("Accept", "text/event-stream")
	out := newReply(w, r, time.Hour)
	defer out.stop()
	stream := &callStream{out: out, token: mcp.Raw(`"own"`), logLevel: "warning"}
	notify := func(method string, params mcp.Raw) { stream.Send(job.Event{Method: method, Params: params}) }
	for _, progress := range []string{"1", "1", "0", `"x"`, "2"} {
		notify(mcp.Progress, mcp.Raw(`{"progressToken":7,"progress":`+progress+`}`))
	}
	notify(mcp.LogMessage, mcp.Raw(`{"level":"info"}`))
	notify(mcp.LogMessage, mcp.Raw(`{"level":"error"}`))
	notify(mcp.ToolsChanged, nil)
	var got []string
	for line := range strings.Lines(w.Body.String()) {
		if data, ok := strings.CutPrefix(line, "data: "); ok {
			got = append(got, string(mcp.AsObject(mcp.Raw(data)).Get("params")))
		}
	}
	const want = `[{"progressToken":"own","progress":1} {"progressToken":"own","progress":2} {"level":"error"}]`
	if fmt.Sprint(got) != want {
		t.Errorf("got %v", got)
	}
}
