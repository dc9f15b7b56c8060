package upstream

import (
	"context"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

func TestOnlyIdleInstancesTimeOut(t *testing.T) {
	server := sdk.NewServer(&sdk.Implementation{Name: "s", Version: "1"}, nil)
	started, release := make(chan struct{}), make(chan struct{})
	server.AddTool(&sdk.Tool{Name: "t", InputSchema: mcp.Raw(`{"type":"object"}`)},
		func(_ context.Context, r *sdk.CallToolRequest) (*sdk.CallToolResult, error) {
			if string(r.Params.Arguments) != "{}" {
				close(started)
				<-release
			}
			return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: r.Session.ID()}}}, nil
		})
	listener := httptest.NewServer(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, nil))
	defer listener.Close()
	s := New(mcpconfig.Server{Name: "s", URL: listener.URL, Isolation: mcpconfig.IsolationCredential},
		Options{Changed: func() {}, MaxResult: func() int64 { return 1 << 20 }})
	ctx, stop := context.WithCancel(t.Context())
	var running, calling sync.WaitGroup
	running.Go(func() { s.Run(ctx) })
	defer running.Wait()
	defer stop()
	sessionOf := func(credential, arguments string) string {
		call := wire.Call{Tool: "t", Arguments: mcp.Raw(arguments), Client: wire.Client{Credential: credential}}
		result, err := s.Call(ctx, call, nil)
		if err != nil {
			t.Error(err)
		}
		return string(result)
	}
	if _, err := s.Call(ctx, wire.Call{Method: mcp.ListPrompts}, nil); err != nil || len(s.instances.byCredential) > 0 {
		t.Errorf("the broker's own list failed with %v, or started an instance", err)
	}
	idle, busy := sessionOf("idle", "{}"), sessionOf("busy", "{}")
	s.instances.stopIdle(time.Now().Add(-instanceIdleTimeout))
	early := sessionOf("idle", "{}")
	calling.Go(func() { sessionOf("busy", `{"wait":true}`) })
	<-started
	s.instances.stopIdle(time.Now().Add(time.Second))
	close(release)
	calling.Wait()
	same := []bool{idle == busy, early == idle, sessionOf("idle", "{}") == idle, sessionOf("busy", "{}") == busy}
	if !slices.Equal(same, []bool{false, true, false, true}) {
		t.Errorf("the same session for both, before the timeout, after it, and for the busy one: %v", same)
	}
}
