package e2e

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

// client speaks plain HTTP to a broker, and shares no code with it.
type client struct {
	t     *testing.T
	http  *http.Client
	url   string
	token string
}

// at returns a client whose /mcp is that of one server.
func (c client) at(node, server string) client {
	c.url += "/nodes/" + node + "/" + server
	return c
}

func (c client) as(token string) client {
	c.token = token
	return c
}

type response struct {
	protocol string
	status   int
	header   http.Header
	body     string
	err      error
}

// open takes a path or a whole URL. The headers are names and values in turn.
func (c client) open(ctx context.Context, method, target, body string, headers ...string) (*http.Response, error) {
	if strings.HasPrefix(target, "/") {
		target = c.url + target
	}
	req := value(http.NewRequestWithContext(ctx, method, target, strings.NewReader(body)))
	if c.token != "" {
		req.Header.Set("Authorization", "Bearer "+c.token)
	}
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	req.Host = cmp.Or(req.Header.Get("Host"), req.Host)
	return c.http.Do(req)
}

func (c client) doContext(ctx context.Context, method, target, body string, headers ...string) response {
	ctx, cancel := context.WithTimeout(ctx, 2*timeout)
	defer cancel()
	resp, err := c.open(ctx, method, target, body, headers...)
	if err != nil {
		return response{err: err}
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(resp.Body)
	return response{resp.Proto, resp.StatusCode, resp.Header, string(data), err}
}

func (c client) do(method, target, body string, headers ...string) response {
	return c.doContext(context.Background(), method, target, body, headers...)
}

func (c client) get(target string, headers ...string) response {
	return c.do(http.MethodGet, target, "", headers...)
}

func (c client) post(body string, headers ...string) response {
	return c.do(http.MethodPost, "/mcp", body, headers...)
}

func rpc(id, method, params string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":%s,"method":%q,"params":%s}`, id, method, params)
}

func toolCall(id, tool, arguments string) string {
	return rpc(id, "tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s}`, tool, arguments))
}

const modernMeta = `"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{}}`

func modernHeaders(method, name string) []string {
	return []string{"Mcp-Protocol-Version", "2026-07-28", "Mcp-Method", method, "Mcp-Name", name}
}

func (c client) callModern(ctx context.Context, tool, arguments string) response {
	body := rpc("1", "tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s,%s}`, tool, arguments, modernMeta))
	return c.doContext(ctx, http.MethodPost, "/mcp", body, modernHeaders("tools/call", tool)...)
}

// outcome is the answer to a tool call.
type outcome struct {
	response
	Result struct {
		Content           []struct{ Text string }
		StructuredContent json.RawMessage
		IsError           bool
	}
	Error *struct {
		Code    int
		Message string
	}
}

func (c client) call(tool, arguments string) outcome {
	resp := c.post(toolCall("1", tool, arguments), "Mcp-Protocol-Version", "2025-11-25")
	var o outcome
	if resp.err == nil && json.Unmarshal([]byte(resp.body), &o) != nil {
		resp.err = fmt.Errorf("not a JSON-RPC answer: %d %.200s", resp.status, resp.body)
	}
	o.response = resp
	return o
}

func (c client) callAsync(tool, arguments string) <-chan outcome {
	return async(func() outcome { return c.call(tool, arguments) })
}

func (o outcome) succeeded() bool {
	return o.err == nil && o.status == http.StatusOK && o.Error == nil && !o.Result.IsError && len(o.Result.Content) > 0
}

// text is the first text of a call that must have succeeded.
func (o outcome) text(t *testing.T) string {
	t.Helper()
	if !o.succeeded() {
		t.Fatalf("the call failed: %v %d %.1000s", o.err, o.status, o.body)
	}
	return o.Result.Content[0].Text
}

// fails demands a failed result whose text has these parts.
func (o outcome) fails(t *testing.T, parts ...string) {
	t.Helper()
	if o.err != nil || !o.Result.IsError || o.Result.StructuredContent != nil {
		t.Fatalf("want a failed result without structuredContent, got: %v %d %.1000s", o.err, o.status, o.body)
	}
	contains(t, o.Result.Content[0].Text, parts...)
}

func (c client) list() string { return c.post(rpc("1", "tools/list", "{}")).body }

func (c client) definitions() map[string]json.RawMessage {
	definitions := map[string]json.RawMessage{}
	for _, tool := range decode[struct {
		Result struct{ Tools []json.RawMessage }
	}](c.list()).Result.Tools {
		definitions[decode[struct{ Name string }](string(tool)).Name] = tool
	}
	return definitions
}

// names is allNames without the fleet tools, which every list on /mcp has.
func (c client) names() string {
	return strings.Replace(c.allNames(), " fleet_call fleet_result fleet_tools", "", 1)
}

// allNames returns the listed tools in their order, joined by spaces.
func (c client) allNames() string {
	var names []string
	for _, tool := range decode[struct {
		Result struct{ Tools []struct{ Name string } }
	}](c.list()).Result.Tools {
		names = append(names, tool.Name)
	}
	return strings.Join(names, " ")
}

func (c client) awaitNames(want string) {
	c.t.Helper()
	eventually(c.t, "the tools "+want, func() bool { return c.names() == want })
}

func (c client) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+c.token)
	return c.http.Transport.RoundTrip(r)
}

// sdkSession connects the official Go client.
func (c client) sdkSession(version string, opts *sdk.ClientOptions) *sdk.ClientSession {
	c.t.Helper()
	transport := &sdk.StreamableClientTransport{Endpoint: c.url + "/mcp", HTTPClient: &http.Client{Transport: c}}
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test", Version: "1"}, opts).
		Connect(context.Background(), transport, &sdk.ClientSessionOptions{ProtocolVersion: version})
	if err != nil {
		c.t.Fatalf("connect as %s: %v", version, err)
	}
	c.t.Cleanup(func() { _ = session.Close() })
	equal(c.t, "negotiated version", session.InitializeResult().ProtocolVersion, version)
	return session
}

func sdkText(t *testing.T, session *sdk.ClientSession, params *sdk.CallToolParams) string {
	t.Helper()
	result, err := session.CallTool(context.Background(), params)
	if err != nil || result.IsError {
		t.Fatalf("%s: %v %s", params.Name, err, encode(result))
	}
	return result.Content[0].(*sdk.TextContent).Text
}
