package oauth

import (
	"context"
	"net/http"
	"sync"
	"time"

	"github.com/zitadel/oidc/v3/pkg/oidc"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

const (
	codeTTL     = 2 * time.Minute
	minVerifier = 43
	// maxCodes is how many codes one user has at once. One more displaces their oldest.
	maxCodes = 256
)

// codes are kept in memory only.
type codes struct {
	mu     sync.Mutex // held while one is exchanged
	byHash map[authn.Hash]*code
}

type code struct {
	challenge string
	grant     authn.Grant // with an ID once it has been exchanged
	expires   time.Time
	// consenter follows the rights of the user who consented, even if they sign out. release ends it.
	consenter *authn.Principal
	release   context.CancelFunc
}

func newCode(credentials *authn.Registry, challenge string, grant authn.Grant) *code {
	c := &code{challenge: challenge, grant: grant, expires: time.Now().Add(codeTTL)}
	valid, release := context.WithDeadline(context.Background(), c.expires)
	c.consenter = credentials.Attach(authn.NewPrincipal(valid, authn.Owner, "", "", authz.Scope{}), grant.Holder)
	c.release = release
	return c
}

// matches reports whether a request may exchange the code.
func (c *code) matches(clientID string, r *oidc.AccessTokenRequest) bool {
	challenge := &oidc.CodeChallenge{Challenge: c.challenge, Method: oidc.CodeChallengeMethodS256}
	return !time.Now().After(c.expires) && c.grant.ClientID == clientID && c.grant.RedirectURI == r.RedirectURI &&
		len(r.CodeVerifier) >= minVerifier && oidc.VerifyCodeChallenge(challenge, r.CodeVerifier)
}

func (c *codes) issue(added *code) string {
	secret, hash := authn.NewSecret("nxo_")
	c.mu.Lock()
	defer c.mu.Unlock()
	var held int
	var oldest authn.Hash
	for other, old := range c.byHash {
		if time.Now().After(old.expires) {
			c.drop(other)
		} else if old.grant.UserID == added.grant.UserID {
			if held++; held == 1 || old.expires.Before(c.byHash[oldest].expires) {
				oldest = other
			}
		}
	}
	if held >= maxCodes {
		c.drop(oldest)
	}
	c.byHash[hash] = added
	return secret
}

// drop needs c.mu.
func (c *codes) drop(hash authn.Hash) {
	c.byHash[hash].release()
	delete(c.byHash, hash)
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
