package oauth

import (
	"cmp"
	"encoding/json"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/zitadel/oidc/v3/pkg/oidc"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
)

const (
	clientKeyPrefix = "client/"
	// Anyone may register, so those that the owner never consented to are bounded.
	maxUngranted = 1000
	ungrantedTTL = 7 * 24 * time.Hour
)

// clients are those that registered.
type clients struct {
	mu    sync.Mutex
	byKey map[string]client // by key in the store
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
			bySource[other.source]++
		}
	}
	if len(waiting) < maxUngranted {
		return expired
	}
	return []client{slices.MinFunc(waiting, func(a, b client) int {
		return cmp.Or(cmp.Compare(bySource[b.source], bySource[a.source]), a.Created.Compare(b.Created))
	})}
}

func (c *clients) save(saved client, update store.Updater) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	dropped := c.displacedBy(saved)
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
				"no fragment.")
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
	c.source = throttle.Source(r)
	if err := s.clients.save(c, store.Detached(s.opts.Store)); err != nil {
		web.Error(w, r, err)
		return
	}
	web.JSON(w, http.StatusCreated, answer)
}
