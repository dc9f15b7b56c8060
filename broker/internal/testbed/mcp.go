package testbed

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// PostMCP posts a body to /mcp.
func (c Client) PostMCP(body string, headers ...string) Response {
	return c.Do(http.MethodPost, "/mcp", body, headers...)
}

// RPC returns a JSON-RPC request. id and params are JSON.
func RPC(id, method, params string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":%s,"method":%q,"params":%s}`, id, method, params)
}

// ToolCall returns a legacy tools/call request. id and arguments are JSON.
func ToolCall(id, tool, arguments string) string {
	return RPC(id, "tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s}`, tool, arguments))
}

// ModernMeta is the member that the params of every modern request need.
const ModernMeta = `"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28",` +
	`"io.modelcontextprotocol/clientCapabilities":{}}`

// ModernHeaders returns the headers that a modern request needs.
func ModernHeaders(method, name string) []string {
	return []string{"Mcp-Protocol-Version", "2026-07-28", "Mcp-Method", method, "Mcp-Name", name}
}

// CallModern calls a tool in the modern revision, where the end of ctx cancels the call.
func (c Client) CallModern(ctx context.Context, tool, arguments string) Response {
	body := RPC("1", "tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s,%s}`, tool, arguments, ModernMeta))
	return c.DoContext(ctx, http.MethodPost, "/mcp", body, ModernHeaders("tools/call", tool)...)
}

// CallResult is the answer to a tool call.
type CallResult struct {
	Response `json:"-"`
	Result   struct {
		Content           []struct{ Text string }
		StructuredContent json.RawMessage
		IsError           bool
	}
	Error *struct {
		Code    int
		Message string
	}
}

// Call calls a tool in the last legacy revision, without a session.
func (c Client) Call(tool, arguments string) CallResult {
	resp := c.PostMCP(ToolCall("1", tool, arguments), "Mcp-Protocol-Version", "2025-11-25")
	var r CallResult
	if resp.Err == nil && json.Unmarshal([]byte(resp.Body), &r) != nil {
		resp.Err = fmt.Errorf("not a JSON-RPC answer: %d %.200s", resp.Status, resp.Body)
	}
	r.Response = resp
	return r
}

// CallAsync is Call in a goroutine.
func (c Client) CallAsync(tool, arguments string) <-chan CallResult {
	return Async(func() CallResult { return c.Call(tool, arguments) })
}

// Succeeded reports whether the call has a result with content, and no error.
func (r CallResult) Succeeded() bool {
	return r.Err == nil && r.Status == http.StatusOK && r.Error == nil && !r.Result.IsError && len(r.Result.Content) > 0
}

// Text is the first text of a call that must have succeeded.
func (r CallResult) Text(t *testing.T) string {
	t.Helper()
	if !r.Succeeded() {
		t.Fatalf("the call failed: %v %d %.1000s", r.Err, r.Status, r.Body)
	}
	return r.Result.Content[0].Text
}

// Fails expects a failed result whose text has these parts.
func (r CallResult) Fails(t *testing.T, parts ...string) {
	t.Helper()
	if r.Err != nil || !r.Result.IsError || r.Result.StructuredContent != nil {
		t.Fatalf("want a failed result without structuredContent, got: %v %d %.1000s", r.Err, r.Status, r.Body)
	}
	check.Contains(t, r.Result.Content[0].Text, parts...)
}

// ListTools returns the answer to tools/list.
func (c Client) ListTools() string { return c.PostMCP(RPC("1", "tools/list", "{}")).Body }

// ToolDefinitions returns the listed tools by name.
func (c Client) ToolDefinitions() map[string]json.RawMessage {
	definitions := map[string]json.RawMessage{}
	for _, tool := range must.Decode[struct {
		Result struct{ Tools []json.RawMessage }
	}](c.ListTools()).Result.Tools {
		definitions[must.Decode[struct{ Name string }](string(tool)).Name] = tool
	}
	return definitions
}

// ToolNames is AllToolNames without the fleet tools, which every list on /mcp has.
func (c Client) ToolNames() string {
	return strings.Replace(c.AllToolNames(), " fleet_call fleet_result fleet_tools", "", 1)
}

// AllToolNames returns the listed tools in their order, joined by spaces.
func (c Client) AllToolNames() string {
	var names []string
	for _, tool := range must.Decode[struct {
		Result struct{ Tools []struct{ Name string } }
	}](c.ListTools()).Result.Tools {
		names = append(names, tool.Name)
	}
	return strings.Join(names, " ")
}

// AwaitTools waits until ToolNames returns want. A new node's tools are listed a moment before it is online.
func (c Client) AwaitTools(want string) {
	c.T.Helper()
	check.Eventually(c.T, "the tools "+want, func() bool { return c.ToolNames() == want })
}

// SDKSession connects the official Go client.
func (c Client) SDKSession(version string, opts *sdk.ClientOptions) *sdk.ClientSession {
	c.T.Helper()
	transport := &sdk.StreamableClientTransport{Endpoint: c.URL + "/mcp", HTTPClient: &http.Client{Transport: c}}
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test", Version: "1"}, opts).Connect(context.Background(),
		transport, &sdk.ClientSessionOptions{ProtocolVersion: version})
	if err != nil {
		c.T.Fatalf("connect as %s: %v", version, err)
	}
	c.T.Cleanup(func() { _ = session.Close() })
	check.Equal(c.T, "negotiated version", session.InitializeResult().ProtocolVersion, version)
	return session
}

// SDKText calls a tool with the official client, and returns the first text of its result, which must be no error.
func SDKText(t *testing.T, session *sdk.ClientSession, params *sdk.CallToolParams) string {
	t.Helper()
	result, err := session.CallTool(context.Background(), params)
	if err != nil || result.IsError {
		t.Fatalf("%s: %v %s", params.Name, err, must.Encode(result))
	}
	return result.Content[0].(*sdk.TextContent).Text
}

// Accepts reports whether the client's endpoint accepts a token.
func (c Client) Accepts(token string) bool {
	return c.WithToken(token).PostMCP(RPC("1", "tools/list", "{}")).Status == http.StatusOK
}

// SessionWorks reports whether a legacy session answers a ping.
func (c Client) SessionWorks(session []string) bool {
	return c.PostMCP(RPC("1", "ping", "{}"), session...).Status == http.StatusOK
}

// Revisions are the MCP revisions that the broker speaks.
var Revisions = []string{"2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"}

// NewSession is Initialize for a client that has no capabilities and accepts no event streams.
func (c Client) NewSession() []string {
	return []string{
		"Mcp-Session-Id",
		c.PostMCP(RPC("0", "initialize", `{"protocolVersion":"2025-11-25"}`)).Header.Get("Mcp-Session-Id"),
	}
}

// CancelFirst cancels a legacy session's request with the id 1.
const CancelFirst = `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`

// HasTool reports whether a tool exists for c, and checks that each way to it agrees.
func (c Client) HasTool(tool string) bool {
	c.T.Helper()
	_, listed := c.ToolDefinitions()[tool]
	named := fmt.Sprintf(`{"tool":%q}`, tool)
	check.Equal(c.T, tool+" in fleet_tools", c.Call("fleet_tools", named).Succeeded(), listed)
	check.Equal(c.T, tool+" by a call", !strings.Contains(c.Call(tool, "{}").Body, "no tool named"), listed)
	check.Equal(c.T,
		tool+" by fleet_call", !strings.Contains(c.Call("fleet_call", named).Body, "no tool named"), listed)
	return listed
}

// Initialize starts a legacy session, and returns the headers of its requests.
func (c Client) Initialize(capabilities string) []string {
	initialized := c.PostMCP(RPC("0",
		"initialize", `{"protocolVersion":"`+mock.LegacyRevision+`","capabilities":`+capabilities+`}`))
	return []string{
		"Mcp-Session-Id", initialized.Header.Get("Mcp-Session-Id"), "Accept", "application/json, text/event-stream",
	}
}
