package servers

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// answering gives its name to every question, and notes what it was asked.
//
//nolint:staticcheck // sampling and logging are deprecated, and still valid MCP
func answering(name string, asked *check.Transcript) *sdk.ClientOptions {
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
	withEachFullServer(t, func(t *testing.T, b *testbed.Broker, _ *testbed.Node) {
		var bystander check.Transcript
		b.SDKSession(mock.LegacyRevision, answering("nobody", &bystander))
		for _, era := range []string{mock.ModernRevision, mock.LegacyRevision} {
			for _, endpoint := range []testbed.Client{b.Client, b.AtServer("n", "s")} {
				session := endpoint.SDKSession(era, answering(era, &check.Transcript{}))
				arguments := map[string]any{"node_id": "n"}
				check.Equal(t, "elicitation",
					testbed.SDKText(t, session, &sdk.CallToolParams{Name: "ask", Arguments: arguments}),
					"Hello, "+era+" in own-state")
				check.Equal(t, "sampling",
					testbed.SDKText(t, session, &sdk.CallToolParams{Name: "sample", Arguments: arguments}),
					era+" thinks")
			}
		}
		check.Equal(t, "another client was asked", bystander.String(), "")
		check.Contains(t, b.Call("ask", `{"node_id":"n"}`).Body, "does not support elicitation/create")
		check.Contains(t, b.Call("fleet_call", `{"tool":"ask","nodes":"n"}`).Text(t), `"status":"error"`,
			"does not support elicitation/create")
	})
}

func TestClientsThatCallAtOnceNeverGetEachOthersQuestions(t *testing.T) {
	withEachFullServer(t, func(t *testing.T, b *testbed.Broker, _ *testbed.Node) {
		var done []<-chan string
		for i := range 4 {
			name := fmt.Sprint("client", i)
			asked := &check.Transcript{}
			era := []string{mock.ModernRevision, mock.LegacyRevision}[i%2]
			// To a legacy server on stdio, the modern clients of one credential are one client.
			if i > 0 && strings.HasSuffix(t.Name(), "full-legacy") {
				era = mock.LegacyRevision
			}
			session := b.SDKSession(era, answering(name, asked))
			done = append(done, testbed.Async(func() string {
				for range 10 {
					result, err := session.CallTool(t.Context(),
						&sdk.CallToolParams{Name: "ask", Arguments: map[string]any{"node_id": "n", "from": name}})
					// Only a legacy server on stdio cannot say whose question it is.
					refused := strings.Contains(fmt.Sprint(err, must.Encode(result)), unknownCause) &&
						strings.HasSuffix(t.Name(), "full-legacy")
					if !refused && !strings.Contains(must.Encode(result), "Hello, "+name) {
						return fmt.Sprint(err, must.Encode(result))
					}
				}
				return strings.ReplaceAll(asked.String(), `{"from":"`+name+`"}`+"\n", "")
			}))
		}
		for _, wrong := range done {
			check.Equal(t, "a wrong result or question", check.Receive(t, wrong), "")
		}
	})
}

func TestOneSessionsCallsMayAskSideBySide(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full-legacy"))
	session := b.SDKSession(mock.LegacyRevision, answering("Ada", &check.Transcript{}))
	var done []<-chan string
	for range 8 {
		done = append(done, testbed.Async(func() string {
			result, err := session.CallTool(t.Context(),
				&sdk.CallToolParams{Name: "ask", Arguments: map[string]any{"node_id": "n"}})
			return fmt.Sprint(err, must.Encode(result))
		}))
	}
	for _, result := range done {
		check.Contains(t, check.Receive(t, result), "Hello, Ada")
	}
}

type round struct {
	Result struct {
		RequestState  string
		InputRequests map[string]json.RawMessage
	}
	body string
}

// callRound calls a tool as a modern client that takes questions. more is further params.
func callRound(c testbed.Client, tool, arguments, more string) round {
	meta := strings.Replace(testbed.ModernMeta, `Capabilities":{}`, `Capabilities":{"elicitation":{}}`, 1)
	body := c.PostMCP(testbed.RPC("1", "tools/call", fmt.Sprintf(`{"name":%q,"arguments":%s,%s%s}`,
		tool, arguments, meta, more)), testbed.ModernHeaders("tools/call", tool)...).Body
	r := must.Decode[round](body)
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
	withEachFullServer(t, func(t *testing.T, b *testbed.Broker, _ *testbed.Node) {
		const arguments = `{"node_id":"n","a":1,"b":2}`
		first := callRound(b.Client, "ask", arguments, "")
		state := first.Result.RequestState
		check.Lacks(t, first.body, "own-state", "parked")
		for _, wrong := range []round{
			callRound(b.NamedToken("another"), "ask", arguments, first.answered(state)),
			callRound(b.Client, "ask", `{"node_id":"n","a":1,"b":3}`, first.answered(state)),
			callRound(b.Client, "sample", arguments, first.answered(state)),
			callRound(b.Client, "ask", arguments, first.answered(state[:len(state)-2])),
			callRound(b.Client, "ask", arguments, first.answered("own-state")),
		} {
			check.Contains(t, wrong.body, `"code":-32602`, "another caller or request")
		}
		// The state, and a call that is parked on the node, outlive the broker's process.
		b.Restart()
		check.Contains(t, callRound(b.Client, "ask", `{"b":2.0, "a":1,"node_id":"n"}`, first.answered(state)).body,
			"Hello, Ada in own-state")
	})
}

func TestStateExpiresAndAParkedCallResumesOnce(t *testing.T) {
	t.Parallel()
	const arguments = `{"node_id":"n"}`
	brief := testbed.NewBroker(t, func(c *broker.Config) { c.Timing.RequestState = time.Millisecond })
	brief.NewFullNode(mock.StdioServer("s", "full"))
	first := callRound(brief.Client, "ask", arguments, "")
	check.Eventually(t, "the expiry", func() bool {
		return strings.Contains(
			callRound(brief.Client, "ask", arguments, first.answered(first.Result.RequestState)).body, "has expired")
	})

	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full-legacy"))
	first = callRound(b.Client, "ask", arguments, "")
	again := callRound(b.Client, "ask", arguments, fmt.Sprintf(`,"requestState":%q`, first.Result.RequestState))
	check.Equal(t, "without an answer it asks again",
		must.Encode(again.Result.InputRequests), must.Encode(first.Result.InputRequests))
	check.Contains(t, callRound(b.Client, "ask", arguments, again.answered(again.Result.RequestState)).body,
		"Hello, Ada")
	check.Contains(t, callRound(b.Client, "ask", arguments, again.answered(again.Result.RequestState)).body, "EXPIRED")
}

func TestAQuestionIsAnsweredOnlyByItsSessionAndEndsWithItsCall(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	b.NewFullNode(mock.StdioServer("s", "full-legacy"))
	session := b.Initialize(`{"elicitation":{}}`)
	other := b.Initialize(`{"elicitation":{}}`)
	questionOn := func(s testbed.Stream) string {
		s.Await(t, "elicitation/create")
		return regexp.MustCompile(`"id":("job_[^"]+")`).FindStringSubmatch(s.String())[1]
	}
	answer := func(id, name string) string {
		return `{"jsonrpc":"2.0","id":` + id + `,"result":{"action":"accept","content":{"name":"` + name + `"}}}`
	}
	held := b.OpenStream(http.MethodPost, testbed.ToolCall("1", "hold", `{"node_id":"n","ask":true}`), session...)
	questionOn(held)
	b.PostMCP(`{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`, session...)
	check.Receive(t, held.Ended)
	check.Contains(t, held.String(), "notifications/cancelled")
	check.Eventually(t, "the call's end", func() bool {
		return strings.Contains(b.PostMCP(testbed.ToolCall("3", "counts", `{"node_id":"n"}`), session...).Body,
			"held 1, released 1")
	})

	call := b.OpenStream(http.MethodPost, testbed.ToolCall("4", "ask", `{"node_id":"n"}`), session...)
	id := questionOn(call)
	b.PostMCP(answer(id, "Eve"), other...)
	b.PostMCP(answer(id, "Ada"), session...)
	call.Await(t, "Hello, Ada")
}

//nolint:staticcheck // sampling is deprecated, and still valid MCP
func TestAClientThatCannotAnswerOneQuestionIsNotAskedTheNext(t *testing.T) {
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
			_, _ = r.Session.Elicit(brief, mock.NameQuestion)
			return mock.TextResult(fmt.Sprint("gave up: ", refusal)), nil
		})
	config := behindFilter(t, server, unfiltered)
	b := testbed.NewBroker(t)
	b.NewNode("n", testbed.WithServers(config))
	b.AwaitTools("agentdock_context both")
	check.Contains(t, callRound(b.Client, "both", `{"node_id":"n"}`, "").body,
		"gave up", "does not support sampling/createMessage")
}
