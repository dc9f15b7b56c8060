// Package sso asks an OpenID Connect provider who someone is. Package user decides what follows from the answer.
//
// It keeps nothing between requests: each one reads the provider's description and keys again. So a broker starts while
// the provider is down, and a key that the provider has withdrawn stops counting at once.
package sso

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/oauth2"
)

// CallbackPath is where the provider sends the browser back to.
const CallbackPath = "/console/sso/callback"

// usualScopes are asked for if the provider lists them. Some providers need "groups", and others refuse it.
var usualScopes = []string{"profile", "email", "groups", oidc.ScopeOfflineAccess}

// Provider is the broker's OpenID Connect provider.
type Provider struct {
	Config
	// RedirectURI must be registered with the provider.
	RedirectURI string

	transport http.RoundTripper
	timeout   time.Duration
}

// New returns nil if single sign-on is off. config must have passed its Check.
func New(config Config, publicURL string) *Provider {
	if config.Issuer == "" {
		return nil
	}
	return &Provider{
		Config: config, RedirectURI: publicURL + CallbackPath, transport: newTransport(), timeout: timeout,
	}
}

// Name is what pages call the provider.
func (p *Provider) Name() string {
	issuer, _ := url.Parse(p.Issuer) // Check has parsed it
	return issuer.Hostname()
}

// discovered is the provider as it describes itself now.
type discovered struct {
	*oidc.Provider
	client  oauth2.Config
	keysURL string
}

// discover needs a context from connect.
func (p *Provider) discover(ctx context.Context) (*discovered, error) {
	provider, err := oidc.NewProvider(ctx, p.Issuer)
	if other, ok := errors.AsType[*oidc.IssuerMismatchError](err); ok {
		return nil, p.unusable("it calls itself %.200q, so --oidc-issuer must be exactly that", other.Discovered)
	}
	var listed struct {
		Scopes  []string `json:"scopes_supported"`
		KeysURL string   `json:"jwks_uri"`
	}
	if err == nil {
		err = provider.Claims(&listed)
	}
	if err != nil {
		return nil, p.failed("its description", err)
	}
	endpoint := provider.Endpoint()
	addresses := []string{endpoint.AuthURL, endpoint.TokenURL, listed.KeysURL}
	if address := provider.UserInfoEndpoint(); address != "" {
		addresses = append(addresses, address)
	}
	for _, address := range addresses {
		parsed, err := url.Parse(address)
		if err != nil || !protected(parsed) || parsed.Scheme == "http" && strings.HasPrefix(p.Issuer, "https:") {
			return nil, p.unusable("its description lacks an endpoint, or has one that is not https")
		}
	}
	return &discovered{provider, oauth2.Config{
		ClientID: p.ClientID, ClientSecret: p.ClientSecret, Endpoint: endpoint, RedirectURL: p.RedirectURI,
		Scopes: p.scopes(listed.Scopes),
	}, listed.KeysURL}, nil
}

func (p *Provider) scopes(listed []string) []string {
	wanted := strings.Fields(strings.Join(p.Scopes, " "))
	switch {
	case len(wanted) > 0:
	case len(listed) == 0:
		wanted = usualScopes[:2]
	default:
		wanted = slices.DeleteFunc(
			slices.Clone(usualScopes),
			func(s string) bool { return !slices.Contains(listed, s) },
		)
	}
	scopes := []string{oidc.ScopeOpenID}
	for _, scope := range wanted {
		if !slices.Contains(scopes, scope) {
			scopes = append(scopes, scope)
		}
	}
	return scopes
}

// Attempt is the secrets of one visit to the provider. The browser that makes the visit must keep it, sealed.
type Attempt struct {
	State    string `json:"state"`
	Nonce    string `json:"nonce"`
	Verifier string `json:"verifier"`
}

// Start returns a new attempt, and the provider's page to send the browser to.
func (p *Provider) Start(ctx context.Context) (Attempt, string, error) {
	ctx, cancel := p.connect(ctx)
	defer cancel()
	d, err := p.discover(ctx)
	if err != nil {
		return Attempt{}, "", err
	}
	a := Attempt{rand.Text(), rand.Text(), oauth2.GenerateVerifier()}
	options := []oauth2.AuthCodeOption{oidc.Nonce(a.Nonce), oauth2.S256ChallengeOption(a.Verifier)}
	if p.Prompt != "" {
		options = append(options, oauth2.SetAuthURLParam("prompt", p.Prompt))
	}
	return a, d.client.AuthCodeURL(a.State, options...), nil
}

func same(a, b string) bool { return a != "" && subtle.ConstantTimeCompare([]byte(a), []byte(b)) == 1 }

// Finish takes the query with which the browser came back.
func (p *Provider) Finish(ctx context.Context, a Attempt, answer url.Values) (Identity, error) {
	switch {
	case !same(a.State, answer.Get("state")):
		return Identity{}, ErrWrongState
	case answer.Has("iss") && answer.Get("iss") != p.Issuer:
		return Identity{}, invalid("it comes from another issuer")
	case answer.Has("error") || answer.Get("code") == "":
		return Identity{}, p.refused(answer.Get("error"))
	}
	ctx, cancel := p.connect(ctx)
	defer cancel()
	d, err := p.discover(ctx)
	if err != nil {
		return Identity{}, err
	}
	tokens, err := d.client.Exchange(ctx, answer.Get("code"), oauth2.VerifierOption(a.Verifier))
	if err != nil {
		return Identity{}, p.failed("its token endpoint", err)
	}
	id, err := p.verify(ctx, d, tokens)
	switch {
	case err != nil:
		return Identity{}, err
	case id == nil:
		return Identity{}, invalid("it has no ID token")
	case !same(a.Nonce, id.Nonce):
		return Identity{}, invalid("its nonce is that of another sign-in")
	}
	who, err := p.identify(ctx, d, tokens, id, id.Subject)
	granted := d.client.Scopes // a provider need name the scopes only if it gave others (RFC 6749, 5.1)
	if named := tokens.Extra("scope"); named != nil {
		granted = strings.Fields(fmt.Sprint(named))
	}
	who.Offline = who.RefreshToken != "" && slices.Contains(granted, oidc.ScopeOfflineAccess)
	return who, err
}

// Refresh asks about a subject again, without their browser. Even with an error, the Identity has the refresh token to
// keep, since the provider may have replaced the old one by then.
func (p *Provider) Refresh(ctx context.Context, subject, refreshToken string) (Identity, error) {
	ctx, cancel := p.connect(ctx)
	defer cancel()
	d, err := p.discover(ctx)
	if err != nil {
		return Identity{RefreshToken: refreshToken}, err
	}
	tokens, err := d.client.TokenSource(ctx, &oauth2.Token{RefreshToken: refreshToken}).Token()
	if err != nil {
		return Identity{RefreshToken: refreshToken}, p.failed("its token endpoint", err)
	}
	var who Identity
	id, err := p.verify(ctx, d, tokens)
	if err == nil {
		who, err = p.identify(ctx, d, tokens, id, subject)
	}
	who.RefreshToken = keepable(tokens.RefreshToken)
	return who, err
}

// verify returns nil if there is no ID token, which a refresh may leave out.
func (p *Provider) verify(ctx context.Context, d *discovered, tokens *oauth2.Token) (*oidc.IDToken, error) {
	raw, _ := tokens.Extra("id_token").(string)
	if raw == "" {
		return nil, nil
	}
	id, err := d.Verifier(&oidc.Config{ClientID: p.ClientID}).Verify(ctx, raw)
	if _, expired := errors.AsType[*oidc.TokenExpiredError](err); expired {
		return nil, invalid("its ID token has expired, so the broker's clock or the provider's may be wrong")
	}
	if err != nil {
		// The library does not say whether it could get the keys.
		if err := p.checkKeys(ctx, d); err != nil {
			return nil, err
		}
		return nil, invalid(
			"its ID token is malformed, is not valid yet, or has the wrong signature, issuer or audience",
		)
	}
	var party struct {
		ClientID string `json:"azp"`
	}
	if id.Claims(&party) != nil || party.ClientID != "" && party.ClientID != p.ClientID {
		return nil, invalid("its ID token was issued to another client")
	}
	return id, nil
}

// Probe reads the provider's description and keys, and returns the scopes that a sign-in asks for.
func (p *Provider) Probe(ctx context.Context) (scopes []string, err error) {
	ctx, cancel := p.connect(ctx)
	defer cancel()
	d, err := p.discover(ctx)
	if err != nil {
		return nil, err
	}
	return d.client.Scopes, p.checkKeys(ctx, d)
}
