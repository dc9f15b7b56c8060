package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/transport/api"
)

// answering gives its name to every question, and notes what it was asked.
//
//nolint:staticcheck // sampling and logging are deprecated, and still valid MCP
func answering(name string, asked *transcript) *sdk.ClientOptions {
	return &sdk.ClientOptions{
		ElicitationHandler: func(_ context.Context, r *sdk.ElicitRequest) (*sdk.ElicitResult, error) {
			fmt.Fprintln(asked, r.Params.Message)
			return &sdk.ElicitResult{Action: "accept", Content: map[string]any{"name": name}}, nil
		},
		CreateMessageHandler: func(context.Context, *sdk.CreateMessageRequest) (*sdk.CreateMessageResult, error) {
			return &sdk.CreateMessageResult{
				Role: "assistant", Model: "m", Content: &sdk.TextContent{Text: name + " thinks"},
			}, nil
		},
	}
}

func TestQuestionsReachTheCallerOnBothEndpointsAndAcrossEras(t *testing.T) {
	withEachRichServer(t, func(t *testing.T, w *world, _ *node) {
		var bystander transcript
		w.sdkSession(legacyEra, answering("nobody", &bystander))
		for _, era := range []string{modernEra, legacyEra} {
			for _, endpoint := range []client{w.client, w.at("n", "s")} {
				session, arguments := endpoint.sdkSession(era,
					answering(era, &transcript{})), map[string]any{"node_id": "n"}
				equal(t, "elicitation", sdkText(t, session, &sdk.CallToolParams{Name: "ask", Arguments: arguments}),
					"Hello, "+era+" in own-state")
				equal(t, "sampling", sdkText(t, session, &sdk.CallToolParams{Name: "sample", Arguments: arguments}),
					era+" thinks")
			}
		}
		equal(t, "another client was asked", bystander.String(), "")
		contains(t, w.call("ask", `{"node_id":"n"}`).body, "does not support elicitation/create")
		contains(t, w.call("fleet_call", `{"tool":"ask","nodes":"n"}`).text(t), `"status":"error"`,
			"does not support elicitation/create")
	})
}

func TestClientsThatCallAtOnceNeverGetEachOthersQuestions(t *testing.T) {
	withEachRichServer(t, func(t *testing.T, w *world, _ *node) {
		var done []<-chan string
		for i := range 4 {
			name, asked := fmt.Sprint("client", i), &transcript{}
			era := []string{modernEra, legacyEra}[i%2]
			// To a legacy server on stdio, the modern clients of one credential are one client.
			if i > 0 && strings.HasSuffix(t.Name(), "rich-legacy") {
				era = legacyEra
			}
			session := w.sdkSession(era, answering(name, asked))
			done = append(done, async(func() string {
				for range 10 {
					result, err := session.CallTool(t.Context(),
						&sdk.CallToolParams{Name: "ask", Arguments: map[string]any{"node_id": "n", "from": name}})
					// Only a legacy server on stdio cannot say whose question it is.
					refused := strings.Contains(fmt.Sprint(err, encode(result)), unknownCause) &&
						strings.HasSuffix(t.Name(), "rich-legacy")
					if !refused && !strings.Contains(encode(result), "Hello, "+name) {
						return fmt.Sprint(err, encode(result))
					}
				}
				return strings.ReplaceAll(asked.String(), `{"from":"`+name+`"}`+"\n", "")
			}))
		}
		for _, wrong := range done {
			equal(t, "a wrong result or question", receive(t, wrong), "")
		}
	})
}

func TestOneSessionsCallsMayAskSideBySide(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newRichNode(child("s", "rich-legacy"))
	session := w.sdkSession(legacyEra, answering("Ada", &transcript{}))
	var done []<-chan string
	for range 8 {
		done = append(done, async(func() string {
			result, err := session.CallTool(t.Context(),
				&sdk.CallToolParams{Name: "ask", Arguments: map[string]any{"node_id": "n"}})
			return fmt.Sprint(err, encode(result))
		}))
	}
	for _, result := range done {
		contains(t, receive(t, result), "Hello, Ada")
	}
}

type round struct {
	Result struct {
		RequestState  string
		InputRequests map[string]json.RawMessage
	}
	body string
}

// round calls a tool as a modern client that takes questions. more is further params.
func (c client) round(tool, arguments, more string) round {
	meta := strings.Replace(modernMeta, `Capabilities":{}`, `Capabilities":{"elicitation":{}}`, 1)
	body := c.post(rpc("1", "tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s,%s%s}`, tool, arguments, meta, more)),
		modernHeaders("tools/call", tool)...).body
	r := decode[round](body)
	r.body = body
	return r
}

func (r round) answered(state string) (more string) {
	for key := range r.Result.InputRequests {
		more = fmt.Sprintf(`,"requestState":%q,"inputResponses":{%q:{"action":"accept","content":{"name":"Ada"}}}`,
			state, key)
	}
	return more
}

func TestStateIsSealedAndTiedToItsCallerAndRequest(t *testing.T) {
	withEachRichServer(t, func(t *testing.T, w *world, _ *node) {
		const arguments = `{"node_id":"n","a":1,"b":2}`
		first := w.round("ask", arguments, "")
		state := first.Result.RequestState
		lacks(t, first.body, "own-state", "parked")
		for _, wrong := range []round{
			w.newToken(api.TokenRequest{Name: "another"}).round("ask", arguments, first.answered(state)),
			w.round("ask", `{"node_id":"n","a":1,"b":3}`, first.answered(state)),
			w.round("sample", arguments, first.answered(state)),
			w.round("ask", arguments, first.answered(state[:len(state)-2])),
			w.round("ask", arguments, first.answered("own-state")),
		} {
			contains(t, wrong.body, `"code":-32602`, "another caller or request")
		}
		// The state, and a call that is parked on the node, outlive the broker's process.
		w.stop()
		w.start()
		contains(t, w.round("ask", `{"b":2.0, "a":1,"node_id":"n"}`, first.answered(state)).body,
			"Hello, Ada in own-state")
	})
}

func TestStateExpiresAndAParkedCallResumesOnce(t *testing.T) {
	t.Parallel()
	const arguments = `{"node_id":"n"}`
	brief := newWorld(t, func(c *broker.Config) { c.Timing.RequestState = time.Millisecond })
	brief.newRichNode(child("s", "rich"))
	first := brief.round("ask", arguments, "")
	eventually(t, "the expiry", func() bool {
		return strings.Contains(brief.round("ask", arguments, first.answered(first.Result.RequestState)).body,
			"has expired")
	})

	w := newWorld(t)
	w.newRichNode(child("s", "rich-legacy"))
	first = w.round("ask", arguments, "")
	again := w.round("ask", arguments, fmt.Sprintf(`,"requestState":%q`, first.Result.RequestState))
	equal(t, "without an answer it asks again", encode(again.Result.InputRequests), encode(first.Result.InputRequests))
	contains(t, w.round("ask", arguments, again.answered(again.Result.RequestState)).body, "Hello, Ada")
	contains(t, w.round("ask", arguments, again.answered(again.Result.RequestState)).body, "EXPIRED")
}

func TestAQuestionIsAnsweredOnlyByItsSessionAndEndsWithItsCall(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	w.newRichNode(child("s", "rich-legacy"))
	session, other := w.begin(`{"elicitation":{}}`), w.begin(`{"elicitation":{}}`)
	questionOn := func(s stream) string {
		s.await(t, "elicitation/create")
		return regexp.MustCompile(`"id":("nexusd-\w+")`).FindStringSubmatch(s.String())[1]
	}
	answer := func(id, name string) string {
		return `{"jsonrpc":"2.0","id":` + id + `,"result":{"action":"accept","content":{"name":"` + name + `"}}}`
	}
	held := w.stream(http.MethodPost, toolCall("1", "hold", `{"node_id":"n","ask":true}`), session...)
	questionOn(held)
	w.post(`{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`, session...)
	receive(t, held.ended)
	contains(t, held.String(), "notifications/cancelled")
	eventually(t, "the call's end", func() bool {
		return strings.Contains(w.post(toolCall("3", "counts", `{"node_id":"n"}`), session...).body,
			"held 1, released 1")
	})

	call := w.stream(http.MethodPost, toolCall("4", "ask", `{"node_id":"n"}`), session...)
	id := questionOn(call)
	w.post(answer(id, "Eve"), other...)
	w.post(answer(id, "Ada"), session...)
	call.await(t, "Hello, Ada")
}

//nolint:staticcheck // sampling is deprecated, and still valid MCP
func TestAClientIsSparedAQuestionWhoseTwinItCannotAnswer(t *testing.T) {
	t.Parallel()
	server := sdk.NewServer(&sdk.Implementation{Name: "twins", Version: "1"}, nil)
	server.AddTool(&sdk.Tool{Name: "both", InputSchema: json.RawMessage(`{"type":"object"}`)},
		func(ctx context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			_, refusal := r.Session.CreateMessage(ctx, &sdk.CreateMessageParams{
				Messages: []*sdk.SamplingMessage{{Role: "user", Content: &sdk.TextContent{Text: "?"}}}, MaxTokens: 1,
			})
			// A twin that was on its way when the refusal came.
			brief, withdraw := context.WithTimeout(ctx, 20*time.Millisecond)
			defer withdraw()
			_, _ = r.Session.Elicit(brief, nameQuestion)
			return sdkResult(fmt.Sprint("gave up: ", refusal)), nil
		})
	listener := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, nil))
	t.Cleanup(func() {
		for session := range server.Sessions() {
			_ = session.Close()
		}
		listener.Close()
	})
	w := newWorld(t)
	w.newNode("n", attaching(mcpconfig.Server{Name: "s", URL: listener.URL}))
	w.awaitNames("agentdock_context both")
	contains(t, w.round("both", `{"node_id":"n"}`, "").body, "gave up", "does not support sampling/createMessage")
}
