package doctor

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/nexusd/nexusd/internal/diag"
	"github.com/nexusd/nexusd/internal/wire"
)

const maxOAuthAnswer = 64 << 10

// checkOAuth takes a client's steps. It compares the URLs that it is given, and follows none.
func (c *urlChecker) checkOAuth(ctx context.Context) diag.Finding {
	const resourcePath = "/.well-known/oauth-protected-resource/mcp"
	const serverPath = "/.well-known/oauth-authorization-server"
	resp, err := send(ctx, c.client, http.MethodPost, c.at("/mcp"), nil)
	if err == nil {
		defer resp.Body.Close()
	}
	if err != nil || resp.StatusCode != http.StatusUnauthorized ||
		!strings.Contains(resp.Header.Get("WWW-Authenticate"), c.at(resourcePath)) {
		return oauthCheck.Failed(
			"Have the proxy pass the broker's 401 answers on as they are, with their WWW-Authenticate header.",
			"/mcp does not tell a client without a token where to sign in.")
	}
	for _, document := range []struct{ path, member, want string }{
		{resourcePath, "resource", c.at("/mcp")}, {serverPath, "issuer", c.at("")},
		{"/.well-known/oauth-protected-resource", "resource", c.at("/mcp")},
	} {
		if err := c.checkDocument(ctx, document.path, document.member, document.want); err != nil {
			return oauthCheck.Failed("Have the proxy forward /.well-known/ to the broker; a rule for certificates "+
				"or for dot files often catches it.",
				"Clients cannot discover OAuth at %s: %s.", document.path, diag.Cause(err))
		}
	}
	var blocked []string
	for _, request := range c.oauthRequests() {
		if err := c.checkOAuthRoute(ctx, request); err != nil {
			blocked = append(blocked, fmt.Sprintf("%s %s (%s)", request.method, request.path, diag.Cause(err)))
		}
	}
	if len(blocked) > 0 {
		return oauthCheck.Failed("Have the proxy forward all of /oauth/ to the broker, and pass its answers on as "+
			"they are. Exempt it from bot filters, firewall rules and any sign-in of the proxy's own.",
			"Sign-ins cannot finish, because the broker's answer does not come from %s.", strings.Join(blocked, ", "))
	}
	return oauthCheck.Passed("Clients can discover where to sign in, and reach every OAuth route.")
}

func (c *urlChecker) checkDocument(ctx context.Context, path, member, want string) error {
	resp, err := send(ctx, c.client, http.MethodGet, c.at(path), nil)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return unexpectedResponse{status: resp.StatusCode}
	}
	var document map[string]any
	if json.NewDecoder(io.LimitReader(resp.Body, maxOAuthAnswer)).Decode(&document) != nil || document[member] != want {
		return fmt.Errorf("its %s is not %s", member, want)
	}
	return nil
}

// oauthRequest looks like a client's, since filters go by content too, but makes the broker store nothing.
type oauthRequest struct {
	method, path, query, contentType, body string
	// answers has, by status, words that the broker's own answer has in its Location or its body. A refusal by one of
	// the broker's rate limits shows as well as any that the request has arrived.
	answers map[int]string
}

func (c *urlChecker) oauthRequests() []oauthRequest {
	const (
		form     = "application/x-www-form-urlencoded"
		client   = "client_doctor"
		redirect = "http://localhost:8787/callback"
		node     = wire.OAuthPath + "node_doctor"
	)
	secret := strings.Repeat("doctor", 8)[:43]
	authorization := url.Values{
		"response_type": {"code"}, "client_id": {client}, "redirect_uri": {redirect}, "state": {secret},
		"code_challenge": {secret}, "code_challenge_method": {"S256"}, "scope": {"mcp"}, "resource": {c.at("/mcp")},
	}.Encode()
	toSignIn := map[int]string{http.StatusSeeOther: "/console/sign-in"}
	unknownClient := map[int]string{http.StatusUnauthorized: "invalid_client"}
	return []oauthRequest{
		{
			method: http.MethodPost, path: "/oauth/register", contentType: "application/json",
			// The fragment has it refused.
			body: `{"client_name":"nexusd doctor","redirect_uris":["` + redirect + `#doctor"],` +
				`"grant_types":["authorization_code","refresh_token"],"token_endpoint_auth_method":"none"}`,
			answers: map[int]string{
				http.StatusBadRequest: "invalid_redirect_uri", http.StatusTooManyRequests: "too many clients",
			},
		},
		{method: http.MethodGet, path: "/oauth/authorize", query: authorization, answers: toSignIn},
		{
			method: http.MethodPost, path: "/oauth/authorize", query: authorization, contentType: form,
			body: "decision=deny", answers: toSignIn,
		},
		{
			method: http.MethodPost, path: "/oauth/token", contentType: form, answers: unknownClient,
			body: url.Values{
				"grant_type": {"authorization_code"}, "client_id": {client}, "code": {secret},
				"code_verifier": {secret}, "redirect_uri": {redirect}, "resource": {c.at("/mcp")},
			}.Encode(),
		},
		{
			method: http.MethodPost, path: "/oauth/revoke", contentType: form, answers: unknownClient,
			body: url.Values{"client_id": {client}, "token": {secret}}.Encode(),
		},
		{
			method: http.MethodGet, path: node + wire.OAuthCallback,
			query: url.Values{"code": {secret}, "state": {secret}}.Encode(),
			answers: map[int]string{
				http.StatusBadRequest: "No node took this sign-in", http.StatusTooManyRequests: "Too many sign-ins",
			},
		},
		{
			method: http.MethodGet, path: node + wire.OAuthDocument,
			answers: map[int]string{http.StatusOK: c.at(node + wire.OAuthCallback)},
		},
	}
}

func (c *urlChecker) checkOAuthRoute(ctx context.Context, r oauthRequest) error {
	var headers []string
	if r.contentType != "" {
		headers = []string{"Content-Type", r.contentType, "Origin", c.at("")}
	}
	target := strings.TrimSuffix(c.at(r.path)+"?"+r.query, "?")
	resp, err := send(ctx, c.client, r.method, target, []byte(r.body), headers...)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxOAuthAnswer))
	words, expected := r.answers[resp.StatusCode]
	if err == nil && (!expected || !strings.Contains(resp.Header.Get("Location")+string(body), words)) {
		return unexpectedResponse{status: resp.StatusCode}
	}
	return err
}
