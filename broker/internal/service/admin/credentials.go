package admin

import (
	"cmp"
	"errors"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
)

// Tokens lists the MCP tokens.
func (s *Session) Tokens() []authn.Token {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return nil
	}
	parts.Credentials.FetchUsage()
	return visible(s, parts.Credentials.Tokens(), func(token authn.Token) string { return token.UserID })
}

// Grants lists the OAuth grants.
func (s *Session) Grants() []authn.Grant {
	parts, err := s.openOwn(authz.View)
	if err != nil {
		return nil
	}
	parts.Credentials.FetchUsage()
	return visible(s, parts.Credentials.Grants(), func(grant authn.Grant) string { return grant.UserID })
}

// FindToken finds a token by its id, or by its name among a user's. With no user those are the actor's.
func (s *Session) FindToken(ofUser, idOrName string) (authn.Token, error) {
	_, user, err := s.openFor(authz.View, ofUser)
	if err != nil {
		return authn.Token{}, err
	}
	var namesake string
	for _, token := range s.Tokens() {
		named := strings.EqualFold(token.Name, idOrName)
		if token.UserID == user.ID && named || token.ID == idOrName && (ofUser == "" || token.UserID == user.ID) {
			return token, nil
		} else if named {
			namesake = token.User
		}
	}
	if namesake != "" {
		return authn.Token{}, fault.New(fault.NotFound,
			"%q has no token of that name, but %q has. Give its id, or name its user with --user.", user.Name, namesake)
	}
	return authn.Token{}, authn.ErrNoToken
}

func (s *Session) findGrant(id string) (authn.Grant, error) {
	for _, grant := range s.Grants() {
		if grant.ID == id {
			return grant, nil
		}
	}
	return authn.Grant{}, authn.ErrNoSuchGrant
}

// Credential finds a token or a grant by its id, or one of the actor's tokens by its name.
func (s *Session) Credential(idOrName string) (authn.Grant, error) {
	if grant, err := s.findGrant(idOrName); err == nil {
		return grant, nil
	}
	token, err := s.FindToken("", idOrName)
	if errors.Is(err, authn.ErrNoToken) {
		err = fault.New(fault.NotFound, "No token or grant has that id or name. "+
			`It may have been revoked. "nexusd token list" and "nexusd grant list" show them.`)
	}
	return authn.Grant{Token: token}, err
}

// TokenRequest asks for an MCP token. Its Nodes may be names.
type TokenRequest struct {
	Name string `json:"name"`
	// User is for whom it acts, if that is not the caller.
	User string `json:"user,omitempty"`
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
	parts, user, err := s.actFor(request.User)
	if err != nil {
		return created, err
	}
	scope, bounds := request.ScopeSpec, s.boundsOf(parts, s.actor.HolderFor(user.ID))
	if isEmptyList(scope.Nodes) || isEmptyList(scope.Tools) {
		return created, fault.New(fault.InvalidArgument,
			`"nodes" or "tools" is an empty list. Name some, or leave it out to allow all.`)
	}
	if scope.Nodes, err = bounds.selectors(scope.Nodes); err != nil {
		return created, err
	}
	if scope.Permissions, err = parts.Plugins.PermissionsFor(scope, request.Without); err != nil {
		return created, err
	}
	if err := bounds.checkPermissions(request.Permissions); err != nil {
		return created, err
	}
	scope.Permissions = slices.DeleteFunc(scope.Permissions, bounds.exceededBy) // the default ones
	created.MCPURL = parts.PublicURL + "/mcp"
	created.Token, created.Secret, err = parts.Credentials.CreateFor(
		s.actor, user.ID, request.Name, scope, request.ExpiresAt)
	return created, err
}

// isEmptyList detects a script's list that came out empty, which must not mean "everything".
func isEmptyList(list []string) bool { return list != nil && len(list) == 0 }

// GrantScope validates the scope that was chosen for a new OAuth grant, and replaces its nodes' names with ids. Unlike
// a token, a grant gets no permission by default.
func (s *Session) GrantScope(scope authz.ScopeSpec) (authz.ScopeSpec, error) {
	parts, user, err := s.actFor("")
	if err != nil {
		return scope, err
	}
	bounds := s.boundsOf(parts, s.actor.HolderFor(user.ID))
	if scope.Nodes, err = bounds.selectors(scope.Nodes); err != nil {
		return scope, err
	}
	if scope.Permissions, err = parts.Plugins.ChangePermissions(authz.ScopeSpec{}, scope.Permissions, nil); err != nil {
		return scope, err
	}
	return scope, bounds.checkPermissions(scope.Permissions)
}

// openToken is open for a change to a token.
func (s *Session) openToken(idOrName string) (*Service, authn.Token, error) {
	token, err := s.FindToken("", idOrName)
	if err != nil {
		return nil, token, err
	}
	parts, err := s.open(authz.Change, token.UserID)
	return parts, token, err
}

// openGrant is open for a change to a grant.
func (s *Session) openGrant(id string) (*Service, authn.Grant, error) {
	grant, err := s.findGrant(id)
	if err != nil {
		return nil, grant, err
	}
	parts, err := s.open(authz.Change, grant.UserID)
	return parts, grant, err
}

// RevokeToken revokes a token, by id or name.
func (s *Session) RevokeToken(idOrName string) (authn.Token, error) {
	parts, token, err := s.openToken(idOrName)
	if err != nil {
		return authn.Token{}, err
	}
	return parts.Credentials.Revoke(s.actor, token.ID)
}

// RevokeGrant revokes a grant.
func (s *Session) RevokeGrant(id string) (authn.Grant, error) {
	parts, _, err := s.openGrant(id)
	if err != nil {
		return authn.Grant{}, err
	}
	return parts.Credentials.RevokeGrant(s.actor, id)
}

// EditToken changes a token's scope or expiry, by id or name.
func (s *Session) EditToken(idOrName string, change ScopeChange) (authn.Token, error) {
	parts, token, err := s.openToken(idOrName)
	if err != nil {
		return authn.Token{}, cmp.Or(change.check(), err)
	}
	edit, err := s.newEdit(parts, token, change)
	if err != nil {
		return authn.Token{}, err
	}
	return parts.Credentials.EditToken(s.actor, token.ID, edit)
}

// EditGrant changes a grant's scope or expiry.
func (s *Session) EditGrant(id string, change ScopeChange) (authn.Grant, error) {
	parts, grant, err := s.openGrant(id)
	if err != nil {
		return authn.Grant{}, cmp.Or(change.check(), err)
	}
	edit, err := s.newEdit(parts, grant.Token, change)
	if err != nil {
		return authn.Grant{}, err
	}
	return parts.Credentials.EditGrant(s.actor, id, edit)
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

func (s *Session) newEdit(parts *Service, token authn.Token, change ScopeChange) (authn.Edit, error) {
	if err := change.check(); err != nil {
		return nil, err
	}
	// What another person adds is judged as if they had made the credential.
	holder := s.actor.HolderFor(token.UserID)
	holder.MadeBy = cmp.Or(token.MadeBy, holder.MadeBy)
	bounds := s.boundsOf(parts, holder)
	bounds.held = token.ScopeSpec
	nodes, err := bounds.selectors(change.Nodes)
	if err != nil {
		return nil, err
	}
	return func(scope *authz.ScopeSpec, expires *time.Time) error {
		return cmp.Or(change.apply(parts, nodes, scope, expires), bounds.checkPermissions(change.Permissions))
	}, nil
}

// apply makes a change that has been checked. nodes are its Nodes, as selectors.
func (c ScopeChange) apply(parts *Service, nodes []string, scope *authz.ScopeSpec, expires *time.Time) (err error) {
	if c.AllNodes || len(nodes) > 0 {
		scope.Nodes = nodes
	}
	if c.AllTools || len(c.Tools) > 0 {
		scope.Tools = c.Tools
	}
	if c.NoRates || len(c.Rates) > 0 {
		scope.Rates = c.Rates
	}
	if c.ReadOnly != nil {
		scope.ReadOnly = *c.ReadOnly
	}
	if c.Approve != nil {
		scope.Approve = *c.Approve
	}
	scope.List = cmp.Or(c.List, scope.List)
	if c.NeverExpires || !c.ExpiresAt.IsZero() {
		*expires = c.ExpiresAt
	}
	scope.Permissions, err = parts.Plugins.ChangePermissions(*scope, c.Permissions, c.Without)
	return err
}
