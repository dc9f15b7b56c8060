package servers

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
)

func TestTheSSETransportWorksDeclaredOrFound(t *testing.T) {
	t.Parallel()
	for name, declared := range map[string]bool{"declared": true, "found": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := mock.NewSDKServer("me")
			listener := httptest.NewServer(sdk.NewSSEHandler(func(*http.Request) *sdk.Server { return server }, nil))
			t.Cleanup(listener.Close)
			b := testbed.NewBroker(t)
			b.NewNode("n", testbed.WithServers(mcpconfig.Server{Name: "s", URL: listener.URL + "/sse", SSE: declared}))
			b.AwaitTools(mock.SDKTools)
			other := b.NamedToken("other")
			check.Contains(t, other.Call("whoami", `{"node_id":"n","region":"é"}`).Text(t), "me ", `"é"`)
			b.Call("grow", `{"node_id":"n"}`).Text(t)
			b.AwaitTools("agentdock_context count grow grown hang hangs whoami")

			ctx, cancel := context.WithCancel(t.Context())
			cancelled := testbed.Async(func() testbed.Response { return b.CallModern(ctx, "hang", `{"node_id":"n"}`) })
			b.AwaitHangs(1, 0)
			cancel()
			check.Receive(t, cancelled)
			b.AwaitHangs(1, 1)

			// The stream is the session.
			started, release := make(chan struct{}), make(chan struct{})
			defer close(release)
			server.AddTool(&sdk.Tool{Name: "hang", InputSchema: json.RawMessage(`{"type":"object"}`)},
				func(context.Context, *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
					close(started)
					<-release
					return mock.TextResult("too late"), nil
				})
			cut := other.CallAsync("hang", `{"node_id":"n"}`)
			check.Receive(t, started)
			listener.CloseClientConnections()
			check.Receive(t, cut).Fails(t, "OUTCOME_UNKNOWN", "event stream ended")
			b.Call("whoami", `{"node_id":"n"}`).Text(t)
			check.Contains(t, b.ManageNode("GET mcp/s", nil), `"restarts":1`)
		})
	}
}

func TestAStreamableServerThatIsDeclaredAsSSEWorks(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	config := mock.NewHTTPServer(t, &sdk.StreamableHTTPOptions{}).Config
	config.SSE = true
	b.NewNode("n", testbed.WithServers(config))
	b.AwaitTools(mock.SDKTools)
}
