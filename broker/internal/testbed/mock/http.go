package mock

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
)

// HTTPServer is an MCP server that requires a header, and can lose its sessions.
type HTTPServer struct {
	Config  mcpconfig.Server
	opts    *sdk.StreamableHTTPOptions
	current atomic.Pointer[http.Handler]
	servers []*sdk.Server
}

// NewHTTPServer serves NewSDKServer over Streamable HTTP.
func NewHTTPServer(t *testing.T, opts *sdk.StreamableHTTPOptions) *HTTPServer {
	s := &HTTPServer{opts: opts}
	s.Restart()
	listener := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Header.Get("Authorization") != "Bearer the-servers-own":
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == "/mcp":
			http.Redirect(w, r, "/mcp/", http.StatusTemporaryRedirect)
		default:
			(*s.current.Load()).ServeHTTP(w, r)
		}
	}))
	t.Cleanup(func() {
		for _, server := range s.servers {
			for session := range server.Sessions() {
				_ = session.Close()
			}
		}
		listener.Close()
	})
	s.Config = mcpconfig.Server{
		Name: "s", URL: listener.URL + "/mcp?key=in-the-url",
		Headers: map[string]string{"authorization": "Bearer the-servers-own"},
	}
	return s
}

// Restart replaces the server, and so forgets its sessions.
func (s *HTTPServer) Restart() {
	server := NewSDKServer(fmt.Sprint("me", strings.Repeat("+", len(s.servers))))
	s.servers = append(s.servers, server)
	s.current.Store(new(http.Handler(sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server {
		return server
	}, s.opts))))
}
