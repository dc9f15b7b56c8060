package servers

import (
	"context"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAServersEndpointPresentsAllOfIt(t *testing.T) {
	withEachFullServer(t, func(t *testing.T, b *testbed.Broker, _ *testbed.Node) {
		ctx := t.Context()
		for _, era := range []string{mock.ModernRevision, mock.LegacyRevision} {
			session := b.AtServer("n", "s").SDKSession(era, nil)
			check.Contains(t, must.Encode(session.InitializeResult()), `"name":"full"`, "Mind the secret_tool.",
				`"subscribe":true`, `"completions":{}`, `"logging":{}`)
			check.Lacks(t, must.Encode(must.Get(session.ListTools(ctx, nil))), "node_id", "fleet_call")
			check.Equal(t, "tool", testbed.SDKText(t, session, &sdk.CallToolParams{Name: "chatter"}), "done")
			check.Contains(t, must.Encode([]any{
				must.Get(session.ListPrompts(ctx, nil)),
				must.Get(session.GetPrompt(ctx,
					&sdk.GetPromptParams{Name: "greet", Arguments: map[string]string{"who": "Ada"}})),
				must.Get(session.ListResources(ctx, nil)), must.Get(session.ListResourceTemplates(ctx, nil)),
				must.Get(session.ReadResource(ctx, &sdk.ReadResourceParams{URI: "page://7"})),
				must.Get(session.Complete(ctx, &sdk.CompleteParams{
					Ref:      &sdk.CompleteReference{Type: "ref/prompt", Name: "greet"},
					Argument: sdk.CompleteParamsArgument{Name: "who", Value: "A"},
				})),
			}), `"name":"greet"`, "Greet Ada", mock.NoteURI, "page://{n}", "text of page://7", `"values":["Ada"]`)
		}
		modernRead := b.AtServer("n", "s").PostMCP(testbed.RPC("1", "resources/read",
			`{"uri":"page://1",`+testbed.ModernMeta+`}`), testbed.ModernHeaders("resources/read", "page://1")...)
		check.Contains(t, modernRead.Body, `"cacheScope":"private"`, `"ttlMs":0`, `"resultType":"complete"`)
		check.Lacks(t, b.AtServer("n", "s").PostMCP(testbed.RPC("1", "resources/read", `{"uri":"page://1"}`)).Body,
			"cacheScope", "resultType")
		check.Eventually(t, "the audit records", func() bool {
			return strings.Count(must.Encode(b.AuditRecords("")), `"action":"resources/read","node":"n"`) == 4
		})
		check.Lacks(t, must.Encode(b.AuditRecords("")), "page://", "Ada")
	})
}

func TestLogMessagesFollowEachClientsOwnLevel(t *testing.T) {
	withEachFullServer(t, func(t *testing.T, b *testbed.Broker, _ *testbed.Node) {
		at := b.AtServer("n", "s")
		modern := func(meta string) string {
			params := `{"name":"chatter",` + strings.TrimSuffix(testbed.ModernMeta, "}") + meta + `}}`
			return at.PostMCP(testbed.RPC("1", "tools/call", params),
				append(testbed.ModernHeaders("tools/call", "chatter"), "Accept", "text/event-stream")...).Body
		}
		check.Contains(t, modern(`,"io.modelcontextprotocol/logLevel":"debug"`), "said at debug", "said at error")
		check.Lacks(t, modern(""), "said at")
		session := at.Initialize("{}")
		check.Contains(t, at.PostMCP(testbed.RPC("1", "logging/setLevel", `{"level":"warning"}`), session...).Body,
			`"result":{}`)
		said := at.PostMCP(testbed.ToolCall("2", "chatter", "{}"), session...).Body
		check.Contains(t, said, "said at error")
		check.Lacks(t, said, "said at debug")
	})
}

func TestANarrowedCredentialGetsItsToolsThereAndNothingElse(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full"))
	b.NewNode("other", testbed.WithTools(mock.Echo))
	for want, scope := range map[string]authz.ScopeSpec{
		"chatter counts": {ReadOnly: true}, "ask": {Tools: []string{"as*"}},
	} {
		at := b.ScopedToken(want, scope).AtServer("n", "s")
		check.Equal(t, "tools", at.ToolNames(), want)
		initialized := at.PostMCP(testbed.RPC("1", "initialize", "{}")).Body
		check.Contains(t, initialized, `"capabilities":{"tools":{"listChanged":true},"resources":{},"tasks":`)
		check.Lacks(t, initialized, "secret_tool")
		check.Equal(t, "a tool outside the scope", at.Call("secret_tool", "{}").Error.Code, -32602)
		for _, method := range []string{
			"prompts/list", "prompts/get", "resources/subscribe", "completion/complete", "logging/setLevel",
		} {
			check.Contains(t,
				at.PostMCP(testbed.RPC("1", method, `{"name":"greet","uri":"`+mock.NoteURI+`","level":"debug"}`),
					at.Initialize("{}")...).Body, `"code":-32601`)
		}
		for method, want := range map[string]string{
			"resources/list": `"resources":[]`, "resources/templates/list": `"resourceTemplates":[]`,
			"resources/read": `"code":-32002`,
		} {
			check.Contains(t, at.PostMCP(testbed.RPC("1", method, `{"uri":"`+mock.NoteURI+`"}`)).Body, want)
		}
		check.Lacks(t, at.PostMCP(testbed.ToolCall("1", "chatter", "{}"), at.Initialize("{}")...).Body, "said at")
	}
	absent := b.AtServer("n", "absent").PostMCP(testbed.RPC("1", "ping", "{}"))
	check.Equal(t, "an unknown server", absent.Status, http.StatusNotFound)
	for name, scope := range map[string]authz.ScopeSpec{
		"by node": {Nodes: []string{"other"}}, "by tool": {Tools: []string{"echo"}},
	} {
		hidden := b.ScopedToken(name, scope).AtServer("n", "s").PostMCP(testbed.RPC("1", "ping", "{}"))
		check.Equal(t, "a server outside the scope", hidden.Body, strings.Replace(absent.Body, "absent", "s", 1))
	}
	check.Equal(t, "no token",
		b.WithToken("").AtServer("n", "s").PostMCP(testbed.RPC("1", "ping", "{}")).Status, http.StatusUnauthorized)
	check.Equal(t, "the node's own server",
		b.AtServer("other", "agentlink").Call("echo", `{"node_id":1}`).Text(t), `{"node_id":1}`)
	b.ChangeNode("n", fleet.Change{Enabled: new(false)})
	check.Equal(t, "a disabled node",
		b.AtServer("n", "s").PostMCP(testbed.RPC("1", "ping", "{}")).Status, http.StatusNotFound)
}

func TestAServersEndpointKeepsItsOwnNames(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	long := strings.Repeat("long.", 12)
	odd := `{"name":"` + long + `","inputSchema":{"type":"object","properties":{"$top":{"type":"array"}}}}`
	b.NewNode("n",
		testbed.WithServers(mock.LegacyServer("a", mock.Definition("same"), mock.Definition("agentdock_context"), odd),
			mock.LegacyServer("b", mock.Definition("same"))))
	check.Eventually(t, "the tools", func() bool { return len(strings.Fields(b.ToolNames())) == 4 })
	check.Equal(t, "on its own endpoint", b.AtServer("n", "a").ToolNames(), "agentdock_context "+long+" same")
	check.Contains(t, b.AtServer("n", "a").Call("agentdock_context", "{}").Text(t), `{"name":"agentdock_context"`)
	check.Contains(t, b.AtServer("n", "a").ListTools(), `"$top":{"type":"array","items":{}}`)

	short := slices.MaxFunc(strings.Fields(b.ToolNames()), func(a, b string) int { return len(a) - len(b) })
	check.Equal(t, "on /mcp", len(short) == 40 && !strings.Contains(short, "."), true)
	for _, name := range []string{short, long} {
		check.Contains(t, b.Call(name, `{"node_id":"n","_top":[1]}`).Text(t),
			`{"name":"`+long+`","arguments":{"$top":[1]}}`)
	}
}

// notices collects what the official client is told.
type notices struct{ check.Transcript }

func (n *notices) options() *sdk.ClientOptions {
	note := func(what string) { _, _ = n.Write([]byte(what + "\n")) }
	return &sdk.ClientOptions{
		ToolListChangedHandler:   func(context.Context, *sdk.ToolListChangedRequest) { note("tools") },
		PromptListChangedHandler: func(context.Context, *sdk.PromptListChangedRequest) { note("prompts") },
		ResourceUpdatedHandler: func(_ context.Context, r *sdk.ResourceUpdatedNotificationRequest) {
			note(r.Params.URI)
		},
	}
}

func TestSubscriptionsAndListChangesCrossTheTunnel(t *testing.T) {
	withEachFullServer(t, func(t *testing.T, b *testbed.Broker, _ *testbed.Node) {
		var modern, old, bystander notices
		sessions := []*sdk.ClientSession{
			b.AtServer("n", "s").SDKSession(mock.ModernRevision,
				modern.options()), b.AtServer("n", "s").SDKSession(mock.LegacyRevision, old.options()),
		}
		b.AtServer("n", "s").SDKSession(mock.LegacyRevision, bystander.options())
		for _, session := range sessions {
			must.Do(session.Subscribe(t.Context(), &sdk.SubscribeParams{URI: mock.NoteURI}))
		}
		b.AwaitCounts("subscribed 1, held 0, released 0")
		// The official client does not wait for its subscription's acknowledgement.
		check.Eventually(t, "an update", func() bool {
			b.Call("secret_tool", `{"node_id":"n"}`).Text(t)
			time.Sleep(30 * time.Millisecond) // the official server reports a change once they pause
			return strings.Contains(modern.String(), mock.NoteURI) && strings.Contains(modern.String(), "prompts")
		})
		for _, told := range []*notices{&modern, &old, &bystander} {
			told.Await(t, "tools")
			told.Await(t, "prompts")
		}
		old.Await(t, mock.NoteURI)
		check.Lacks(t, bystander.String(), mock.NoteURI)
		for _, session := range sessions {
			must.Do(session.Unsubscribe(t.Context(), &sdk.UnsubscribeParams{URI: mock.NoteURI}))
		}
		b.AwaitCounts("subscribed 0, held 0, released 0")
	})
}

// withEachFullServer runs a test with the server "s" on the node "n", in each era and over each transport.
func withEachFullServer(t *testing.T, test func(t *testing.T, b *testbed.Broker, n *testbed.Node)) {
	t.Parallel()
	for _, kind := range []string{"full", "full-legacy", "modern HTTP", "legacy HTTP"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			config := mock.StdioServer("s", kind)
			if stateless := kind == "modern HTTP"; stateless || kind == "legacy HTTP" {
				server := mock.NewFullServer(false)
				listener := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server {
					return server
				}, &sdk.StreamableHTTPOptions{Stateless: stateless}))
				t.Cleanup(func() {
					for session := range server.Sessions() {
						_ = session.Close()
					}
					listener.Close()
				})
				config = mcpconfig.Server{Name: "s", URL: listener.URL}
			}
			b := testbed.NewBroker(t)
			test(t, b, b.NewFullNode(config))
		})
	}
}
