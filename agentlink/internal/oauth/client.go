// Package oauth signs a node in to the MCP servers that need OAuth, and keeps their tokens on the node.
package oauth

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/atomicfile"
	"github.com/nexusd/nexusd/internal/private"
)

const (
	requestTimeout = 20 * time.Second
	// maxRefreshLead is how long before its expiry an access token is replaced.
	maxRefreshLead = 30 * time.Second
	// retryAfter spares the provider a refresh for each call, when refreshing fails or does not help.
	retryAfter  = 5 * time.Second
	grantFormat = 1
)

// registration is who the node is to one authorization server.
type registration struct {
	Issuer       string `json:"issuer"`
	TokenURL     string `json:"token_url"`
	ClientID     string `json:"client_id"`
	ClientSecret string `json:"client_secret,omitempty"`
	// SecretInHeader is set for HTTP Basic.
	SecretInHeader bool `json:"secret_in_header,omitempty"`
	// Resource is the MCP server as its metadata names it (RFC 8707), or empty if it has no metadata.
	Resource string `json:"resource,omitempty"`
}

// grant is the outcome of a sign-in, as it is stored. It never changes.
type grant struct {
	Format int `json:"format"`
	registration
	Scopes       []string  `json:"scopes,omitempty"`
	AccessToken  string    `json:"access_token,omitempty"`
	RefreshToken string    `json:"refresh_token,omitempty"`
	RefreshAt    time.Time `json:"refresh_at,omitzero"`
}

// Client has the tokens of one server. The methods that a transport calls also take a nil Client, which has none.
type Client struct {
	path string
	log  zerolog.Logger

	entry     atomic.Pointer[discovery] // never nil
	grant     atomic.Pointer[grant]     // never nil
	challenge atomic.Pointer[challenge]
	pending   atomic.Pointer[signIn]
	needed    atomic.Bool
	// unproven is set from a refresh until the server accepts its token.
	unproven atomic.Bool

	mu          sync.Mutex // held across a change of the grant, so one refresh runs at a time
	lastRefresh time.Time
	lastFailure error
}

// Applies reports whether a server can use OAuth: it has an HTTP URL, and no credentials in its entry.
func Applies(server mcpconfig.Server) bool {
	for name := range server.Headers {
		if strings.EqualFold(name, "Authorization") {
			return false
		}
	}
	u, err := url.Parse(server.URL)
	return err == nil && u.Host != "" && u.User == nil
}

// Open loads a server's tokens from dir. They belong to its name and URL, so no other address ever gets them.
func Open(dir string, server mcpconfig.Server, log zerolog.Logger) *Client {
	key := sha256.Sum256([]byte(server.Name + "\n" + server.URL))
	c := &Client{path: filepath.Join(dir, fmt.Sprintf("%x.json", key[:12]))}
	c.log = log.With().Str("server", server.Name).Logger()
	var stored grant
	data, err := private.ReadFile(c.path)
	if err == nil && (json.Unmarshal(data, &stored) != nil || stored.Format != grantFormat) {
		stored = grant{}
		err = fmt.Errorf("%s is damaged, or from a newer agentlink", c.path)
	}
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		c.log.Warn().Err(err).Msg("cannot read the MCP server's OAuth tokens; it needs a new sign-in")
	}
	c.grant.Store(&stored)
	c.SetEntry(server)
	return c
}

// SetEntry takes a changed entry of the same name and URL.
func (c *Client) SetEntry(server mcpconfig.Server) {
	u, _ := url.Parse(server.URL) // with such a URL, Applies is false
	c.entry.Store(&discovery{server: u, headers: server.Headers})
}

// SignedIn reports whether there is a token.
func (c *Client) SignedIn() bool { return c != nil && c.grant.Load().AccessToken != "" }

// Needed reports whether a running server has refused a call for lack of a sign-in.
func (c *Client) Needed() bool { return c != nil && c.needed.Load() }

// SetNeeded sets what Needed reports, until the next sign-in.
func (c *Client) SetNeeded(needed bool) {
	if c != nil {
		c.needed.Store(needed)
	}
}

// Token returns the access token, or "" without one. It refreshes one that is about to expire.
func (c *Client) Token() (string, error) {
	if c == nil {
		return "", nil
	}
	g := c.grant.Load()
	if g.RefreshAt.IsZero() || time.Now().Before(g.RefreshAt) {
		return g.AccessToken, nil
	}
	if token, err := c.refresh(g.AccessToken, false); err == nil {
		return token, nil
	}
	return g.AccessToken, nil // it may still work, and Replace reports the failure if it does not
}

// Accepted notes that the server has taken a token.
func (c *Client) Accepted() {
	if c.unproven.Load() {
		c.unproven.Store(false)
	}
}

// Replace returns what to send in place of a token that the server has refused. That may be the same one, or none.
func (c *Client) Replace(refused string) (string, error) { return c.refresh(refused, true) }

func (c *Client) refresh(old string, refused bool) (string, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	g := c.grant.Load()
	if g.AccessToken != old || g.RefreshToken == "" {
		return g.AccessToken, nil
	}
	if time.Since(c.lastRefresh) < retryAfter && (c.lastFailure != nil || refused && c.unproven.Load()) {
		return old, c.lastFailure
	}
	issued, err := c.entry.Load().requestTokens(g.registration,
		url.Values{"grant_type": {"refresh_token"}, "refresh_token": {g.RefreshToken}})
	c.lastRefresh = time.Now()
	c.lastFailure = nil
	next := g.with(issued)
	if err != nil && !isFinal(err) {
		c.lastFailure = fmt.Errorf("its OAuth token cannot be refreshed: %w", err)
		return old, c.lastFailure
	} else if err != nil {
		c.log.Warn().Err(err).Msg("the MCP server's OAuth sign-in has ended")
	}
	// The old refresh token may be spent, so the new one is used even if it cannot be saved.
	if err := private.WriteJSON(c.path, next); err != nil {
		c.log.Error().Err(err).Msg("cannot save the MCP server's OAuth tokens; after a restart it needs a new sign-in")
	}
	c.unproven.Store(true)
	c.grant.Store(next)
	return next.AccessToken, nil
}

// with returns the grant with new tokens, which may be none.
func (g *grant) with(issued tokens) *grant {
	next := &grant{Format: grantFormat, registration: g.registration, Scopes: g.Scopes, AccessToken: issued.access}
	if issued.access != "" {
		next.RefreshToken = cmp.Or(issued.refresh, g.RefreshToken)
	}
	if issued.lifetime > 0 && next.RefreshToken != "" {
		// UTC drops the monotonic reading, which stands still while a laptop sleeps.
		next.RefreshAt = time.Now().Add(issued.lifetime - min(issued.lifetime/10, maxRefreshLead)).UTC()
	}
	return next
}

// SignOut forgets the tokens, and any sign-in that has begun.
func (c *Client) SignOut() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := os.Remove(c.path); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	defer atomicfile.SyncDir(filepath.Dir(c.path)) // the change is made even where this fails
	c.pending.Store(nil)
	c.grant.Store(&grant{})
	return nil
}
