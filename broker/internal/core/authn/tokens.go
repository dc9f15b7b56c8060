package authn

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	tokenKeyPrefix = "token/"
	tokenIDPrefix  = "token_"
)

// errNoToken does not repeat the name: people paste the secret itself.
var errNoToken = fault.New(fault.NotFound, `No token has that id or name. "nexusd token list" shows them.`)

// Token describes an MCP token, without its secret.
type Token struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	authz.ScopeSpec
	CreatedAt time.Time `json:"created_at"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

// Tokens lists the MCP tokens by name.
func (r *Registry) Tokens() []Token {
	r.mu.RLock()
	defer r.mu.RUnlock()
	tokens := []Token{}
	for _, c := range r.byID {
		if !c.isGrant() {
			tokens = append(tokens, c.Token)
		}
	}
	slices.SortFunc(tokens, func(a, b Token) int {
		return cmp.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name))
	})
	return tokens
}

// findToken needs r.changing.
func (r *Registry) findToken(idOrName string) *credential {
	for _, c := range r.byID {
		if !c.isGrant() && (c.ID == idOrName || strings.EqualFold(c.Name, idOrName)) {
			return c
		}
	}
	return nil
}

// Create makes an MCP token and returns its secret, for the only time. With a
// zero expires it lasts until it is revoked.
func (r *Registry) Create(by *Principal, name string, scope authz.ScopeSpec, expires time.Time) (Token, string, error) {
	name, err := CleanName(name, tokenIDPrefix)
	if err := cmp.Or(err, scope.Check(), checkExpiry(expires)); err != nil {
		return Token{}, "", err
	}
	r.changing.Lock()
	defer r.changing.Unlock()
	if r.findToken(name) != nil {
		return Token{}, "", fault.New(fault.Conflict,
			"A token is already named %q. Revoke it, or choose another name.", name)
	}
	secret, hash := NewSecret("nxm_")
	next := record{Hash: hash}
	next.Token = Token{NewID(tokenIDPrefix), name, scope, time.Now().UTC().Truncate(time.Second), expires.UTC()}
	c := newCredential(next)
	if err := r.save(c, next, r.audited(by, "token.create", c)); err != nil {
		return Token{}, "", err
	}
	return next.Token, secret, nil
}

// EditToken keeps the token's secret. When it returns, the work that the token no longer allows is cancelled.
func (r *Registry) EditToken(by *Principal, idOrName string, edit Edit) (Token, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	if c := r.findToken(idOrName); c != nil {
		err := r.edit(c, edit, r.audited(by, "token.edit", c))
		return c.Token, err
	}
	return Token{}, errNoToken
}

// Revoke ends a token, with its open calls and its download links.
func (r *Registry) Revoke(by *Principal, idOrName string) (Token, error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	if c := r.findToken(idOrName); c != nil {
		return c.Token, r.remove(c, r.audited(by, "token.revoke", c))
	}
	return Token{}, errNoToken
}
