package testbed

import (
	"crypto/sha256"
	"encoding/base64"
	"maps"
	"net/http"
	"net/url"
	"strings"

	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const (
	// RedirectURI is that of NewOAuthClient.
	RedirectURI = "https://client.example/callback"
	// PKCEVerifier is that of every authorization request.
	PKCEVerifier = "a-verifier-of-the-length-that-pkce-asks-for-at-least"
)

// OAuthClient is a client of the broker's OAuth server. OAuthClient is a client of the broker's OAuth server.
type OAuthClient struct {
	Client `json:"-"`
	ID     string `json:"client_id"`
	Secret string `json:"client_secret"`
}

// RegisterOAuthClient registers a client with this metadata.
func (c Client) RegisterOAuthClient(metadata string) OAuthClient {
	c.T.Helper()
	resp := c.WithToken("").Do(http.MethodPost, "/oauth/register", metadata)
	check.Equal(c.T, "registration: "+resp.Body, resp.Status, http.StatusCreated)
	app := must.Decode[OAuthClient](resp.Body)
	app.Client = c.WithToken("")
	return app
}

// NewOAuthClient registers a public client.
func (c Client) NewOAuthClient(name string) OAuthClient {
	return c.RegisterOAuthClient(
		must.Encode(map[string]any{"client_name": name, "redirect_uris": []string{RedirectURI}}))
}

// AuthorizeURL is the path of the consent page. changes replace its parameters.
func (app OAuthClient) AuthorizeURL(changes ...string) string {
	challenge := sha256.Sum256([]byte(PKCEVerifier))
	query := Form("client_id", app.ID, "redirect_uri", RedirectURI, "response_type", "code", "state", "a b&c",
		"code_challenge", base64.RawURLEncoding.EncodeToString(challenge[:]), "code_challenge_method", "S256")
	maps.Copy(query, Form(changes...))
	return "/oauth/authorize?" + query.Encode()
}

// RedirectQuery returns the query of the URL that a response redirects to.
func (r Response) RedirectQuery() url.Values {
	return must.Get(url.Parse(r.Header.Get("Location"))).Query()
}

// Consent allows an authorization request, and returns the code. It grants everything, unless the form fields in
// choices say otherwise. Consent allows an authorization request, and returns the code. It grants everything, unless
// the form fields in choices say otherwise.
func (web *WebClient) Consent(request string, choices ...string) string {
	web.T.Helper()
	resp := web.Submit(request, append(choices, "decision", "allow", "level", "full", "reach", "all")...)
	check.Equal(web.T, "a code in "+resp.Header.Get("Location")+resp.Body,
		strings.HasPrefix(resp.RedirectQuery().Get("code"), "nxo_"), true)
	return resp.RedirectQuery().Get("code")
}

// Tokens is the token endpoint's answer.
type Tokens struct {
	Access    string `json:"access_token"`
	Refresh   string `json:"refresh_token"`
	ExpiresIn int    `json:"expires_in"`
	Error     string
}

func (app OAuthClient) requestTokens(params url.Values, changes []string) Tokens {
	params.Set("client_id", app.ID)
	maps.Copy(params, Form(changes...))
	return must.Decode[Tokens](app.PostForm("/oauth/token", params).Body)
}

// Exchange redeems a code. changes replace the request's parameters.
func (app OAuthClient) Exchange(code string, changes ...string) Tokens {
	return app.requestTokens(Form("grant_type",
		"authorization_code", "code", code, "redirect_uri", RedirectURI, "code_verifier", PKCEVerifier), changes)
}

// Refresh redeems a refresh token. changes replace the request's parameters.
func (app OAuthClient) Refresh(token string, changes ...string) Tokens {
	return app.requestTokens(Form("grant_type", "refresh_token", "refresh_token", token), changes)
}

// Grant is Consent and then Exchange, which must succeed.
func (web *WebClient) Grant(app OAuthClient, choices ...string) Tokens {
	web.T.Helper()
	granted := app.Exchange(web.Consent(app.AuthorizeURL(), choices...))
	check.Equal(web.T, "the exchange's error", granted.Error, "")
	return granted
}
