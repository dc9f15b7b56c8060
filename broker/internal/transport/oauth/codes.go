package oauth

import (
	"context"
	"io"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/zitadel/oidc/v3/pkg/oidc"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/cluster"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

const (
	codeTTL     = 2 * time.Minute
	minVerifier = 43
	// maxCodes is how many codes one user has at once. One more displaces their oldest.
	maxCodes = 256
)

// codes are kept in memory only. In a cluster each names the broker that has it, which alone exchanges it.
type codes struct {
	cluster *cluster.Cluster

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
	secret, _ := authn.NewSecret("nxo_")
	if c.cluster != nil {
		secret += "." + c.cluster.Self().String()
	}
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
	c.byHash[authn.HashOf(secret)] = added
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
		if c.forward(w, r) {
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

// forward passes a request whose form is parsed to the broker that has its code, unless that is this one or is gone.
func (c *codes) forward(w http.ResponseWriter, r *http.Request) (done bool) {
	_, suffix, _ := strings.Cut(r.Form.Get("code"), ".")
	number, _ := strconv.ParseInt(suffix, 10, 64) // 0 is no member
	owner := cluster.ID(number)
	if owner == c.cluster.Self() || !c.cluster.Has(owner) || cluster.Forwarded(r.Context()) {
		return false
	}
	body := r.Form.Encode()
	r.Body, r.ContentLength = io.NopCloser(strings.NewReader(body)), int64(len(body))
	headers := maps.Clone(w.Header())
	w.Header().Del("Access-Control-Allow-Origin") // the owner sets them, and a browser refuses a second
	w.Header().Del("Cache-Control")
	if c.cluster.Forward(w, r, owner) != nil {
		maps.Copy(w.Header(), headers)
		web.JSON(w, http.StatusServiceUnavailable, map[string]string{
			"error": "temporarily_unavailable", "error_description": "The broker that issued the code did not answer.",
		})
	}
	return true
}
