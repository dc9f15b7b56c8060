package oauth

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"sync"
	"time"

	"github.com/zitadel/oidc/v3/pkg/oidc"
	"github.com/zitadel/oidc/v3/pkg/op"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/internal/fault"
)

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
