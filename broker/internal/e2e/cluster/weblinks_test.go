//go:build cluster

package cluster

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
)

const webLink = "https://library.example/report"

// linkingServer has a tool "link", whose result links to a resource with this text.
func linkingServer(t *testing.T, text string) mcpconfig.Server {
	server := sdk.NewServer(&sdk.Implementation{Name: "library", Version: "1"}, nil)
	server.AddResource(&sdk.Resource{Name: "report", URI: webLink},
		func(context.Context, *sdk.ReadResourceRequest) (*sdk.ReadResourceResult, error) {
			return &sdk.ReadResourceResult{Contents: []*sdk.ResourceContents{{URI: webLink, Text: text}}}, nil
		})
	server.AddTool(&sdk.Tool{Name: "link", InputSchema: json.RawMessage(`{"type":"object"}`)},
		func(context.Context, *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			return &sdk.CallToolResult{Content: []sdk.Content{&sdk.ResourceLink{Name: "report", URI: webLink}}}, nil
		})
	listener := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server },
		&sdk.StreamableHTTPOptions{Stateless: true}))
	t.Cleanup(func() {
		listener.CloseClientConnections()
		listener.Close()
	})
	return mcpconfig.Server{Name: "s", URL: listener.URL}
}

func TestAWebLinkInAResultIsReadThroughAnyBroker(t *testing.T) {
	t.Parallel()
	all := testbed.NewCluster(t, 2)
	a, b := all[0], all[1]
	for _, name := range []string{"first", "second"} {
		a.NewNode(name, testbed.WithServers(linkingServer(t, "of the "+name)))
	}
	link := func(at *testbed.Broker, node string) {
		check.Eventually(t, "a link from "+node, func() bool {
			return strings.Contains(at.Call("link", `{"node_id":"`+node+`"}`).Body, webLink)
		})
	}
	read := func(c testbed.Client) string {
		return c.PostMCP(testbed.RPC("1", "resources/read", `{"uri":"`+webLink+`"}`)).Body
	}

	link(a, "first")
	check.Contains(t, read(b.Client), "of the first")
	check.Contains(t, read(b.WithToken(a.NamedToken("stranger").Token)), "There is no resource")
	link(b, "first") // both know of the same server
	check.Contains(t, read(a.Client), "of the first")
	link(b, "second")
	check.Contains(t, read(a.Client), "Several servers")
}
