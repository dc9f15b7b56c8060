package operations

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/nexusd/nexusd/agentlink"
	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/fixture"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// newTracedBroker starts a broker that exports its spans at once.
func newTracedBroker(t *testing.T) (*testbed.Broker, *mock.Collector) {
	collector := mock.NewCollector(t)
	exporter := must.Get(otlptracehttp.New(t.Context(), otlptracehttp.WithEndpointURL(collector.URL+"/v1/traces")))
	provider := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter,
		sdktrace.WithBatchTimeout(5*time.Millisecond)))
	t.Cleanup(func() { must.Do(provider.Shutdown(context.Background())) })
	return testbed.NewBroker(t, testbed.FastHeartbeat, func(c *broker.Config) {
		c.Traces, c.Timing.Drain = provider, 0
	}), collector
}

var lastTrace atomic.Int64

func newTraceparent() string {
	n := lastTrace.Add(1)
	return fmt.Sprintf("00-ab%030x-cd%014x-01", n, n)
}

// tracedCall returns a legacy call with this trace context in its _meta.
func tracedCall(tool, arguments, traceparent, tracestate string) string {
	return testbed.RPC("7", "tools/call", fmt.Sprintf(
		`{"name":%q,"arguments":%s,"_meta":{"traceparent":%q,"tracestate":%q,"own":1}}`,
		tool, arguments, traceparent, tracestate))
}

const metaPage = "ui://meta/page"

// addMetaServer starts the node "n" with a server of the official SDK. Its tool "meta" answers with the request's
// _meta, as does that tool's page, and "refuse" with a JSON-RPC error that quotes its arguments.
func addMetaServer(b *testbed.Broker) {
	server := sdk.NewServer(&sdk.Implementation{Name: "meta", Version: "1"}, nil)
	schema := json.RawMessage(`{"type":"object"}`)
	server.AddResource(&sdk.Resource{Name: "page", URI: metaPage, MIMEType: "text/html;profile=mcp-app"},
		func(_ context.Context, r *sdk.ReadResourceRequest) (*sdk.ReadResourceResult, error) {
			page := &sdk.ResourceContents{URI: metaPage, Text: must.Encode(r.Params.Meta)}
			return &sdk.ReadResourceResult{Contents: []*sdk.ResourceContents{page}}, nil
		})
	app := sdk.Meta{"ui": map[string]string{"resourceUri": metaPage}}
	server.AddTool(&sdk.Tool{Name: "meta", InputSchema: schema, Meta: app},
		func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			return mock.TextResult(strings.ReplaceAll(must.Encode(r.Params.Meta), `"`, "")), nil
		})
	server.AddTool(&sdk.Tool{Name: "refuse", InputSchema: schema},
		func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			return nil, &jsonrpc.Error{Code: jsonrpc.CodeInvalidParams, Message: string(r.Params.Arguments)}
		})
	listener := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server },
		&sdk.StreamableHTTPOptions{Stateless: true}))
	b.T.Cleanup(listener.Close)
	b.NewNode("n", testbed.WithServers(mcpconfig.Server{Name: "s", URL: listener.URL}))
	b.AwaitTools("agentdock_context meta refuse")
}

func TestACallIsOneTraceFromTheClientToTheServer(t *testing.T) {
	t.Parallel()
	b, collector := newTracedBroker(t)
	addMetaServer(b)
	const shape = "tools/call meta(link(server))"
	parent, proxy := newTraceparent(), newTraceparent()
	answer := b.PostMCP(tracedCall("meta", "{}", parent, "a=b"),
		"Mcp-Protocol-Version", "2025-11-25", "traceparent", proxy).Body
	trace := collector.Await(parent, shape)
	call, link, server := trace.Find("tools/call meta"), trace.Find("link"), trace.Find("server")
	check.Contains(t, answer, "traceparent:"+link.Traceparent(), "tracestate:a=b", "own:1")
	check.Contains(t, call.Describe(), "SPAN_KIND_SERVER STATUS_CODE_UNSET", "mcp.method.name=tools/call ",
		"gen_ai.operation.name=execute_tool ", "gen_ai.tool.name=meta ", "mcp.protocol.version=2025-11-25 ",
		"jsonrpc.request.id=7 ", "nexusd.credential.name=everything ", "nexusd.node.name=n ")
	check.Contains(t, link.Describe(), "SPAN_KIND_CLIENT", "nexusd.server.name=s ")
	check.Equal(t, "links to the proxy's span", len(call.GetLinks()), 1)
	check.Equal(t,
		"the server's span is within the link's", link.GetStartTimeUnixNano() <= server.GetEndTimeUnixNano() &&
			server.GetStartTimeUnixNano() < server.GetEndTimeUnixNano(), true)

	parent = newTraceparent()
	answer = b.PostMCP(tracedCall("meta", "{}", "damaged", "a=b"), "traceparent", parent, "tracestate", "c=d").Body
	check.Contains(t, answer, collector.Await(parent, shape).Find("link").Traceparent(), "tracestate:c=d")

	parent = newTraceparent()
	b.WithToken(testbed.APIToken).Do(http.MethodPost, "/v1/tools/meta/call", "{}", "traceparent", parent)
	collector.Await(parent, shape)

	unsampled := strings.TrimSuffix(newTraceparent(), "1") + "0"
	answer = b.PostMCP(tracedCall("meta", "{}", unsampled, "")).Body
	check.Equal(t, answer, regexp.MustCompile(unsampled[:36]+`\w{16}-00`).MatchString(answer), true)

	own := regexp.MustCompile(`00-\w{32}-\w{16}-01`).FindString(b.Call("meta", "{}").Text(t))
	check.Eventually(t, "a trace that the broker began", func() bool { return len(collector.Trace(own)) == 3 })
	check.Equal(t, "spans of a call that was not sampled", len(collector.Trace(unsampled)), 0)
}

// The exporter refuses a whole batch, with other callers' spans, for one text that is not UTF-8.
func TestANameThatIsNotUTF8StillExports(t *testing.T) {
	t.Parallel()
	b, collector := newTracedBroker(t)
	parent := newTraceparent()
	b.WithToken(testbed.APIToken).Do(http.MethodPost, "/v1/tools/caf%E9/call", "{}", "traceparent", parent)
	check.Contains(t, collector.Await(parent, "tools/call").Find("tools/call").Describe(), "gen_ai.tool.name=caf")
}

func TestTheReadingOfAnAppsPageIsTraced(t *testing.T) {
	t.Parallel()
	b, collector := newTracedBroker(t)
	addMetaServer(b)
	parent := newTraceparent()
	answer := b.PostMCP(testbed.RPC("1", "resources/read", `{"uri":"`+metaPage+`"}`), "traceparent", parent).Body
	check.Contains(t, answer, collector.Await(parent, "resources/read(link(server))").Find("link").Traceparent())
}

func TestWithoutTracesTheClientsContextPassesAsItIs(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	addMetaServer(b)
	b.Install(testbed.Alpha)
	parent := newTraceparent()
	check.Contains(t, b.PostMCP(tracedCall("meta", "{}", parent, "a=b")).Body, "traceparent:"+parent, "tracestate:a=b")
	check.Lacks(t, b.Call("meta", "{}").Text(t), "traceparent")
	check.Contains(t, b.CallAlpha("trace").Text(t), "map[]")
}

func TestSpansHoldNoArgumentsResultsOrErrorTexts(t *testing.T) {
	t.Parallel()
	b, collector := newTracedBroker(t)
	addMetaServer(b)
	config := testbed.WithServers(mock.StdioServer("s", "full"))
	config.Tools = []agentlink.Tool{mock.Echo, mock.Mirror}
	b.NewNode("m", config)
	b.Install(testbed.Alpha)
	check.Eventually(t, "the server", func() bool { return strings.Contains(b.ListTools(), "chatter") })
	failed := must.Encode(map[string]string{"result": `{"isError":true,"content":[{"type":"text","text":"hunter2"}]}`})
	for _, c := range []struct{ tool, arguments, shape, described string }{
		{"echo", `{"a":"hunter2"}`, "tools/call echo(link(server))", "STATUS_CODE_UNSET"},
		{"mirror", failed, "tools/call mirror(link(server))", "error.type=tool_error"},
		{"refuse", `{"a":"hunter2"}`, "tools/call refuse(link(server))", "rpc.response.status_code=-32602"},
		{"echo", `{"node_id":"hunter2"}`, "tools/call", "error.type=UNKNOWN_NODE"},
		{"fleet_call", `{"tool":"hunter2"}`, "tools/call fleet_call", "error.type=NOT_FOUND"},
		{"absent", "{}", "tools/call", "STATUS_CODE_ERROR"},
	} {
		parent := newTraceparent()
		b.PostMCP(tracedCall(c.tool, c.arguments, parent, ""))
		name, _, _ := strings.Cut(c.shape, "(")
		check.Contains(t, collector.Await(parent, c.shape).Find(name).Describe(), c.described)
	}
	for _, c := range [][3]string{
		{"prompts/get", `{"name":"greet","arguments":{"who":"hunter2"}}`, "prompts/get greet(link(server))"},
		{"resources/read", `{"uri":"page://hunter2"}`, "resources/read(link(server))"},
	} {
		parent := newTraceparent()
		check.Contains(t, b.AtServer("m", "s").PostMCP(testbed.RPC("1", c[0], c[1]), "traceparent", parent).Body,
			"hunter2")
		collector.Await(parent, c[2])
	}
	check.Lacks(t, collector.Received.String(), "hunter2", b.Token)
}

func TestTheCallsOfPluginsFleetCallsAndCopiesStayInTheTrace(t *testing.T) {
	t.Parallel()
	b, collector := newTracedBroker(t)
	b.Install(testbed.Alpha)
	from, to := t.TempDir(), t.TempDir()
	must.Do(os.WriteFile(filepath.Join(from, "f"), []byte("text"), 0o600))
	b.NewNode("a", agentlink.Config{Tools: []agentlink.Tool{mock.Echo}, Shares: []string{from}})
	b.Transport = "quic"
	b.NewNode("b", agentlink.Config{Tools: []agentlink.Tool{mock.Echo}, WriteShares: []string{to}})
	traced := func(tool, arguments, shape string) (string, mock.Trace) {
		t.Helper()
		parent := newTraceparent()
		return b.PostMCP(tracedCall(tool, arguments, parent, "a=b")).Body, collector.Await(parent, shape)
	}
	const echo = "tools/call echo(link(server))"
	answer, trace := traced("alpha_do", `{"do":"trace"}`, "tools/call alpha_do(plugin)")
	check.Contains(t, answer, "map[traceparent:"+trace.Find("plugin").Traceparent()+" tracestate:a=b]")
	_, trace = traced("alpha_do", `{"do":"call","args":["echo","{\"node_id\":\"a\"}"]}`,
		"tools/call alpha_do(plugin("+echo+"))")
	check.Contains(t, trace.Find("tools/call echo").Describe(), "SPAN_KIND_INTERNAL", "nexusd.via=alpha ")
	traced("fleet_call", `{"tool":"echo","nodes":"*"}`, "tools/call fleet_call("+echo+", "+echo+")")
	traced("fleet_copy", must.Encode(map[string]string{
		"from_node": "a", "from_path": filepath.Join(from, "f"), "to_node": "b", "to_path": filepath.Join(to, "f"),
	}), "tools/call fleet_copy(tools/call fleet_copy("+
		"tools/call file_publish(link(server)), tools/call file_upload(link(server))))")
}

func TestEachHookOfAGuardIsASpanOfTheTrace(t *testing.T) {
	t.Parallel()
	b, collector := newTracedBroker(t)
	b.NewNode("n", testbed.WithTools(mock.Echo))
	handle := regexp.MustCompile(`job_[0-9a-f]+`)
	var stored string
	check.Eventually(t, "a handle", func() bool {
		stored = handle.FindString(b.Call("fleet_call", `{"tool":"echo","wait_seconds":0}`).Body)
		return stored != ""
	})
	fetch := `{"handle":"` + stored + `"}`
	b.Call("fleet_result", fetch).Text(t)
	b.Install(fixture.Options{Name: "alpha", Guards: []fixture.Guard{{Name: "g", Tools: []string{"echo"}}}})
	traced := func(tool, arguments, shape string) mock.Trace {
		t.Helper()
		parent := newTraceparent()
		b.PostMCP(tracedCall(tool, arguments, parent, ""))
		return collector.Await(parent, shape)
	}
	traced("echo", "{}", "tools/call echo(guard.after alpha.g, guard.before alpha.g, link(server))")
	traced("fleet_result", fetch, "tools/call fleet_result(guard.after alpha.g)")
	refused := traced("echo", `{"g":"call","a":"hunter2"}`,
		"tools/call echo(guard.before alpha.g(tools/call echo(link(server))))")
	check.Contains(t, refused.Find("guard.before alpha.g").Describe(), "error.type=REFUSED")
	check.Lacks(t, collector.Received.String(), "hunter2") // the guard's reason quotes it
}

func TestARepeatedCallInAnotherTraceUsesItsApproval(t *testing.T) {
	t.Parallel()
	b, collector := newTracedBroker(t)
	addMetaServer(b)
	careful := b.NewApprovalToken("careful")
	first, second := newTraceparent(), newTraceparent()
	ctx, leave := context.WithCancel(t.Context())
	testbed.Async(func() testbed.Response {
		return careful.DoContext(ctx, http.MethodPost, "/mcp", tracedCall("meta", "{}", first, "seen=yes"))
	})
	waiting := b.AwaitApprovals(1)[0]
	leave()
	check.Contains(t, collector.Await(first, "tools/call meta(approval)").Find("approval").Describe(), "NOT_APPROVED")
	b.Manage(http.MethodPost, "/v1/approvals/"+waiting.ID+"/allow", nil, nil)
	answer := careful.PostMCP(tracedCall("meta", "{}", second, "seen=no")).Body
	link := collector.Await(second, "tools/call meta(approval, link(server))").Find("link")
	check.Contains(t, answer, link.Traceparent(), "tracestate:seen=yes")
}

func TestAQuestionIsAnsweredInAnotherTrace(t *testing.T) {
	t.Parallel()
	b, collector := newTracedBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full-legacy"))
	round := func(more string) string {
		parent := newTraceparent()
		meta := strings.Replace(testbed.ModernMeta, "{}", `{"elicitation":{}},"traceparent":"`+parent+`"`, 1)
		defer collector.Await(parent, "tools/call ask(link(server))")
		return b.PostMCP(testbed.RPC("1", "tools/call", `{"name":"ask",`+more+meta+`}`),
			testbed.ModernHeaders("tools/call", "ask")...).Body
	}
	question := round("")
	state := regexp.MustCompile(`"requestState":"[^"]+"`).FindString(question)
	name := regexp.MustCompile(`"inputRequests":{("[^"]+")`).FindStringSubmatch(question)[1]
	check.Contains(t, round(state+`,"inputResponses":{`+name+`:{"action":"accept","content":{"name":"Ada"}}},`),
		"Hello, Ada")
}

func TestAJobStaysInItsTraceAcrossARestart(t *testing.T) {
	t.Parallel()
	b, collector := newTracedBroker(t)
	gate := mock.NewGate()
	b.NewNode("n", testbed.WithTools(gate.Tool()))
	parent := newTraceparent()
	handle := regexp.MustCompile(`job_[0-9a-f]+`).FindString(
		b.PostMCP(tracedCall("fleet_call", `{"tool":"wait","arguments":{"a":"mark"},"wait_seconds":0}`, parent, "")).
			Body)
	check.Receive(t, gate.Started)
	b.Restart()
	b.AwaitOnline("n", true)
	gate.Release()
	check.Contains(t, b.Call("fleet_result", `{"handle":"`+handle+`"}`).Text(t), "mark")
	collector.Await(parent, "tools/call fleet_call(tools/call wait(link), tools/call wait(link))")
	check.Equal(t, "further starts", len(gate.Started), 0)
}

func TestTheStandardVariablesExportTraces(t *testing.T) {
	t.Parallel()
	for protocol, path := range map[string]string{"http/protobuf": "/v1/traces", "grpc": "TraceService/Export"} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			collector := mock.NewCollector(t)
			d := testbed.NewDaemon(t, "OTEL_EXPORTER_OTLP_ENDPOINT="+collector.URL,
				"OTEL_EXPORTER_OTLP_PROTOCOL="+protocol,
				"OTEL_EXPORTER_OTLP_HEADERS=x-key=hunter2,Bearer hunter3",
				"OTEL_RESOURCE_ATTRIBUTES=site=attic,damaged", "OTEL_EXPORTER_OTLP_INSECURE=false", // the scheme wins
				"OTEL_BSP_SCHEDULE_DELAY=3600000") // so only the stop exports
			parent := newTraceparent()
			d.PostMCP(tracedCall("recall_search", `{"query":"x"}`, parent, ""))
			check.Equal(t, "the exit code", d.Process.Stop(syscall.SIGTERM), 0)
			collector.Await(parent, "tools/call recall_search(plugin)")
			check.Contains(t, collector.Received.String(), path, "X-Key:[hunter2]", `"nexusd"`, `"attic"`)
			check.Contains(t, d.Process.Output.String(), "an OTEL_ variable is wrong")
			check.Lacks(t, d.Process.Output.String(), "hunter")
		})
	}
}

func TestAStalledCollectorHoldsUpNoCallAndPluginsGetNoneOfItsSettings(t *testing.T) {
	t.Parallel()
	var asked atomic.Bool
	stalled := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		asked.Store(true)
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
	}))
	t.Cleanup(stalled.Close)
	d := testbed.NewDaemon(t, "OTEL_EXPORTER_OTLP_ENDPOINT="+stalled.URL, "OTEL_EXPORTER_OTLP_HEADERS=x-key=hunter2",
		"OTEL_EXPORTER_OTLP_TIMEOUT=3600000", "OTEL_BSP_EXPORT_TIMEOUT=3600000", "OTEL_BSP_MAX_QUEUE_SIZE=4",
		"OTEL_BSP_MAX_EXPORT_BATCH_SIZE=1")
	d.WriteFile("alpha", testbed.FixtureScript(testbed.Alpha, ""))
	d.Sh("chmod +x alpha && nexusd plugin install ./alpha")
	environment := d.CallAlpha("env").Text(t)
	check.Contains(t, environment, "PATH=")
	check.Lacks(t, environment, "OTEL_", "hunter2")
	check.Eventually(t, "an export", asked.Load)
	for range 20 {
		d.Call("fleet_tools", "{}").Text(t)
	}
	check.Equal(t, "the exit code", d.Process.Stop(syscall.SIGTERM), 0)
}
