// Package oauth is the broker's OAuth 2.1 authorization server, for MCP clients. The
// pages on which a user consents are the console's, and the grants are authn's.
package oauth

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/zitadel/oidc/v3/pkg/op"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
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

	resourceMetadata = "/.well-known/oauth-protected-resource"
	serverMetadata   = "/.well-known/oauth-authorization-server"
	fleetPath        = "/mcp"
)

// Options configure a Server.
type Options struct {
	Store       store.Store
	Throttles   *throttle.Set
	Credentials *authn.Registry
	Fleet       *fleet.Fleet
	Tools       *toolset.Registry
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

// Open loads the registered clients and the codes.
func Open(opts Options) (*Server, error) {
	documents, err := newDocuments(opts.Documents)
	if err != nil {
		return nil, err
	}
	s := &Server{
		opts: opts, documents: documents,
		clients:       &clients{store: opts.Store, byKey: map[string]client{}, grants: opts.Credentials.Grants},
		codes:         codes{store: opts.Store, credentials: opts.Credentials, byKey: map[string]*code{}},
		registrations: opts.Throttles.Get("registrations", 30, 6*time.Second),
	}
	return s, errors.Join(s.clients.follow(), s.codes.follow())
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
			if method == http.MethodPost {
				r.URL.RawQuery = "" // the library would take a secret from the query, which proxies log
			}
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
	open(http.MethodPost, tokenPath, s.codes.withDefaultRedirect(library))
	open(http.MethodPost, revokePath, library.ServeHTTP)
	open(http.MethodPost, registerPath, s.register)
}

// endpointOf reads an escaped path. It returns no node for /mcp, which the root also stands for.
func endpointOf(path string) (node, server string, ok bool) {
	segments := strings.Split(strings.TrimSuffix(path, "/"), "/")
	if len(segments) == 5 && segments[1] == "nodes" && segments[4] == "mcp" {
		node, nodeErr := url.PathUnescape(segments[2])
		server, serverErr := url.PathUnescape(segments[3])
		return node, server, node != "" && cmp.Or(nodeErr, serverErr) == nil
	}
	return "", "", len(segments) == 1 && segments[0] == "" || len(segments) == 2 && "/"+segments[1] == fleetPath
}

// resourceAt returns the canonical form of an endpoint's path, or "" if it has none. A node's name means what it
// does to the user.
func (s *Server) resourceAt(userID, path string) string {
	name, server, ok := endpointOf(path)
	if ok && name == "" {
		return fleetPath
	}
	if node, _ := s.opts.Fleet.FindFor(userID, name); ok && node != nil {
		return "/nodes/" + node.ID + "/" + url.PathEscape(server) + "/mcp"
	}
	return ""
}

// isOurs accepts the public URL's origin, and if that is on loopback, any other name of loopback.
func (s *Server) isOurs(u *url.URL) bool {
	public, _ := url.Parse(s.opts.PublicURL) // the edge has checked it
	defaultPort := map[string]string{"http": "80", "https": "443"}[public.Scheme]
	sameHost := strings.EqualFold(u.Hostname(), public.Hostname()) ||
		wire.IsLoopback(u.Hostname()) && wire.IsLoopback(public.Hostname())
	return sameHost && u.Scheme == public.Scheme && cmp.Or(u.Port(), defaultPort) == cmp.Or(public.Port(), defaultPort)
}

// resourceOf reads a request's resource parameters, all of which must name the same endpoint. With none it returns
// fallback.
func (s *Server) resourceOf(userID string, indicators []string, fallback string) string {
	resource := fallback
	for i, text := range indicators {
		u, err := url.Parse(text)
		if err != nil || !s.isOurs(u) || u.Fragment != "" || u.User != nil {
			return ""
		}
		earlier := resource
		resource = s.resourceAt(userID, u.EscapedPath())
		if i > 0 && resource != earlier {
			return ""
		}
	}
	return resource
}

// originOf is the origin as the client has typed it, which it will compare ours with.
func (s *Server) originOf(r *http.Request) string {
	scheme, _, _ := strings.Cut(s.opts.PublicURL, ":")
	requested := &url.URL{Scheme: scheme, Host: r.Host}
	if wire.IsLoopback(requested.Hostname()) && s.isOurs(requested) {
		return requested.String()
	}
	return s.opts.PublicURL
}

// Authenticate returns the caller at an MCP endpoint, or answers with the challenge and returns nil.
func (s *Server) Authenticate(w http.ResponseWriter, r *http.Request) *authn.Principal {
	token := web.Bearer(r)
	caller, err := s.opts.Credentials.AuthenticateMCP(token)
	if err == nil && caller.Resource != "" && s.resourceAt(caller.User().ID, r.URL.EscapedPath()) != caller.Resource {
		err = fault.New(fault.Unauthorized, "This access token was granted for another endpoint.")
	}
	if err == nil {
		return caller
	}
	challenge := fmt.Sprintf(`Bearer resource_metadata=%q, scope=%q`,
		s.originOf(r)+resourceMetadata+r.URL.EscapedPath()+listQuery(r), scope)
	if token != "" {
		challenge += `, error="invalid_token"`
	}
	w.Header().Set("WWW-Authenticate", challenge)
	web.Error(w, r, err)
	return nil
}

// listQuery is the query by which a client chose a tool list, or empty. Some clients take a resource's metadata only if
// it names their whole URL.
func listQuery(r *http.Request) string {
	if list, ok := strings.CutPrefix(r.URL.RawQuery, "list="); ok && authz.CheckList(list) == nil {
		return "?" + r.URL.RawQuery
	}
	return ""
}

// describedPath returns the endpoint that a metadata request is about. Whether its node exists is not told.
func describedPath(w http.ResponseWriter, r *http.Request, wellKnown string) (string, bool) {
	_, path, _ := strings.Cut(r.URL.EscapedPath(), wellKnown)
	_, _, ok := endpointOf(path)
	if !ok {
		web.Error(w, r, fault.New(fault.NotFound, "There is no MCP endpoint at that path."))
	} else if len(path) <= 1 {
		path = fleetPath
	}
	return path, ok
}

func (s *Server) describeResource(w http.ResponseWriter, r *http.Request) {
	if path, ok := describedPath(w, r, resourceMetadata); ok {
		web.JSON(w, http.StatusOK, map[string]any{
			"resource": s.originOf(r) + path + listQuery(r), "resource_name": "Nexusd",
			"authorization_servers": []string{s.opts.PublicURL}, "scopes_supported": []string{scope},
			"bearer_methods_supported": []string{"header"},
		})
	}
}

func (s *Server) describeServer(w http.ResponseWriter, r *http.Request) {
	if _, ok := describedPath(w, r, serverMetadata); ok {
		issuer := s.opts.PublicURL
		web.JSON(w, http.StatusOK, map[string]any{
			"issuer": issuer, "authorization_endpoint": issuer + AuthorizePath, "token_endpoint": issuer + tokenPath,
			"registration_endpoint": issuer + registerPath, "revocation_endpoint": issuer + revokePath,
			"scopes_supported": []string{scope}, "response_types_supported": []string{"code"},
			"response_modes_supported": []string{"query"}, "grant_types_supported": grantTypes,
			"code_challenge_methods_supported":               []string{"S256"},
			"token_endpoint_auth_methods_supported":          authMethods,
			"revocation_endpoint_auth_methods_supported":     authMethods,
			"authorization_response_iss_parameter_supported": true,
			"client_id_metadata_document_supported":          !s.documents.NoFetch,
		})
	}
}
