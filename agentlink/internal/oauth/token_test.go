package oauth

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"

	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/agentlink/mcpconfig"
)

const secret = "a+b/c%3D=="

// signInAndRefresh uses a provider whose token endpoint, on the server's own origin or another, is token.
func signInAndRefresh(t *testing.T, elsewhere bool, token http.HandlerFunc) {
	mux := http.NewServeMux()
	server, other := httptest.NewServer(mux), httptest.NewServer(mux)
	defer server.Close()
	defer other.Close()
	tokenURL := map[bool]string{false: server.URL, true: other.URL}[elsewhere] + "/token"
	mux.HandleFunc("/.well-known/oauth-authorization-server", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"authorization_endpoint":%q,"token_endpoint":%q}`, server.URL, tokenURL)
	})
	mux.Handle("POST /token", token)
	mux.Handle("POST /token/", token)
	config := mcpconfig.Server{
		Name: "s", URL: server.URL, Headers: map[string]string{"X-Gate": "key"},
		OAuth: mcpconfig.OAuth{ClientID: "id", ClientSecret: secret},
	}
	c := Open(t.TempDir(), config, zerolog.Nop())
	address, _, err := c.Begin(t.Context(), config, "https://broker.example", "node")
	if err != nil {
		t.Fatal(err)
	}
	u, _ := url.Parse(address)
	if ours, err := c.Finish(Answer{State: u.Query().Get("state"), Code: "code"}); !ours || err != nil {
		t.Fatal(ours, err)
	}
	if c.grant.Load().RefreshAt.IsZero() {
		t.Error("its expiry was not read")
	}
	got, err := c.Replace("authorization_code")
	if got != "refresh_token" || err != nil || c.grant.Load().RefreshToken != "r" {
		t.Errorf("%q, %v, %+v", got, err, c.grant.Load())
	}
}

// issue names each access token after its grant, and gives a refresh token only once.
func issue(w http.ResponseWriter, r *http.Request, contentType, lifetime string) {
	w.Header().Set("Content-Type", contentType)
	refresh := map[string]string{"authorization_code": `"r"`, "refresh_token": "null"}[r.FormValue("grant_type")]
	fmt.Fprintf(w, `{"access_token":%q,"refresh_token":%s,"expires_in":%s}`,
		r.FormValue("grant_type"), refresh, lifetime)
}

func issueIf(holds func(*http.Request) bool) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if holds(r) {
			issue(w, r, "application/json", "3600")
		} else {
			http.Error(w, `{"error":"invalid_client"}`, http.StatusUnauthorized)
		}
	}
}

func TestEachTokenEndpointThatTheOfficialClientCanUseWorks(t *testing.T) {
	hasPassword := func(want string) http.HandlerFunc {
		return issueIf(func(r *http.Request) bool {
			_, password, _ := r.BasicAuth()
			return password == want
		})
	}
	answers := func(contentType, lifetime string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) { issue(w, r, contentType, lifetime) }
	}
	for habit, token := range map[string]http.HandlerFunc{
		"behind the entry's gate":   issueIf(func(r *http.Request) bool { return r.Header.Get("X-Gate") == "key" }),
		"wants Accept":              issueIf(func(r *http.Request) bool { return r.Header.Get("Accept") != "" }),
		"decodes the secret":        hasPassword(url.QueryEscape(secret)),
		"takes the secret as it is": hasPassword(secret),
		"calls JSON text":           answers("text/plain", "3600"),
		"counts in fractions":       answers("application/json", "3599.98"),
		"counts in a string":        answers("application/json", `"3600"`),
		"redirects": func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/token" {
				http.Redirect(w, r, "/token/", http.StatusTemporaryRedirect)
			} else {
				issue(w, r, "application/json", "3600")
			}
		},
	} {
		t.Run(habit, func(t *testing.T) { signInAndRefresh(t, false, token) })
	}
}

func TestAnEntrysHeadersGoToNoTokenEndpointElsewhere(t *testing.T) {
	signInAndRefresh(t, true, issueIf(func(r *http.Request) bool { return r.Header.Get("X-Gate") == "" }))
}
