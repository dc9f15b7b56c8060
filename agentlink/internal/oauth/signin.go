package oauth

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"golang.org/x/oauth2"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/private"
	"github.com/nexusd/nexusd/internal/wire"
)

// signInTimeout is how long the owner has to sign in.
const signInTimeout = 10 * time.Minute

// signIn waits for the provider's answer. Its verifier never leaves the node.
type signIn struct {
	grant
	state, verifier, redirectURL string
	issuerRequired               bool
	expires                      time.Time
}

// Begin returns the address at which the owner signs in, in place of any earlier one.
// The browser returns to the broker at publicURL, which passes the answer to Finish.
func (c *Client) Begin(
	ctx context.Context, server mcpconfig.Server, publicURL, nodeID string,
) (address string, expires time.Time, err error) {
	d := *c.entry.Load()
	asked := cmp.Or(c.challenge.Load(), &challenge{})
	resource, err := d.findResource(ctx, asked.metadataURL)
	if err != nil {
		return "", expires, err
	}
	provider, err := d.findServer(ctx, resource)
	if err != nil {
		return "", expires, err
	}
	earlier := c.grant.Load()
	if server.OAuth.ClientID != "" && earlier.ClientID == server.OAuth.ClientID && earlier.Issuer != provider.Issuer {
		return "", expires, fmt.Errorf(`it now names the provider %.200q, but its client id is for %.200q; `+
			`if that is intended, run "nexusd mcp deauthorize" first`, provider.Issuer, earlier.Issuer)
	}
	s := &signIn{
		state: rand.Text(), verifier: oauth2.GenerateVerifier(), issuerRequired: provider.SendsIssuer,
		redirectURL: wire.OAuthCallbackURL(publicURL, nodeID), expires: time.Now().Add(signInTimeout).UTC(),
	}
	s.Scopes = chooseScopes(server.OAuth.Scopes, asked, resource, provider)
	if asked.moreScopes && earlier.Issuer == provider.Issuer {
		s.Scopes = union(earlier.Scopes, s.Scopes)
	}
	identity := wire.NewOAuthClient(publicURL, nodeID)
	identity.Scope = strings.Join(s.Scopes, " ")
	if s.registration, err = d.identify(ctx, provider, server.OAuth, identity); err != nil {
		return "", expires, err
	}
	s.Resource = resource.Resource
	c.pending.Store(s)
	return s.address(provider.AuthorizationURL), s.expires, nil
}

func chooseScopes(configured []string, asked *challenge, resource resourceMetadata, provider *serverMetadata) []string {
	scopes := resource.Scopes
	switch {
	case asked.moreScopes:
		scopes = union(configured, asked.scopes)
	case len(configured) > 0:
		scopes = configured
	case len(asked.scopes) > 0:
		scopes = asked.scopes
	}
	// Alone, it would replace the provider's default scopes.
	if len(scopes) > 0 && slices.Contains(provider.Scopes, offlineScope) {
		return union(scopes, []string{offlineScope})
	}
	return scopes
}

// offlineScope asks an OpenID provider for a refresh token.
const offlineScope = "offline_access"

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

func (s *signIn) address(authorizationURL string) string {
	config := oauth2.Config{
		ClientID: s.ClientID, Endpoint: oauth2.Endpoint{AuthURL: authorizationURL}, RedirectURL: s.redirectURL,
		Scopes: s.Scopes,
	}
	options := []oauth2.AuthCodeOption{oauth2.S256ChallengeOption(s.verifier)}
	if s.Resource != "" {
		options = append(options, oauth2.SetAuthURLParam("resource", s.Resource))
	}
	if slices.Contains(s.Scopes, offlineScope) { // OpenID Connect ignores that scope without this
		options = append(options, oauth2.SetAuthURLParam("prompt", "consent"))
	}
	return config.AuthCodeURL(s.state, options...)
}

const (
	secretInHeader = "client_secret_basic"
	secretInBody   = "client_secret_post"
	noSecret       = "none"

	needsClientID = `register a client there with the redirect URI %s, ` +
		`and put its "clientId" under "oauth" in the entry`
)

// identify takes the entry's client id, or else a metadata document, or else registers (RFC 7591). It registers
// anew for each sign-in, because a provider that has forgotten a client tells only the browser.
func (d discovery) identify(
	ctx context.Context, provider *serverMetadata, configured mcpconfig.OAuth, identity wire.OAuthClient,
) (r registration, err error) {
	r = registration{Issuer: provider.Issuer, TokenURL: provider.TokenURL}
	method := provider.chooseAuthMethod(secretInHeader, secretInBody)
	switch {
	case configured.ClientID != "":
		r.ClientID, r.ClientSecret = configured.ClientID, configured.ClientSecret
	case provider.TakesDocuments && configured.ClientMetadataURL != "":
		r.ClientID = configured.ClientMetadataURL
	case provider.RegistrationURL != "": // before our own document, which the provider may be unable to fetch
		identity.ID = ""
		identity.AuthMethod = provider.chooseAuthMethod(noSecret, secretInHeader, secretInBody)
		registered, err := d.register(ctx, provider.RegistrationURL, identity)
		if err != nil {
			return r, fmt.Errorf("%w; if it uses OAuth, "+needsClientID, err, identity.RedirectURIs[0])
		}
		r.ClientID, r.ClientSecret = registered.Text("client_id"), registered.Text("client_secret")
		method = provider.chooseAuthMethod(registered.Text("token_endpoint_auth_method"), method, noSecret)
	case provider.TakesDocuments && strings.HasPrefix(identity.ID, "https:"):
		r.ClientID = identity.ID
	default:
		return r, fmt.Errorf("its OAuth provider registers no clients; "+needsClientID, identity.RedirectURIs[0])
	}
	if method == noSecret {
		r.ClientSecret = ""
	}
	r.SecretInHeader = method == secretInHeader && r.ClientSecret != ""
	return r, nil
}

// chooseAuthMethod returns the first of preferred that the provider has. One that lists none may have any.
func (m *serverMetadata) chooseAuthMethod(preferred ...string) string {
	for _, method := range preferred {
		if method != "" && (len(m.AuthMethods) == 0 || slices.Contains(m.AuthMethods, method)) {
			return method
		}
	}
	return secretInBody
}

func (d discovery) register(ctx context.Context, address string, identity wire.OAuthClient) (mcp.Object, error) {
	status, data, err := d.send(ctx, http.MethodPost, address, bytes.NewReader(mcp.Encode(identity)))
	answer := mcp.AsObject(data)
	if err == nil && (status/100 != 2 || answer.Text("client_id") == "") {
		detail := strings.TrimSpace(answer.Text("error") + " " + answer.Text("error_description"))
		err = fmt.Errorf("registering a client failed with HTTP %d (%.300s)", status, cmp.Or(detail, "no reason given"))
	}
	return answer, err
}

// Answer is the query with which the provider sends the browser back.
type Answer struct {
	State       string `json:"state"`
	Code        string `json:"code"`
	Issuer      string `json:"iss"`
	Error       string `json:"error"`
	Description string `json:"error_description"`
}

// ParseAnswer reads what the broker has passed on.
func ParseAnswer(body []byte) (answer Answer) {
	_ = json.Unmarshal(body, &answer) // without a state, it matches no sign-in
	return answer
}

// Finish takes the answer to this client's sign-in, once. If it is another's, or late, ours is false.
func (c *Client) Finish(answer Answer) (ours bool, err error) {
	s := c.pending.Load()
	if s == nil || subtle.ConstantTimeCompare([]byte(s.state), []byte(answer.State)) != 1 ||
		time.Now().After(s.expires) {
		return false, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case !c.pending.CompareAndSwap(s, nil):
		return false, nil
	// RFC 9207: the code of another provider must not go to this one.
	case answer.Issuer != s.Issuer && (answer.Issuer != "" || s.issuerRequired):
		return true, errors.New("the answer does not name the provider at which the sign-in began")
	case answer.Error != "":
		return true, fmt.Errorf("the provider said: %.60s %.300s", answer.Error, answer.Description)
	}
	issued, err := c.entry.Load().requestTokens(s.registration, url.Values{
		"grant_type": {"authorization_code"}, "code": {answer.Code}, "code_verifier": {s.verifier},
		"redirect_uri": {s.redirectURL},
	})
	if err != nil {
		return true, fmt.Errorf("the code could not be exchanged: %w", err)
	}
	next := s.with(issued)
	if err := private.WriteJSON(c.path, next); err != nil {
		c.log.Error().Err(err).Msg("cannot save the MCP server's OAuth tokens")
		return true, errors.New("the node cannot write to its state directory")
	}
	c.lastRefresh = time.Time{}
	c.grant.Store(next)
	c.needed.Store(false)
	return true, nil
}
