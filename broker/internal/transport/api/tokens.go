package api

import (
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
)

// TokenRequest is the body of POST /v1/tokens. Its Nodes may be names.
type TokenRequest struct {
	Name string `json:"name"`
	authz.ScopeSpec
	// Without names standard permissions that the token is not to get.
	Without   []string  `json:"without,omitempty"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

// NewToken answers a TokenRequest, with the secret's only appearance.
type NewToken struct {
	authn.Token
	Secret string `json:"token"`
	MCPURL string `json:"mcp_url"`
}

// TokenList answers GET /v1/tokens.
type TokenList struct {
	Tokens []authn.Token `json:"tokens"`
}

func (a *API) listTokens(request) (any, error) { return TokenList{a.Access.Tokens()}, nil }

func (a *API) createToken(r request) (any, error) {
	var wanted TokenRequest
	err := r.decode(&wanted)
	if err != nil {
		return nil, err
	}
	if isEmptyList(wanted.Nodes) || isEmptyList(wanted.Tools) {
		return nil, fault.New(fault.InvalidArgument,
			`"nodes" or "tools" is an empty list. Name some, or leave it out to allow all.`)
	}
	if wanted.Nodes, err = a.Fleet.Selectors(wanted.Nodes); err != nil {
		return nil, err
	}
	if wanted.Permissions, err = a.Plugins.PermissionsFor(wanted.ScopeSpec, wanted.Without); err != nil {
		return nil, err
	}
	token, secret, err := a.Access.Create(r.owner, wanted.Name, wanted.ScopeSpec, wanted.ExpiresAt)
	if err != nil {
		return nil, err
	}
	return NewToken{token, secret, a.PublicURL + "/mcp"}, nil
}

func (a *API) revokeToken(r request) (any, error) {
	return a.Access.Revoke(r.owner, r.PathValue("token"))
}

// GrantList answers GET /v1/grants.
type GrantList struct {
	Grants []authn.Grant `json:"grants"`
}

func (a *API) listGrants(request) (any, error) { return GrantList{a.Access.Grants()}, nil }

func (a *API) revokeGrant(r request) (any, error) {
	return a.Access.RevokeGrant(r.owner, r.PathValue("grant"))
}
