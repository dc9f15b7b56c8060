package servers

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// behindFilter serves the official SDK's legacy server, except for the requests that filter answers.
func behindFilter(t *testing.T, server *sdk.Server, filter func(http.ResponseWriter, string) bool) mcpconfig.Server {
	handler := sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, nil)
	listener := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // a cut one fails below
		r.Body = io.NopCloser(bytes.NewReader(body))
		if !filter(w, string(body)) {
			handler.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(func() {
		for session := range server.Sessions() {
			_ = session.Close()
		}
		listener.Close()
	})
	return mcpconfig.Server{Name: "s", URL: listener.URL}
}

func TestOneRefusedRequestDoesNotCostAllTheirSession(t *testing.T) {
	t.Parallel()
	for _, status := range []int{http.StatusBadRequest, http.StatusNotFound} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			t.Parallel()
			var handshakes, refusals atomic.Int32
			var lost atomic.Bool
			config := behindFilter(t, mock.NewSDKServer("me"), func(w http.ResponseWriter, body string) bool {
				switch {
				case strings.Contains(body, `"initialize"`):
					handshakes.Add(1)
					lost.Store(false)
					return false
				case strings.Contains(body, "explained"):
					http.Error(w, `{"jsonrpc":"2.0","id":null,"error":{"code":-32602,"message":"Not so"}}`, status)
				case strings.Contains(body, "odd") || lost.Load():
					w.WriteHeader(status)
				default:
					return false
				}
				refusals.Add(1)
				return true
			})
			b := testbed.NewBroker(t)
			b.NewNode("n", testbed.WithServers(config))
			b.AwaitTools(mock.SDKTools)
			other := b.NamedToken("other")
			other.Call("whoami", `{"node_id":"n","region":"odd"}`).Fails(t, fmt.Sprint("HTTP ", status), "did not run")
			check.Contains(t, other.Call("whoami", `{"node_id":"n","region":"explained"}`).Body, "Not so")
			b.Call("whoami", `{"node_id":"n"}`).Text(t)
			check.Equal(t, "sessions and refusals", [2]int32{handshakes.Load(), refusals.Load()}, [2]int32{1, 2})

			lost.Store(true)
			b.Call("whoami", `{"node_id":"n"}`).Text(t)
			check.Equal(t, "sessions once the ping fails too", handshakes.Load(), 2)
		})
	}
}

func unfiltered(http.ResponseWriter, string) bool { return false }

func TestWhatAnHTTPServerSendsOutsideAResponseFollowsTheSameRule(t *testing.T) {
	t.Parallel()
	for _, isolate := range []bool{false, true} {
		server := sdk.NewServer(&sdk.Implementation{Name: "aside", Version: "1"}, nil)
		tool := &sdk.Tool{Name: "t", InputSchema: json.RawMessage(`{"type":"object"}`)}
		server.AddTool(tool, func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			// Without the request's context, the question travels on the session's own stream.
			answer, err := r.Session.Elicit(t.Context(), mock.NameQuestion)
			return mock.TextResult(fmt.Sprint(must.Encode(answer), err)), nil
		})
		b := testbed.NewBroker(t)
		config := behindFilter(t, server, unfiltered)
		if isolate {
			config = isolated(t, config)
		}
		b.NewNode("n", testbed.WithServers(config))
		b.AwaitTools("agentdock_context t")
		call := func(c testbed.Client) string {
			session := c.SDKSession(mock.LegacyRevision, answering("Ada", &check.Transcript{}))
			return testbed.SDKText(t, session,
				&sdk.CallToolParams{Name: "t", Arguments: map[string]any{"node_id": "n"}})
		}
		// The stream opens a moment after the session.
		check.Eventually(t, "an answer", func() bool { return strings.Contains(call(b.Client), "Ada") })
		other := b.NamedToken("other")
		want := map[bool]string{false: isolationHint, true: "Ada"}[isolate]
		check.Eventually(t, want, func() bool { return strings.Contains(call(other), want) })
	}
}
