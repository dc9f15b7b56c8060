package oauth

import (
	"cmp"
	"encoding/hex"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/zitadel/oidc/v3/pkg/oidc"
	"github.com/zitadel/oidc/v3/pkg/op"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/platform/keyring"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

const (
	maxRedirects = 16
	maxURI       = 2000

	clientKeyPrefix = "client/"
	// Anyone may register, so those that nobody has consented to are bounded.
	maxUngranted = 1000
	ungrantedTTL = 7 * 24 * time.Hour
	// maxUnused bounds the registrations that one user's consents keep although they have no grant.
	maxUnused = 1000
)

var (
	grantTypes  = []oidc.GrantType{oidc.GrantTypeCode, oidc.GrantTypeRefreshToken}
	authMethods = []oidc.AuthMethod{oidc.AuthMethodNone, oidc.AuthMethodPost, oidc.AuthMethodBasic}
)

// client is one that registered, or that a metadata document describes.
type client struct {
	ID        string     `json:"client_id"`
	Name      string     `json:"client_name"`
	Redirects []string   `json:"redirect_uris"`
	Secret    authn.Hash `json:"secret,omitempty"`
	Created   time.Time  `json:"created"`
	// Granted is set once a user has consented. Until then a registration is dropped when it is old, or displaced.
	Granted bool `json:"granted,omitempty"`
	// GrantedBy is the id of the user who consented first, and in whose share it counts.
	GrantedBy string `json:"granted_by,omitempty"`
	// Source stands for the address that registered it, until it is Granted.
	Source string `json:"source,omitempty"`
}

// metadata is what we take of a client's own description.
type metadata struct {
	ID         string          `json:"client_id"`
	Name       string          `json:"client_name"`
	Redirects  []string        `json:"redirect_uris"`
	AuthMethod oidc.AuthMethod `json:"token_endpoint_auth_method"`
}

// parseUnambiguous refuses a URL that could mislead a user about its host.
func parseUnambiguous(text string) (u *url.URL, ok bool) {
	u, err := url.Parse(text)
	return u, err == nil && len(text) <= maxURI && !strings.Contains(text, "#") && u.User == nil &&
		!strings.ContainsFunc(u.Host, func(r rune) bool { return r > unicode.MaxASCII })
}

// client keeps the redirect URIs that are safe, since one that is not must not keep a client from using the others.
func (m metadata) client(id string) (c client, usable bool) {
	isBlank := func(r rune) bool { return !unicode.IsGraphic(r) || unicode.IsSpace(r) }
	name := strings.Join(strings.FieldsFunc(m.Name, isBlank), " ")
	c = client{ID: id, Name: catalog.Clip(cmp.Or(name, "Unnamed client"), authn.MaxName), Created: time.Now().UTC()}
	c.Redirects = slices.DeleteFunc(slices.Clone(m.Redirects), func(uri string) bool { return !isSafeRedirect(uri) })
	return c, len(c.Redirects) > 0 && len(c.Redirects) <= maxRedirects
}

// libraryClient has the methods that the library calls on the paths that we use. The rest are OpenID Connect's.
type libraryClient struct {
	op.Client
	client
}

func (c libraryClient) GetID() string              { return c.ID }
func (c libraryClient) RedirectURIs() []string     { return c.Redirects }
func (libraryClient) GrantTypes() []oidc.GrantType { return grantTypes }
func (libraryClient) DevMode() bool                { return false }

// ApplicationType lets a loopback redirect have any port.
func (libraryClient) ApplicationType() op.ApplicationType { return op.ApplicationTypeNative }

// clients are those that registered.
type clients struct {
	store store.Store

	mu    sync.Mutex
	byKey map[string]client // by key in the store
	// grants lists those of every user.
	grants func() []authn.Grant
}

func (c client) expired() bool { return !c.Granted && time.Since(c.Created) > ungrantedTTL }

func (c *clients) find(id string) (client, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	found, ok := c.byKey[clientKeyPrefix+id]
	return found, ok && !found.expired()
}

// displacedBy returns the registrations that have expired, or else one that must make way for saved: the oldest
// of the address that has the most, so that a flood replaces only itself.
func (c *clients) displacedBy(saved client) []client {
	var expired, waiting []client
	bySource := map[string]int{}
	for _, other := range c.byKey {
		switch {
		case other.Granted || other.ID == saved.ID:
		case other.expired():
			expired = append(expired, other)
		default:
			waiting = append(waiting, other)
			bySource[other.Source]++
		}
	}
	if len(waiting) < maxUngranted {
		return expired
	}
	return []client{slices.MinFunc(waiting, func(a, b client) int {
		return cmp.Or(cmp.Compare(bySource[b.Source], bySource[a.Source]), a.Created.Compare(b.Created))
	})}
}

// unusedBeyondShare returns the oldest registrations that a user's consents keep and that nobody has a grant for, as
// far as they leave no room for one more.
func (c *clients) unusedBeyondShare(userID string) []client {
	used := map[string]bool{}
	for _, grant := range c.grants() {
		used[grant.ClientID] = true
	}
	var unused []client
	for _, other := range c.byKey {
		if other.Granted && cmp.Or(other.GrantedBy, authz.FirstUser) == userID && !used[other.ID] {
			unused = append(unused, other)
		}
	}
	slices.SortFunc(unused, func(a, b client) int { return a.Created.Compare(b.Created) })
	return unused[:max(len(unused)+1-maxUnused, 0)]
}

// follow loads the registrations, and keeps them in step with what other brokers write.
func (c *clients) follow() error {
	return c.store.Follow(store.Follower{
		Prefixes: []string{clientKeyPrefix},
		Load: func(tx store.Tx) error {
			return store.EachJSON(tx, clientKeyPrefix, func(key string, stored client) error {
				c.byKey[key] = stored
				return nil
			})
		},
		Apply: func(tx store.Tx, keys []string) error {
			c.mu.Lock()
			defer c.mu.Unlock()
			for _, key := range keys {
				switch stored, err := store.GetJSON[client](tx, key); {
				case errors.Is(err, store.ErrNotFound):
					delete(c.byKey, key)
				case err != nil:
					return err
				default:
					c.byKey[key] = stored
				}
			}
			return nil
		},
	})
}

func (c *clients) save(saved client, update store.Updater) error {
	return c.store.Change(func() error { return c.trySave(saved, update) })
}

func (c *clients) trySave(saved client, update store.Updater) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if stored := c.byKey[clientKeyPrefix+saved.ID]; stored.Granted { // another user has consented just now
		saved = stored
	}
	dropped := c.displacedBy(saved)
	if saved.Granted {
		dropped = append(dropped, c.unusedBeyondShare(saved.GrantedBy)...)
	}
	err := update(func(tx store.Tx) error {
		err := store.SetJSON(tx, clientKeyPrefix+saved.ID, saved)
		for _, old := range dropped {
			err = cmp.Or(err, tx.Delete(clientKeyPrefix+old.ID))
		}
		return err
	})
	if err != nil {
		return err
	}
	for _, old := range dropped {
		delete(c.byKey, clientKeyPrefix+old.ID)
	}
	c.byKey[clientKeyPrefix+saved.ID] = saved
	return nil
}

// register serves RFC 7591. It answers with what it took, and ignores the rest.
func (s *Server) register(w http.ResponseWriter, r *http.Request) {
	refuse := func(status int, code, why string) {
		web.JSON(w, status, map[string]string{"error": code, "error_description": why})
	}
	if !s.registrations.Allow(throttle.Source(r)) {
		w.Header().Set("Retry-After", "6")
		refuse(http.StatusTooManyRequests, "temporarily_unavailable",
			"This address has registered too many clients. Try again in a few seconds.")
		return
	}
	var meta metadata
	if json.NewDecoder(r.Body).Decode(&meta) != nil {
		refuse(http.StatusBadRequest, "invalid_client_metadata",
			"The body must be a JSON object of client metadata, of at most 32 KiB.")
		return
	}
	c, usable := meta.client(authn.NewID("client_"))
	if !usable {
		refuse(http.StatusBadRequest, "invalid_redirect_uri",
			"redirect_uris needs 1 to 16 URIs that are HTTPS, HTTP on loopback, or of an app's own scheme, with "+
				"no fragment. Schemes that run code, read files or lead to another machine are refused.")
		return
	}
	answer := map[string]any{
		"client_id": c.ID, "client_id_issued_at": c.Created.Unix(), "client_name": c.Name, "redirect_uris": c.Redirects,
		"grant_types": grantTypes, "response_types": []string{"code"},
		"token_endpoint_auth_method": oidc.AuthMethodNone, "scope": scope,
	}
	if meta.AuthMethod == oidc.AuthMethodPost || meta.AuthMethod == oidc.AuthMethodBasic {
		answer["client_secret"], c.Secret = authn.NewSecret("nxk_")
		answer["client_secret_expires_at"] = 0
		answer["token_endpoint_auth_method"] = meta.AuthMethod
	}
	c.Source = hex.EncodeToString(keyring.Sign(s.opts.Store.Keyring().Key("client sources"), throttle.Source(r))[:8])
	if err := s.clients.save(c, store.Detached(s.opts.Store)); err != nil {
		web.Error(w, r, err)
		return
	}
	web.JSON(w, http.StatusCreated, answer)
}
