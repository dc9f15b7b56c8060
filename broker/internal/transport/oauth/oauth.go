// Package oauth is the broker's OAuth 2.1 authorization server, for MCP clients. The
// pages on which the owner consents are the console's, and the grants are access's.
package oauth

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/zitadel/oidc/v3/pkg/op"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

// AuthorizePath is the consent page.
const AuthorizePath = "/oauth/authorize"

const (
	tokenPath, revokePath, registerPath = "/oauth/token", "/oauth/revoke", "/oauth/register" //nolint:gosec // paths
	// scope is the only one. What a grant allows is chosen on the consent page.
	scope = "mcp"

	maxBody     = 32 << 10
	bodyTimeout = 15 * time.Second
)

// Options are a Server's parts and settings.
type Options struct {
	Store       store.Store
	Credentials *authn.Registry
	Fleet       *fleet.Fleet
	Audit       *audit.Log
	PublicURL   string
	TTLs        authn.TokenTTLs
	Documents   Documents
}

// Server is the authorization server.
type Server struct {
	op.UnimplementedServer
	opts          Options
	clients       *clients
	documents     *documents
	codes         codes
	registrations *throttle.Throttle
}

// Open loads the registered clients.
func Open(opts Options) (s *Server, err error) {
	s = &Server{opts: opts, registrations: throttle.New(30, 6*time.Second)}
	if s.documents, err = newDocuments(opts.Documents); err == nil {
		s.clients, err = openClients(opts.Store)
	}
	return s, err
}

// AllowsAnyOrigin reports whether pages of any site may call a path. No cookie counts on these.
func AllowsAnyOrigin(path string) bool {
	return strings.HasPrefix(strings.TrimPrefix(path, "/mcp"), "/.well-known/") ||
		slices.Contains([]string{tokenPath, revokePath, registerPath}, path)
}

// Register adds the routes that need no credential of ours.
func (s *Server) Register(mux *web.Mux) {
	open := func(method, path string, serve http.HandlerFunc) {
		mux.Handle(method+" "+path, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Access-Control-Allow-Origin", "*")
			w.Header().Set("Cache-Control", "no-store")
			// Read reports a dead connection
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTimeout))
			// The library would take a secret from the query, which proxies log.
			r.Body, r.URL.RawQuery = http.MaxBytesReader(w, r.Body, maxBody), ""
			serve(w, r)
		})
		mux.Handle(http.MethodOptions+" "+path, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Access-Control-Allow-Origin", "*")
			w.Header().Set("Access-Control-Allow-Methods", method)
			w.Header().Set("Access-Control-Allow-Headers", "*, Authorization")
			w.WriteHeader(http.StatusNoContent)
		})
	}
	// Clients put the endpoint's path after the well-known one, or before it, or leave it out.
	for name, serve := range map[string]http.HandlerFunc{
		resourceMetadata: s.describeResource, serverMetadata: s.describeServer,
	} {
		for _, path := range []string{name, name + "/{path...}", "/mcp" + name} {
			open(http.MethodGet, path, serve)
		}
	}
	// Only these two of the library's routes are reached.
	library := op.RegisterServer(s, op.Endpoints{
		Token: op.NewEndpoint(tokenPath), Revocation: op.NewEndpoint(revokePath),
	}, op.WithServerCORSOptions(nil))
	open(http.MethodPost, tokenPath, library.ServeHTTP)
	open(http.MethodPost, revokePath, library.ServeHTTP)
	open(http.MethodPost, registerPath, s.register)
}
