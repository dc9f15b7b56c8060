package oauth

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/zitadel/oidc/v3/pkg/oidc"
	"github.com/zitadel/oidc/v3/pkg/op"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/wire"
)

var challengePattern = regexp.MustCompile(`^[A-Za-z0-9_-]{43}$`)

// Request is a client's request for a grant. Its client is known, and its redirect URI is that client's.
type Request struct {
	// ClientName was chosen by the client. DocumentHost, if it has one, has published that.
	ClientName, DocumentHost string
	RedirectURI              string
	// Destination is the redirect URI's host, or its app. Local is set if that is on the browser's machine.
	Destination string
	Local       bool
	// Resource is the endpoint's path. NodeID and Server are set if it is a single server's.
	Resource, NodeID, Server string
	// Refusal is where to send the browser instead of asking the owner, or empty.
	Refusal string

	server           *Server
	client           client
	state, challenge string
}

// Read checks a request. It may fetch the client's document, and its Refusal would redirect
// anywhere that an anonymous client has registered, so it is only for an owner who has signed in.
func (s *Server) Read(ctx context.Context, query url.Values) (*Request, error) {
	for name, values := range query {
		if len(values) > 1 && name != "resource" {
			return nil, fault.New(fault.InvalidArgument, "The client sent the parameter %.40q twice.", name)
		}
	}
	c, err := s.findClient(ctx, query.Get("client_id"))
	if err != nil {
		return nil, err
	}
	r := &Request{
		ClientName: c.Name, RedirectURI: query.Get("redirect_uri"), server: s, client: c, state: query.Get("state"),
		challenge: query.Get("code_challenge"),
	}
	if r.RedirectURI == "" {
		if len(c.Redirects) != 1 {
			return nil, fault.New(fault.InvalidArgument,
				"The client has several addresses to be answered at, and sent no redirect_uri to choose one.")
		}
		r.RedirectURI = c.Redirects[0]
	}
	if !isSafeRedirect(r.RedirectURI) ||
		op.ValidateAuthReqRedirectURI(libraryClient{client: c}, r.RedirectURI, oidc.ResponseTypeCode) != nil {
		return nil, fault.New(fault.InvalidArgument,
			"The client asked to be answered at an address that it has not registered, so it gets no answer.")
	}
	redirect, _ := url.Parse(r.RedirectURI) // it is safe, so it parses
	r.Destination = redirect.Hostname()
	r.Local = wire.IsLoopback(r.Destination)
	if redirect.Scheme != "http" && redirect.Scheme != "https" {
		r.Destination = redirect.Scheme + ":"
		r.Local = true
	}
	if document, err := url.Parse(c.ID); err == nil {
		r.DocumentHost = document.Hostname()
	}
	r.Resource = s.resourceOf(query["resource"], fleetPath)
	r.NodeID, r.Server, _ = endpointOf(r.Resource)
	switch {
	case query.Get("response_type") != string(oidc.ResponseTypeCode):
		unsupported := &oidc.Error{ErrorType: "unsupported_response_type"}
		r.Refusal = r.refuse(unsupported.WithDescription("Only the response_type code is supported."))
	case query.Get("code_challenge_method") != string(oidc.CodeChallengeMethodS256) ||
		!challengePattern.MatchString(r.challenge):
		r.Refusal = r.refuse(oidc.ErrInvalidRequest().
			WithDescription("PKCE with the code_challenge_method S256 is required."))
	case r.Resource == "" || r.NodeID != "" && !s.hasServer(r.NodeID, r.Server):
		r.Refusal = r.refuse(errTarget())
	}
	return r, nil
}

func (s *Server) hasServer(nodeID, name string) bool {
	node, _ := s.opts.Fleet.Find(nodeID)
	hasName := func(server catalog.Server) bool { return server.Name == name }
	return node != nil && slices.ContainsFunc(node.Offer().Servers, hasName)
}

func errTarget() *oidc.Error {
	return oidc.ErrInvalidTarget().
		WithDescription("The resource is not an MCP endpoint of this broker, or not the one that was granted.")
}

func (s *Server) findClient(ctx context.Context, id string) (client, error) {
	if isDocumentURL(id) {
		c, err := s.documents.find(ctx, id)
		if err != nil {
			return c, fault.New(fault.InvalidArgument, "The client's metadata document cannot be used: %v.", err)
		}
		return c, nil
	}
	if c, ok := s.clients.find(id); ok {
		return c, nil
	}
	return client{}, fault.New(fault.InvalidArgument,
		"This client is not registered here, or no longer. In the client, remove this server and add it again.")
}

func (r *Request) answer(response any) string {
	// It fails only for a URI that does not parse.
	answer, _ := op.AuthResponseURLWithIssuer(r.RedirectURI, oidc.ResponseTypeCode, oidc.ResponseModeQuery, response,
		oidc.NewEncoder(), r.server.opts.PublicURL)
	return answer
}

func (r *Request) refuse(why *oidc.Error) string {
	why.State = r.state
	return r.answer(why)
}

// Deny returns where to send the browser.
func (r *Request) Deny() string {
	return r.refuse(oidc.ErrAccessDenied().WithDescription("The owner said no."))
}

// Allow returns where to send the browser, with a code for this scope. With a zero expires it lasts until it is
// revoked.
func (r *Request) Allow(by *authn.Principal, granted authz.ScopeSpec, expires time.Time) (string, error) {
	s, c := r.server, r.client
	if err := granted.Check(); err != nil {
		return "", err
	}
	consent := by.AuditRecord("grant.consent", c.Name+" at "+r.Destination)
	var err error
	if c.Granted || isDocumentURL(c.ID) {
		err = s.opts.Audit.Commit(consent, nil)
	} else {
		c.Granted = true
		err = s.clients.save(c, s.opts.Audit.Updater(consent))
	}
	if err != nil {
		return "", err
	}
	code := s.codes.issue(r.challenge, authn.Grant{
		Token: authn.Token{Name: c.Name, ScopeSpec: granted, ExpiresAt: expires.UTC()}, ClientID: c.ID,
		RedirectURI: r.RedirectURI, Resource: r.Resource,
	})
	return r.answer(&op.CodeResponseType{Code: code, State: r.state}), nil
}

const (
	codeTTL     = 2 * time.Minute
	minVerifier = 43
)

// codes are kept in memory only. Each comes from a consent of the owner's, which bounds them.
type codes struct {
	mu     sync.Mutex // held while one is exchanged
	byHash map[authn.Hash]*code
}

type code struct {
	challenge string
	grant     authn.Grant // with an ID once it has been exchanged
	expires   time.Time
}

// matches reports whether a request may exchange the code.
func (c *code) matches(clientID string, r *oidc.AccessTokenRequest) bool {
	challenge := &oidc.CodeChallenge{Challenge: c.challenge, Method: oidc.CodeChallengeMethodS256}
	return !time.Now().After(c.expires) && c.grant.ClientID == clientID && c.grant.RedirectURI == r.RedirectURI &&
		len(r.CodeVerifier) >= minVerifier && oidc.VerifyCodeChallenge(challenge, r.CodeVerifier)
}

func (c *codes) issue(challenge string, grant authn.Grant) string {
	secret, hash := authn.NewSecret("nxo_")
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.byHash, func(_ authn.Hash, old *code) bool { return time.Now().After(old.expires) })
	c.byHash[hash] = &code{challenge, grant, time.Now().Add(codeTTL)}
	return secret
}

// withDefaultRedirect lets a token request leave redirect_uri out. OAuth 2.1 allows that, since PKCE ties the code to
// its client, but the library does not.
func (c *codes) withDefaultRedirect(library http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.ParseForm() != nil {
			web.JSON(w, http.StatusBadRequest,
				oidc.ErrInvalidRequest().WithDescription("The body must be a form of at most 32 KiB."))
			return
		}
		if r.Form.Has("code") && r.Form.Get("redirect_uri") == "" {
			r.Form.Set("redirect_uri", c.redirectOf(r.Form.Get("code")))
		}
		library.ServeHTTP(w, r)
	}
}

// redirectOf is never empty, so that an unknown code is refused as such.
func (c *codes) redirectOf(secret string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if found := c.byHash[authn.HashOf(secret)]; found != nil {
		return found.grant.RedirectURI
	}
	return "unknown"
}

// VerifyClient implements op.Server. A client that has a document is public, and is known by its codes and grants
// alone.
func (s *Server) VerifyClient(_ context.Context, r *op.Request[op.ClientCredentials]) (op.Client, error) {
	if isDocumentURL(r.Data.ClientID) {
		return libraryClient{client: client{ID: r.Data.ClientID}}, nil
	}
	c, known := s.clients.find(r.Data.ClientID)
	if !known || c.Secret != "" && !c.Secret.Matches(r.Data.ClientSecret) {
		return nil, op.NewStatusError(oidc.ErrInvalidClient().
			WithDescription("The client is unknown, or its secret is wrong."), http.StatusUnauthorized)
	}
	return libraryClient{client: c}, nil
}

// CodeExchange implements op.Server.
func (s *Server) CodeExchange(_ context.Context, r *op.ClientRequest[oidc.AccessTokenRequest]) (*op.Response, error) {
	s.codes.mu.Lock()
	defer s.codes.mu.Unlock()
	c := s.codes.byHash[authn.HashOf(r.Data.Code)]
	if c == nil || !c.matches(r.Client.GetID(), r.Data) {
		return nil, oidc.ErrInvalidGrant().WithDescription(
			"The code is unknown or expired, or is not that of this client, redirect_uri and code_verifier.")
	}
	if c.grant.ID != "" {
		if err := s.opts.Credentials.RevokeMisused(c.grant.ID, "its code was used twice"); err != nil {
			return nil, publicError(err)
		}
		return nil, oidc.ErrInvalidGrant().WithDescription("The code was used before, so its grant is revoked.")
	}
	if err := s.checkResource(r.Data.Resource, c.grant); err != nil {
		return nil, err
	}
	issued, err := s.opts.Credentials.CreateGrant(c.grant, s.opts.TTLs)
	if err == nil {
		c.grant = issued.Grant
	}
	return s.respond(issued, err)
}

func (s *Server) checkResource(indicators []string, grant authn.Grant) error {
	if s.resourceOf(indicators, grant.Resource) != grant.Resource {
		return errTarget()
	}
	return nil
}

// RefreshToken implements op.Server.
func (s *Server) RefreshToken(_ context.Context, r *op.ClientRequest[oidc.RefreshTokenRequest]) (*op.Response, error) {
	check := func(grant authn.Grant) error { return s.checkResource(r.Data.Resource, grant) }
	return s.respond(s.opts.Credentials.Refresh(r.Client.GetID(), r.Data.RefreshToken, s.opts.TTLs, check))
}

func (s *Server) respond(issued authn.Issued, err error) (*op.Response, error) {
	if err != nil {
		return nil, publicError(err)
	}
	return op.NewResponse(oidc.AccessTokenResponse{
		AccessToken: issued.AccessToken, TokenType: oidc.BearerToken, RefreshToken: issued.RefreshToken,
		ExpiresIn: uint64(max(s.opts.TTLs.Access/time.Second, 1)), Scope: []string{scope},
	}), nil
}

// publicError keeps the library from showing a cause that may hold a path. It logs that instead.
func publicError(err error) error {
	_, isOAuth := errors.AsType[*oidc.Error](err)
	failure, isFault := errors.AsType[*fault.Error](err)
	switch {
	case isOAuth:
		return err
	case errors.Is(err, authn.ErrReused):
		return oidc.ErrInvalidGrant().WithDescription("The refresh token was used before, so its grant is revoked.")
	case errors.Is(err, authn.ErrNoGrant):
		return oidc.ErrInvalidGrant().WithDescription("The refresh token is unknown, or its grant has ended.")
	case isFault && failure.Code == fault.DiskFull:
		return oidc.ErrServerError().WithDescription("%s", failure.Message)
	}
	return oidc.ErrServerError().WithParent(err)
}

// Revocation implements op.Server. Either kind of token ends its whole grant.
func (s *Server) Revocation(_ context.Context, r *op.ClientRequest[oidc.RevocationRequest]) (*op.Response, error) {
	if err := s.opts.Credentials.RevokeByToken(r.Client.GetID(), r.Data.Token); err != nil {
		return nil, publicError(err)
	}
	return op.NewResponse(struct{}{}), nil
}
