// Package oauth is the broker's OAuth 2.1 authorization server, for MCP clients. The
// pages on which the owner consents are the console's, and the grants are authn's.
package oauth

import (
	"context"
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
	tokenPath    = "/oauth/token" //nolint:gosec // a path
	revokePath   = "/oauth/revoke"
	registerPath = "/oauth/register"
	// scope is the only one. What a grant allows is chosen on the consent page.
	scope = "mcp"

	maxBody     = 32 << 10
	bodyTimeout = 15 * time.Second
)

// Options configure a Server.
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
func Open(opts Options) (*Server, error) {
	documents, err := newDocuments(opts.Documents)
	if err != nil {
		return nil, err
	}
	registered, err := store.ReadAllJSON[client](context.Background(), opts.Store, clientKeyPrefix)
	return &Server{
		opts: opts, documents: documents, clients: &clients{byKey: registered},
		codes: codes{byHash: map[authn.Hash]*code{}}, registrations: throttle.New(30, 6*time.Second),
	}, err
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
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bodyTimeout)) // Read reports a failure
			r.Body = http.MaxBytesReader(w, r.Body, maxBody)
			r.URL.RawQuery = "" // the library would take a secret from the query, which proxies log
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
