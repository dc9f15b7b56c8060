package oauth

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/zitadel/oidc/v3/pkg/oidc"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

const (
	// codeKeyPrefix is followed by a code's hash. A restored backup must not make a used code new again.
	codeKeyPrefix = store.TransientPrefix + "code/"
	codeTTL       = 2 * time.Minute
	minVerifier   = 43
	// maxCodes is how many codes one user has at once. One more displaces their oldest.
	maxCodes = 256
)

// codes are the authorization codes. Memory has what never changes of each, so a stranger's guess reads nothing. Only
// the store says whether one has been used.
type codes struct {
	store       store.Store
	credentials *authn.Registry

	mu    sync.Mutex
	byKey map[string]*code // by key in the store
}

type codeRecord struct {
	Challenge string      `json:"challenge"`
	Grant     authn.Grant `json:"grant"`
	Expires   time.Time   `json:"expires"`
	// UsedFor is the id of the grant that it was exchanged for.
	UsedFor string `json:"used_for,omitempty"`
}

type code struct {
	codeRecord
	key string
	// consenter follows the rights of the user who consented, even if they sign out. release ends it.
	consenter *authn.Principal
	release   context.CancelFunc
}

func codeKey(secret string) string { return codeKeyPrefix + string(authn.HashOf(secret)) }

func errBadCode() error {
	return oidc.ErrInvalidGrant().WithDescription(
		"The code is unknown or expired, or is not that of this client, redirect_uri and code_verifier.")
}

func (c *code) expired() bool { return time.Now().After(c.Expires) }

// matches reports whether a request may exchange the code.
func (c *code) matches(clientID string, r *oidc.AccessTokenRequest) bool {
	challenge := &oidc.CodeChallenge{Challenge: c.Challenge, Method: oidc.CodeChallengeMethodS256}
	return !c.expired() && c.Grant.ClientID == clientID && c.Grant.RedirectURI == r.RedirectURI &&
		len(r.CodeVerifier) >= minVerifier && oidc.VerifyCodeChallenge(challenge, r.CodeVerifier)
}

// use belongs in the transaction that creates the grant. It fails for all but the first.
func (c *code) use(tx store.Tx, grantID string) error {
	stored, err := store.GetJSON[codeRecord](tx, c.key)
	if errors.Is(err, store.ErrNotFound) || stored.UsedFor != "" {
		return errBadCode()
	} else if err != nil {
		return err
	}
	stored.UsedFor = grantID
	return store.SetJSON(tx, c.key, stored)
}

// usedFor returns the id of the grant that a code was exchanged for, or "".
func (c *codes) usedFor(ctx context.Context, used *code) (string, error) {
	stored, err := store.ReadJSON[codeRecord](ctx, c.store, used.key)
	if errors.Is(err, store.ErrNotFound) {
		return "", nil
	}
	return stored.UsedFor, err
}

// follow loads the codes, and keeps them in step with what other brokers write.
func (c *codes) follow() error {
	return c.store.Follow(store.Follower{
		Prefixes: []string{codeKeyPrefix}, Unguarded: true,
		Load: func(tx store.Tx) error {
			return store.EachJSON(tx, codeKeyPrefix, func(key string, stored codeRecord) error {
				c.put(key, stored)
				return nil
			})
		},
		Apply: func(tx store.Tx, keys []string) error {
			for _, key := range keys {
				switch stored, err := store.GetJSON[codeRecord](tx, key); {
				case errors.Is(err, store.ErrNotFound):
					c.drop(key)
				case err != nil:
					return err
				default:
					c.put(key, stored)
				}
			}
			return nil
		},
	})
}

func (c *codes) put(key string, stored codeRecord) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byKey[key] == nil {
		valid, release := context.WithDeadline(context.Background(), stored.Expires)
		consenter := authn.NewPrincipal(valid, authn.Owner, "", "", authz.Scope{})
		c.byKey[key] = &code{stored, key, c.credentials.Attach(consenter, stored.Grant.Holder), release}
	}
}

func (c *codes) drop(keys ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, key := range keys {
		if dropped := c.byKey[key]; dropped != nil {
			dropped.release()
			delete(c.byKey, key)
		}
	}
}

// find returns nil for an unknown code.
func (c *codes) find(secret string) *code {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byKey[codeKey(secret)]
}

// issue returns a new code for a grant. Every broker that answers knows it by then.
func (c *codes) issue(challenge string, grant authn.Grant) (string, error) {
	secret, _ := authn.NewSecret("nxo_")
	key, added := codeKey(secret), codeRecord{Challenge: challenge, Grant: grant, Expires: time.Now().Add(codeTTL)}
	return secret, c.store.Change(func() error {
		displaced := c.displacedBy(grant.UserID)
		err := store.Detached(c.store)(func(tx store.Tx) error {
			err := store.SetJSON(tx, key, added)
			for _, old := range displaced {
				err = cmp.Or(err, tx.Delete(old))
			}
			return err
		})
		if err == nil {
			c.drop(displaced...)
			c.put(key, added)
		}
		return err
	})
}

// displacedBy returns the keys of the codes that must make way for one more of a user's, and of some that have expired.
func (c *codes) displacedBy(userID string) (keys []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var held []*code
	for key, old := range c.byKey {
		if old.expired() && len(keys) < maxCodes { // so many fit in one transaction
			keys = append(keys, key)
		} else if old.Grant.UserID == userID {
			held = append(held, old)
		}
	}
	slices.SortFunc(held, func(a, b *code) int { return a.Expires.Compare(b.Expires) })
	for _, old := range held[:max(len(held)+1-maxCodes, 0)] {
		keys = append(keys, old.key)
	}
	return keys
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
	if found := c.find(secret); found != nil {
		return found.Grant.RedirectURI
	}
	return "unknown"
}
