package e2e

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

func TestAServersEndpointPresentsAllOfIt(t *testing.T) {
	withEachRichServer(t, func(t *testing.T, w *world, _ *node) {
		ctx := t.Context()
		for _, era := range []string{modernEra, legacyEra} {
			session := w.at("n", "s").sdkSession(era, nil)
			contains(t, encode(session.InitializeResult()), `"name":"rich"`, "Mind the secret_tool.",
				`"subscribe":true`, `"completions":{}`, `"logging":{}`)
			lacks(t, encode(value(session.ListTools(ctx, nil))), "node_id", "fleet_call")
			equal(t, "tool", sdkText(t, session, &sdk.CallToolParams{Name: "chatter"}), "done")
			contains(t, encode([]any{
				value(session.ListPrompts(ctx, nil)),
				value(session.GetPrompt(ctx,
					&sdk.GetPromptParams{Name: "greet", Arguments: map[string]string{"who": "Ada"}})),
				value(session.ListResources(ctx, nil)), value(session.ListResourceTemplates(ctx, nil)),
				value(session.ReadResource(ctx, &sdk.ReadResourceParams{URI: "page://7"})),
				value(session.Complete(ctx, &sdk.CompleteParams{
					Ref:      &sdk.CompleteReference{Type: "ref/prompt", Name: "greet"},
					Argument: sdk.CompleteParamsArgument{Name: "who", Value: "A"},
				})),
			}), `"name":"greet"`, "Greet Ada", noteURI, "page://{n}", "text of page://7", `"values":["Ada"]`)
		}
		modernRead := w.at("n", "s").post(rpc("1", "resources/read", `{"uri":"page://1",`+modernMeta+`}`),
			modernHeaders("resources/read", "page://1")...)
		contains(t, modernRead.body, `"cacheScope":"private"`, `"ttlMs":0`, `"resultType":"complete"`)
		lacks(t, w.at("n", "s").post(rpc("1", "resources/read", `{"uri":"page://1"}`)).body, "cacheScope", "resultType")
		eventually(t, "the audit records", func() bool {
			return strings.Count(encode(w.audited("")), `"action":"resources/read","node":"n"`) == 4
		})
		lacks(t, encode(w.audited("")), "page://", "Ada")
	})
}

func TestLogMessagesFollowEachClientsOwnLevel(t *testing.T) {
	withEachRichServer(t, func(t *testing.T, w *world, _ *node) {
		at := w.at("n", "s")
		modern := func(meta string) string {
			params := `{"name":"chatter",` + strings.TrimSuffix(modernMeta, "}") + meta + `}}`
			return at.post(rpc("1", "tools/call", params),
				append(modernHeaders("tools/call", "chatter"), "Accept", "text/event-stream")...).body
		}
		contains(t, modern(`,"io.modelcontextprotocol/logLevel":"debug"`), "said at debug", "said at error")
		lacks(t, modern(""), "said at")
		session := at.begin("{}")
		contains(t, at.post(rpc("1", "logging/setLevel", `{"level":"warning"}`), session...).body, `"result":{}`)
		said := at.post(toolCall("2", "chatter", "{}"), session...).body
		contains(t, said, "said at error")
		lacks(t, said, "said at debug")
	})
}

// begin starts a legacy session, and returns the headers of its requests.
func (c client) begin(capabilities string) []string {
	greeting := c.post(rpc("0", "initialize", `{"protocolVersion":"`+legacyEra+`","capabilities":`+capabilities+`}`))
	return []string{
		"Mcp-Session-Id", greeting.header.Get("Mcp-Session-Id"), "Accept", "application/json, text/event-stream",
	}
}

func TestANarrowedCredentialGetsItsToolsThereAndNothingElse(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newRichNode(child("s", "rich"))
	w.newNode("other", serving(echo))
	for want, scope := range map[string]authz.ScopeSpec{
		"chatter counts": {ReadOnly: true}, "ask": {Tools: []string{"as*"}},
	} {
		at := w.newToken(api.TokenRequest{Name: want, ScopeSpec: scope}).at("n", "s")
		equal(t, "tools", at.names(), want)
		greeting := at.post(rpc("1", "initialize", "{}")).body
		contains(t, greeting, `"capabilities":{"tools":{"listChanged":true}}`)
		lacks(t, greeting, "secret_tool")
		equal(t, "a tool outside the scope", at.call("secret_tool", "{}").Error.Code, -32602)
		for _, method := range []string{
			"prompts/list", "prompts/get", "resources/list", "resources/templates/list", "resources/read",
			"resources/subscribe", "completion/complete", "logging/setLevel",
		} {
			contains(t, at.post(rpc("1", method, `{"name":"greet","uri":"`+noteURI+`","level":"debug"}`),
				at.begin("{}")...).body, `"code":-32601`)
		}
		lacks(t, at.post(toolCall("1", "chatter", "{}"), at.begin("{}")...).body, "said at")
	}
	absent := w.at("n", "absent").post(rpc("1", "ping", "{}"))
	equal(t, "an unknown server", absent.status, http.StatusNotFound)
	for name, scope := range map[string]authz.ScopeSpec{
		"by node": {Nodes: []string{"other"}}, "by tool": {Tools: []string{"echo"}},
	} {
		hidden := w.newToken(api.TokenRequest{Name: name, ScopeSpec: scope}).at("n", "s").post(rpc("1", "ping", "{}"))
		equal(t, "a server outside the scope", hidden.body, strings.Replace(absent.body, "absent", "s", 1))
	}
	equal(t, "no token", w.as("").at("n", "s").post(rpc("1", "ping", "{}")).status, http.StatusUnauthorized)
	equal(t, "the node's own server", w.at("other", "agentlink").call("echo", `{"node_id":1}`).text(t), `{"node_id":1}`)
	contains(t, w.post(rpc("1", "prompts/list", "{}")).body, "/nodes/NODE/SERVER/mcp")
	w.change("n", fleet.Change{Enabled: new(false)})
	equal(t, "a disabled node", w.at("n", "s").post(rpc("1", "ping", "{}")).status, http.StatusNotFound)
}

func TestAServersEndpointKeepsItsOwnNames(t *testing.T) {
	t.Parallel()
	w, long := newWorld(t), strings.Repeat("long.", 12)
	odd := `{"name":"` + long + `","inputSchema":{"type":"object","properties":{"$top":{"type":"array"}}}}`
	w.newNode("n", attaching(legacy("a", definition("same"), definition("agentdock_context"), odd),
		legacy("b", definition("same"))))
	eventually(t, "the tools", func() bool { return len(strings.Fields(w.names())) == 4 })
	equal(t, "on its own endpoint", w.at("n", "a").names(), "agentdock_context "+long+" same")
	contains(t, w.at("n", "a").call("agentdock_context", "{}").text(t), `{"name":"agentdock_context"`)
	contains(t, w.at("n", "a").list(), `"$top":{"type":"array","items":{}}`)

	short := strings.Fields(w.names())[3]
	equal(t, "on /mcp", len(short) == 40 && !strings.Contains(short, "."), true)
	for _, name := range []string{short, long} {
		contains(t, w.call(name, `{"node_id":"n","_top":[1]}`).text(t), `{"name":"`+long+`","arguments":{"$top":[1]}}`)
	}
}

// notices collects what the official client is told.
type notices struct{ transcript }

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
	withEachRichServer(t, func(t *testing.T, w *world, _ *node) {
		var modern, old, bystander notices
		sessions := []*sdk.ClientSession{
			w.at("n", "s").sdkSession(modernEra, modern.options()), w.at("n", "s").sdkSession(legacyEra, old.options()),
		}
		w.at("n", "s").sdkSession(legacyEra, bystander.options())
		for _, session := range sessions {
			must(session.Subscribe(t.Context(), &sdk.SubscribeParams{URI: noteURI}))
		}
		w.awaitCounts("subscribed 1, held 0, released 0")
		// The official client does not wait for its subscription's acknowledgement.
		eventually(t, "an update", func() bool {
			w.call("secret_tool", `{"node_id":"n"}`).text(t)
			time.Sleep(30 * time.Millisecond) // the official server reports a change once they pause
			return strings.Contains(modern.String(), noteURI) && strings.Contains(modern.String(), "prompts")
		})
		for _, told := range []*notices{&modern, &old, &bystander} {
			told.await(t, "tools")
			told.await(t, "prompts")
		}
		old.await(t, noteURI)
		lacks(t, bystander.String(), noteURI)
		for _, session := range sessions {
			must(session.Unsubscribe(t.Context(), &sdk.UnsubscribeParams{URI: noteURI}))
		}
		w.awaitCounts("subscribed 0, held 0, released 0")
	})
}
