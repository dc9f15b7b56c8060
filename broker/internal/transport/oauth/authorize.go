package oauth

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"time"

	"github.com/zitadel/oidc/v3/pkg/oidc"
	"github.com/zitadel/oidc/v3/pkg/op"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/routing/toolset"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/lazyregexp"
	"github.com/nexusd/nexusd/internal/wire"
)

var challengePattern = lazyregexp.New(`^[A-Za-z0-9_-]{43}$`)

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
	// Refusal is where to send the browser instead of asking the user, or empty.
	Refusal string

	server           *Server
	by               *authn.Principal
	client           client
	state, challenge string
}

// checkMayConsent refuses a user who cannot have a grant.
func checkMayConsent(by *authn.Principal) error { return by.Actor().Check(authz.Change, by.User().ID) }

// Read checks a request that is put to the sign-in by. It may fetch the client's document, and its Refusal would
// redirect anywhere that an anonymous client has registered, so it does neither for someone who cannot consent.
func (s *Server) Read(ctx context.Context, by *authn.Principal, query url.Values) (*Request, error) {
	if err := checkMayConsent(by); err != nil {
		return nil, err
	}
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
		ClientName: c.Name, RedirectURI: query.Get("redirect_uri"), server: s, by: by, client: c,
		state: query.Get("state"), challenge: query.Get("code_challenge"),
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
	r.Resource = s.resourceOf(r.by.User().ID, query["resource"], fleetPath)
	r.NodeID, r.Server, _ = endpointOf(r.Resource)
	switch {
	case query.Get("response_type") != string(oidc.ResponseTypeCode):
		unsupported := &oidc.Error{ErrorType: "unsupported_response_type"}
		r.Refusal = r.refuse(unsupported.WithDescription("Only the response_type code is supported."))
	case query.Get("code_challenge_method") != string(oidc.CodeChallengeMethodS256) ||
		!challengePattern.MatchString(r.challenge):
		r.Refusal = r.refuse(oidc.ErrInvalidRequest().
			WithDescription("PKCE with the code_challenge_method S256 is required."))
	case r.Resource == "" || r.NodeID != "" && !r.reachesServer():
		r.Refusal = r.refuse(errTarget())
	}
	return r, nil
}

// reachesServer is false alike for a server that does not exist, and for one of which the user may use nothing.
func (r *Request) reachesServer() bool {
	node, _ := r.server.opts.Fleet.Find(r.NodeID)
	return r.server.opts.Tools.For(r.by).HasServer(toolset.Endpoint{Node: node, Server: r.Server})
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
	return r.refuse(oidc.ErrAccessDenied().WithDescription("The user said no."))
}

// Allow returns where to send the browser, with a code for a grant of the user's that has this scope. With a zero
// expires it lasts until it is revoked.
func (r *Request) Allow(granted authz.ScopeSpec, expires time.Time) (string, error) {
	s, c, by := r.server, r.client, r.by
	holder := by.HolderFor(by.User().ID)
	if err := granted.Check(); err != nil {
		return "", err
	}
	consent := by.AuditRecord("grant.consent", c.Name+" at "+r.Destination)
	var err error
	if c.Granted || isDocumentURL(c.ID) {
		err = s.opts.Audit.Commit(consent, nil)
	} else {
		c.Granted, c.GrantedBy, c.Source = true, holder.UserID, ""
		err = s.clients.save(c, s.opts.Audit.Updater(consent))
	}
	if err != nil {
		return "", err
	}
	code, err := s.codes.issue(r.challenge, authn.Grant{
		Token:    authn.Token{Name: c.Name, Holder: holder, ScopeSpec: granted, ExpiresAt: expires.UTC()},
		ClientID: c.ID, RedirectURI: r.RedirectURI, Resource: r.Resource,
	})
	if err != nil {
		return "", err
	}
	return r.answer(&op.CodeResponseType{Code: code, State: r.state}), nil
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
func (s *Server) CodeExchange(ctx context.Context, r *op.ClientRequest[oidc.AccessTokenRequest]) (*op.Response, error) {
	c := s.codes.find(r.Data.Code)
	if c == nil || !c.matches(r.Client.GetID(), r.Data) {
		return nil, errBadCode()
	}
	issued, err := s.grantFor(c, r.Data.Resource)
	if err != nil && !fault.Is(err, fault.Unavailable) { // a second use revokes, whatever else is wrong with it
		err = cmp.Or(s.revokeIfUsed(context.WithoutCancel(ctx), c), err)
	}
	return s.respond(issued, err)
}

func (s *Server) grantFor(c *code, resources []string) (authn.Issued, error) {
	if checkMayConsent(c.consenter) != nil {
		return authn.Issued{},
			oidc.ErrInvalidGrant().WithDescription("The user who consented can no longer connect a client.")
	}
	if err := s.checkResource(resources, c.Grant); err != nil {
		return authn.Issued{}, err
	}
	return s.opts.Credentials.CreateGrant(c.Grant, s.opts.TTLs, c.use)
}

// revokeIfUsed returns nil for a code that has not been used.
func (s *Server) revokeIfUsed(ctx context.Context, c *code) error {
	grantID, err := s.codes.usedFor(ctx, c)
	if grantID == "" {
		return err
	}
	if err := s.opts.Credentials.RevokeMisused(grantID, "its code was used twice"); err != nil {
		return err
	}
	return oidc.ErrInvalidGrant().WithDescription("The code was used before, so its grant is revoked.")
}

func (s *Server) checkResource(indicators []string, grant authn.Grant) error {
	if s.resourceOf(grant.UserID, indicators, grant.Resource) != grant.Resource {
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
	case isFault && failure.Code == fault.RateLimited: // the user has too many grants
		return oidc.ErrInvalidGrant().WithDescription("%s", failure.Message)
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
