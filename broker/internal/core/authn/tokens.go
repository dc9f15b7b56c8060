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

// ErrNoToken does not repeat the name: people paste the secret itself.
var ErrNoToken = fault.New(fault.NotFound, `No token has that id or name. "nexusd token list" shows them.`)

// Token describes an MCP token, without its secret.
type Token struct {
	ID   string `json:"id"`
	Name string `json:"name"`
	Holder
	// User is the name of its user, in a list and after a change. It is not stored.
	User string `json:"user,omitempty"`
	authz.ScopeSpec
	CreatedAt time.Time `json:"created_at"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
	// ToolsSetAt is when Tools was written. Its patterns mean the names that tools had then.
	ToolsSetAt time.Time `json:"tools_set_at,omitzero"`
	// RateUse has an entry for each of Rates, in a list and after an edit. It is not stored.
	RateUse []RateUse `json:"rate_use,omitempty"`
}

// stampTools must follow each change of Tools.
func (t *Token) stampTools() {
	t.ToolsSetAt = time.Time{}
	if len(t.Tools) > 0 {
		t.ToolsSetAt = time.Now().UTC()
	}
}

// Tokens lists the MCP tokens by name.
func (r *Registry) Tokens() []Token {
	r.mu.RLock()
	defer r.mu.RUnlock()
	tokens := []Token{}
	for _, c := range r.byID {
		if !c.isGrant() {
			tokens = append(tokens, c.describe().Token)
		}
	}
	slices.SortFunc(tokens, func(a, b Token) int {
		return cmp.Or(cmp.Compare(strings.ToLower(a.Name), strings.ToLower(b.Name)), cmp.Compare(a.User, b.User))
	})
	return tokens
}

// findToken takes any token's id, or the name of one of a user's. It needs r.changing.
func (r *Registry) findToken(userID, idOrName string) *credential {
	for _, c := range r.byID {
		if !c.isGrant() && (c.ID == idOrName || c.UserID == userID && strings.EqualFold(c.Name, idOrName)) {
			return c
		}
	}
	return nil
}

// Create makes an MCP token and returns its secret, for the only time. With a
// zero expires it lasts until it is revoked.
func (r *Registry) Create(by *Principal, name string, scope authz.ScopeSpec, expires time.Time) (Token, string, error) {
	return r.CreateFor(by, by.User().ID, name, scope, expires)
}

// CreateFor is Create for a token that acts for the user with this id.
func (r *Registry) CreateFor(
	by *Principal, userID, name string, scope authz.ScopeSpec, expires time.Time,
) (Token, string, error) {
	name, err := CleanName(name, tokenIDPrefix)
	if err := cmp.Or(err, scope.Check(), checkExpiry(expires)); err != nil {
		return Token{}, "", err
	}
	secret, hash := NewSecret("nxm_")
	token, err := changed(r, func() (Token, error) {
		if _, known := r.User(userID); !known { // removed just now, which would leave the token behind
			return Token{}, errNoUser
		}
		if err := r.checkRoom(userID, scope, false); err != nil {
			return Token{}, err
		}
		if r.findToken(userID, name) != nil {
			return Token{}, fault.At("name", fault.New(fault.Conflict,
				"A token is already named %q. Revoke it, or choose another name.", name))
		}
		next := record{Hash: hash}
		next.Token = Token{
			ID: NewID(tokenIDPrefix), Name: name, Holder: by.HolderFor(userID), ScopeSpec: scope,
			CreatedAt: time.Now().UTC().Truncate(time.Second), ExpiresAt: expires.UTC(),
		}
		next.stampTools()
		c := r.newCredential(next)
		err := r.save(c, next, r.audited(by, "token.create", c))
		return c.describe().Token, err
	})
	if err != nil {
		return Token{}, "", err
	}
	return token, secret, nil
}

// EditToken keeps the token's secret. When it returns, the work that the token no longer allows is cancelled.
func (r *Registry) EditToken(by *Principal, idOrName string, edit Edit) (Token, error) {
	return changed(r, func() (Token, error) {
		if c := r.findToken(by.User().ID, idOrName); c != nil {
			err := r.edit(c, edit, r.audited(by, "token.edit", c))
			return c.describe().Token, err
		}
		return Token{}, ErrNoToken
	})
}

// Revoke ends a token, with its open calls and its download links.
func (r *Registry) Revoke(by *Principal, idOrName string) (Token, error) {
	return changed(r, func() (Token, error) {
		if c := r.findToken(by.User().ID, idOrName); c != nil {
			return c.describe().Token, r.remove(c, r.audited(by, "token.revoke", c))
		}
		return Token{}, ErrNoToken
	})
}

var errNoUser = fault.At("user", fault.New(fault.NotFound, `No user has that name. "nexusd user list" shows them.`))

// FindUser returns the user with this id, or this name in any letter case.
func (r *Registry) FindUser(idOrName string) (authz.User, error) {
	if user, known := r.User(idOrName); known {
		return user, nil
	}
	r.users.mu.Lock()
	defer r.users.mu.Unlock()
	for _, user := range r.users.byID {
		if strings.EqualFold(user.Name, strings.TrimSpace(idOrName)) {
			return user, nil
		}
	}
	return authz.User{}, errNoUser
}
