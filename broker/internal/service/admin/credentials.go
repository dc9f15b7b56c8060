package admin

import (
	"cmp"
	"reflect"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
)

// Tokens lists the MCP tokens.
func (s *Session) Tokens() []authn.Token { return s.parts.Credentials.Tokens() }

// Grants lists the OAuth grants.
func (s *Session) Grants() []authn.Grant { return s.parts.Credentials.Grants() }

// Credential finds a token or a grant by its id, or a token by its name.
func (s *Session) Credential(idOrName string) (authn.Grant, error) {
	for _, grant := range s.Grants() {
		if grant.ID == idOrName {
			return grant, nil
		}
	}
	for _, token := range s.Tokens() {
		if token.ID == idOrName || strings.EqualFold(token.Name, idOrName) {
			return authn.Grant{Token: token}, nil
		}
	}
	return authn.Grant{}, fault.New(fault.NotFound, "No token or grant has that id or name. "+
		`It may have been revoked. "nexusd token list" and "nexusd grant list" show them.`)
}

// TokenRequest asks for an MCP token. Its Nodes may be names.
type TokenRequest struct {
	Name string `json:"name"`
	authz.ScopeSpec
	// Without names default permissions that the token is not to get.
	Without   []string  `json:"without,omitempty"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

// NewToken is a token with its secret, which is shown only this once.
type NewToken struct {
	authn.Token
	Secret string `json:"token"`
	MCPURL string `json:"mcp_url"`
}

// CreateToken makes an MCP token.
func (s *Session) CreateToken(request TokenRequest) (created NewToken, err error) {
	scope := request.ScopeSpec
	if isEmptyList(scope.Nodes) || isEmptyList(scope.Tools) {
		return created, fault.New(fault.InvalidArgument,
			`"nodes" or "tools" is an empty list. Name some, or leave it out to allow all.`)
	}
	if scope.Nodes, err = s.parts.Fleet.Selectors(scope.Nodes); err != nil {
		return created, err
	}
	if scope.Permissions, err = s.parts.Plugins.PermissionsFor(scope, request.Without); err != nil {
		return created, err
	}
	created.MCPURL = s.parts.PublicURL + "/mcp"
	created.Token, created.Secret, err = s.parts.Credentials.Create(s.actor, request.Name, scope, request.ExpiresAt)
	return created, err
}

// isEmptyList detects a script's list that came out empty, which must not mean "everything".
func isEmptyList(list []string) bool { return list != nil && len(list) == 0 }

// GrantScope validates the scope that was chosen for a new OAuth grant, and replaces its nodes' names with ids. Unlike
// a token, a grant gets no permission by default.
func (s *Session) GrantScope(scope authz.ScopeSpec) (_ authz.ScopeSpec, err error) {
	if scope.Nodes, err = s.parts.Fleet.Selectors(scope.Nodes); err != nil {
		return scope, err
	}
	scope.Permissions, err = s.parts.Plugins.ChangePermissions(authz.ScopeSpec{}, scope.Permissions, nil)
	return scope, err
}

// RevokeToken revokes a token, by id or name.
func (s *Session) RevokeToken(idOrName string) (authn.Token, error) {
	return s.parts.Credentials.Revoke(s.actor, idOrName)
}

// RevokeGrant revokes a grant.
func (s *Session) RevokeGrant(id string) (authn.Grant, error) {
	return s.parts.Credentials.RevokeGrant(s.actor, id)
}

// EditToken changes a token's scope or expiry, by id or name.
func (s *Session) EditToken(idOrName string, change ScopeChange) (authn.Token, error) {
	edit, err := s.newEdit(change)
	if err != nil {
		return authn.Token{}, err
	}
	return s.parts.Credentials.EditToken(s.actor, idOrName, edit)
}

// EditGrant changes a grant's scope or expiry.
func (s *Session) EditGrant(id string, change ScopeChange) (authn.Grant, error) {
	edit, err := s.newEdit(change)
	if err != nil {
		return authn.Grant{}, err
	}
	return s.parts.Credentials.EditGrant(s.actor, id, edit)
}

// ScopeChange is an edit of a token or a grant. What it leaves out stays.
type ScopeChange struct {
	// Nodes and Tools replace their lists. Nodes may be names.
	Nodes    []string `json:"nodes,omitzero"`
	AllNodes bool     `json:"all_nodes,omitempty"`
	Tools    []string `json:"tools,omitzero"`
	AllTools bool     `json:"all_tools,omitempty"`
	ReadOnly *bool    `json:"read_only,omitempty"`
	Approve  *bool    `json:"approve,omitempty"`
	// List is "full" or "compact".
	List string `json:"list,omitempty"`
	// Rates replaces the rate limits. The calls that they have counted stay counted.
	Rates   []string `json:"rates,omitzero"`
	NoRates bool     `json:"no_rates,omitempty"`
	// Permissions adds to those that it has. Without takes some away, and wins.
	Permissions  []string  `json:"permissions,omitempty"`
	Without      []string  `json:"without,omitempty"`
	ExpiresAt    time.Time `json:"expires_at,omitzero"`
	NeverExpires bool      `json:"never_expires,omitempty"`
}

// IsZero reports whether it changes nothing.
func (c ScopeChange) IsZero() bool { return reflect.ValueOf(c).IsZero() }

func (c ScopeChange) check() error {
	switch {
	case c.IsZero():
		return fault.New(fault.InvalidArgument, "The request names nothing to change.")
	case isEmptyList(c.Nodes) || isEmptyList(c.Tools):
		return fault.New(fault.InvalidArgument,
			`"nodes" or "tools" is an empty list. Name some, or set "all_nodes" or "all_tools" to allow all.`)
	case isEmptyList(c.Rates):
		return fault.New(fault.InvalidArgument, `"rates" is an empty list. Name some, or set "no_rates" to lift all.`)
	case c.AllNodes && c.Nodes != nil, c.AllTools && c.Tools != nil, c.NoRates && c.Rates != nil,
		c.NeverExpires && !c.ExpiresAt.IsZero():
		return fault.New(fault.InvalidArgument,
			"The request both sets and lifts the limit on nodes, tools, rates or time.")
	}
	return authz.ScopeSpec{Tools: c.Tools, List: c.List, Rates: c.Rates}.Check()
}

func (s *Session) newEdit(change ScopeChange) (authn.Edit, error) {
	if err := change.check(); err != nil {
		return nil, err
	}
	nodes, err := s.parts.Fleet.Selectors(change.Nodes)
	if err != nil {
		return nil, err
	}
	return func(scope *authz.ScopeSpec, expires *time.Time) (err error) {
		if change.AllNodes || len(nodes) > 0 {
			scope.Nodes = nodes
		}
		if change.AllTools || len(change.Tools) > 0 {
			scope.Tools = change.Tools
		}
		if change.NoRates || len(change.Rates) > 0 {
			scope.Rates = change.Rates
		}
		if change.ReadOnly != nil {
			scope.ReadOnly = *change.ReadOnly
		}
		if change.Approve != nil {
			scope.Approve = *change.Approve
		}
		scope.List = cmp.Or(change.List, scope.List)
		if change.NeverExpires || !change.ExpiresAt.IsZero() {
			*expires = change.ExpiresAt
		}
		scope.Permissions, err = s.parts.Plugins.ChangePermissions(*scope, change.Permissions, change.Without)
		return err
	}, nil
}
