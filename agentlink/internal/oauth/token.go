package oauth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/nexusd/nexusd/internal/mcp"
)

// tokens is a token endpoint's answer.
type tokens struct {
	access, refresh string
	// lifetime is zero if the provider names none.
	lifetime time.Duration
}

// refusal leaves out the provider's own text, which may repeat a secret.
type refusal struct {
	status int
	code   string
}

func (r refusal) Error() string {
	return fmt.Sprintf("the provider answered HTTP %d %.60s", r.status, r.code)
}

// isFinal reports whether the provider has refused the grant itself, rather than failed for the moment.
func isFinal(err error) bool {
	r, ok := errors.AsType[refusal](err)
	if !ok || r.code == "temporarily_unavailable" || r.code == "server_error" {
		return false
	}
	return r.status == http.StatusBadRequest || r.status == http.StatusUnauthorized ||
		r.code != "" && r.status != http.StatusTooManyRequests && r.status < http.StatusInternalServerError
}

// requestTokens is not x/oauth2's, which cannot name the resource in a refresh, and refuses answers that the
// official MCP client takes.
func (d discovery) requestTokens(r registration, params url.Values) (tokens, error) {
	if r.Resource != "" {
		params.Set("resource", r.Resource)
	}
	if !r.SecretInHeader {
		params.Set("client_id", r.ClientID)
		if r.ClientSecret != "" {
			params.Set("client_secret", r.ClientSecret)
		}
		return d.postTokenRequest(r.TokenURL, params, "", "")
	}
	// RFC 6749 escapes both. The official client does not, and some providers have met no other.
	id, secret := url.QueryEscape(r.ClientID), url.QueryEscape(r.ClientSecret)
	issued, err := d.postTokenRequest(r.TokenURL, params, id, secret)
	refused, _ := errors.AsType[refusal](err)
	unknown := refused.code == "invalid_client" || refused.status == http.StatusUnauthorized
	if unknown && id+secret != r.ClientID+r.ClientSecret {
		return d.postTokenRequest(r.TokenURL, params, r.ClientID, r.ClientSecret)
	}
	return issued, err
}

// postTokenRequest is bound by its own timeout and no caller's, since a rotated token that is not read is lost.
func (d discovery) postTokenRequest(address string, params url.Values, user, password string) (tokens, error) {
	req, err := d.newRequest(context.Background(), http.MethodPost, address, strings.NewReader(params.Encode()))
	if err != nil {
		return tokens{}, err
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	if user != "" {
		req.SetBasicAuth(user, password)
	}
	status, data, err := fetch(req)
	if err != nil {
		return tokens{}, err
	}
	answer := mcp.AsObject(data)
	issued := tokens{access: answer.Text("access_token"), refresh: answer.Text("refresh_token")}
	if status/100 != 2 || answer.Text("error") != "" {
		return tokens{}, refusal{status, answer.Text("error")}
	} else if issued.access == "" {
		return tokens{}, errors.New("the provider's answer is not JSON with an access_token")
	}
	seconds, _ := strconv.ParseFloat(cmp.Or(answer.Text("expires_in"), string(answer.Get("expires_in"))), 32)
	if seconds > 0 && seconds < 1<<31 {
		issued.lifetime = time.Duration(seconds * float64(time.Second))
	}
	return issued, nil
}
