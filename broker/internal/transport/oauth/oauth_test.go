package oauth

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/zitadel/oidc/v3/pkg/oidc"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/testbed/inmemory"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const (
	publicURL = "https://broker.example"
	redirect  = "https://app.example/callback"
	verifier  = "a-verifier-of-at-least-forty-three-characters"
)

// fixture is a Server with one registered client, and one node, n, whose server is app.
type fixture struct {
	*Server
	mux      web.Mux
	clientID string
	// by is the sign-in that requests are put to.
	by *authn.Principal
}

func newFixture(t *testing.T) *fixture {
	broker := inmemory.New(t)
	broker.AddNode("n", "read")
	f := &fixture{Server: must.Get(Open(Options{
		Store: broker.Store, Credentials: broker.Credentials, Fleet: broker.Fleet, Audit: broker.Audit,
		Tools:     broker.Tools,
		PublicURL: publicURL, TTLs: authn.TokenTTLs{Access: time.Hour}, Documents: Documents{NoFetch: true},
	}))}
	f.by = broker.Credentials.Local()
	f.Register(&f.mux)
	f.clientID = f.registerClient(redirect, "none").ClientID
	return f
}

// response has the members of every JSON response that the tests read.
type response struct {
	Error        string
	ClientID     string `json:"client_id"`
	ClientSecret string `json:"client_secret"`
	AccessToken  string `json:"access_token"`
	RefreshToken string `json:"refresh_token"`
}

func (f *fixture) post(path, contentType, body string) (decoded response) {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, path, strings.NewReader(body))
	r.Header.Set("Content-Type", contentType)
	f.mux.ServeHTTP(w, r)
	must.Do(json.Unmarshal(w.Body.Bytes(), &decoded))
	return decoded
}

func (f *fixture) registerClient(uri, authMethod string) response {
	body := must.Get(json.Marshal(metadata{Redirects: []string{uri}, AuthMethod: oidc.AuthMethod(authMethod)}))
	return f.post(registerPath, "application/json", string(body))
}

// form takes pairs of name and value, of which later ones replace earlier ones.
func (f *fixture) form(pairs []string, overrides ...string) url.Values {
	values := url.Values{"client_id": {f.clientID}}
	pairs = append(pairs, overrides...)
	for i := 0; i < len(pairs); i += 2 {
		values.Set(pairs[i], pairs[i+1])
	}
	return values
}

func (f *fixture) postForm(path string, pairs []string, overrides ...string) response {
	return f.post(path, "application/x-www-form-urlencoded", f.form(pairs, overrides...).Encode())
}

func (f *fixture) authorize(overrides ...string) (*Request, error) {
	return f.Read(context.Background(), f.by, f.form([]string{
		"redirect_uri", redirect, "response_type", "code", "state", "s",
		"code_challenge_method", "S256", "code_challenge", oidc.NewSHACodeChallenge(verifier),
	}, overrides...))
}

// code returns that of a request which the user has allowed.
func (f *fixture) code(overrides ...string) string {
	answer := must.Get(must.Get(f.authorize(overrides...)).Allow(authz.ScopeSpec{}, time.Time{}))
	return must.Get(url.Parse(answer)).Query().Get("code")
}

func (f *fixture) exchange(code string, overrides ...string) response {
	return f.postForm(tokenPath, []string{
		"grant_type", "authorization_code", "code", code, "redirect_uri", redirect, "code_verifier", verifier,
	}, overrides...)
}

func (f *fixture) refresh(token string, overrides ...string) response {
	return f.postForm(tokenPath, []string{"grant_type", "refresh_token", "refresh_token", token}, overrides...)
}

func (f *fixture) opens(path, token string) bool {
	r := httptest.NewRequest(http.MethodPost, path, nil)
	r.Header.Set("Authorization", "Bearer "+token)
	return f.Authenticate(httptest.NewRecorder(), r) != nil
}

func TestOnlySafeRedirectsCanBeRegistered(t *testing.T) {
	f := newFixture(t)
	for uri, safe := range map[string]bool{
		"http://127.0.0.1:7/cb": true, "cursor://cb": true, "com.example.app:/cb": true,
		"http://app.example/cb": false, "https://app.example/cb#x": false, "https://user@app.example/": false,
		"https://äpp.example/": false, "javascript:alert(1)": false, "https:///cb": false,
	} {
		if got := f.registerClient(uri, "none"); (got.Error == "") != safe {
			t.Errorf("%s: got %+v", uri, got)
		}
	}
}

func TestABadRequestIsRedirectedOnlyToARegisteredURI(t *testing.T) {
	f := newFixture(t)
	for _, change := range [][]string{
		{"client_id", "unknown"}, {"client_id", "https://app.example/client.json"}, {"redirect_uri", redirect + "/x"},
	} {
		if r, err := f.authorize(change...); err == nil {
			t.Errorf("%v: got %+v", change, r)
		}
	}
	for change, want := range map[[2]string]string{
		{"response_type", "token"}:                      "unsupported_response_type",
		{"code_challenge_method", "plain"}:              "invalid_request",
		{"code_challenge", ""}:                          "invalid_request",
		{"resource", "https://other.example/mcp"}:       "invalid_target",
		{"resource", publicURL + "/nodes/n/absent/mcp"}: "invalid_target",
	} {
		refusal := must.Get(f.authorize(change[:]...)).Refusal
		query := must.Get(url.Parse(refusal)).Query()
		if !strings.HasPrefix(refusal, redirect+"?") || query.Get("error") != want || query.Get("state") != "s" ||
			query.Get("iss") != publicURL {
			t.Errorf("%v: got %s", change, refusal)
		}
	}
}

func TestACodeNeedsAllOfItsRequestAndWorksOnce(t *testing.T) {
	f := newFixture(t)
	code := f.code()
	for change, want := range map[[2]string]string{
		{"client_id", f.registerClient(redirect, "none").ClientID}: "invalid_grant",
		{"redirect_uri", redirect + "/x"}:                          "invalid_grant",
		{"code_verifier", verifier + "x"}:                          "invalid_grant",
		{"resource", publicURL + "/nodes/n/app/mcp"}:               "invalid_target",
	} {
		if got := f.exchange(code, change[:]...); got.Error != want {
			t.Errorf("%v: got %+v", change, got)
		}
	}
	token := f.exchange(code).AccessToken
	if !f.opens("/mcp", token) {
		t.Fatal("the right exchange failed")
	}
	if got := f.exchange(code); got.Error != "invalid_grant" || f.opens("/mcp", token) {
		t.Errorf("a second use must revoke the grant: %+v", got)
	}
	code = f.code()
	f.codes.find(code).Expires = time.Now().Add(-time.Second)
	if got := f.exchange(code); got.Error != "invalid_grant" {
		t.Errorf("an expired code: %+v", got)
	}
}

func TestAGrantOpensOneEndpoint(t *testing.T) {
	f := newFixture(t)
	paths := []string{"/mcp", "/nodes/n/app/mcp"}
	for _, granted := range paths {
		token := f.exchange(f.code("resource", publicURL+granted)).AccessToken
		for _, path := range append(paths, "/nodes/n/other/mcp") {
			if f.opens(path, token) != (path == granted) || f.opens(path+"/", token) != (path == granted) {
				t.Errorf("a grant for %s, at %s", granted, path)
			}
		}
	}
}

func TestAConfidentialClientNeedsItsSecretOutsideTheQuery(t *testing.T) {
	f := newFixture(t)
	registered := f.registerClient(redirect, "client_secret_post")
	f.clientID = registered.ClientID
	code := f.code()
	inQuery := f.postForm(revokePath+"?client_secret="+registered.ClientSecret, []string{"token", "x"})
	for _, got := range []response{f.exchange(code), f.exchange(code, "client_secret", "wrong"), inQuery} {
		if got.Error != "invalid_client" {
			t.Errorf("got %+v", got)
		}
	}
	if got := f.exchange(code, "client_secret", registered.ClientSecret); !f.opens("/mcp", got.AccessToken) {
		t.Errorf("got %+v", got)
	}
}

func TestOnlyItsOwnClientRefreshesOrRevokesAGrant(t *testing.T) {
	f := newFixture(t)
	first, other := f.exchange(f.code()), f.registerClient(redirect, "none").ClientID
	if got := f.refresh(first.RefreshToken, "client_id", other); got.Error != "invalid_grant" {
		t.Errorf("got %+v", got)
	}
	f.postForm(revokePath, []string{"token", first.AccessToken, "client_id", other})
	second := f.refresh(first.RefreshToken)
	if !f.opens("/mcp", second.AccessToken) {
		t.Fatalf("got %+v", second)
	}
	f.postForm(revokePath, []string{"token", first.AccessToken})
	if f.opens("/mcp", second.AccessToken) || f.refresh(second.RefreshToken).Error != "invalid_grant" {
		t.Error("revoking one token must end the whole grant")
	}
}

// The resolver and the dialer are stubs, so no connection is made.
func TestADocumentIsFetchedOnlyIfAllItsAddressesArePublic(t *testing.T) {
	const public = "8.8.8.8"
	for address, allowed := range map[string]bool{
		public: true, "::ffff:8.8.4.4": true, "2600::1": true,
		"127.0.0.1": false, "10.0.0.1": false, "169.254.0.1": false, "100.64.0.1": false, "::1": false,
		"::ffff:10.0.0.1": false, "fd00::1": false, "64:ff9b::a00:1": false, "2002:a00:1::": false,
	} {
		dialled := false
		d := must.Get(newDocuments(Documents{
			Resolve: func(context.Context, string, string) ([]netip.Addr, error) {
				return []netip.Addr{netip.MustParseAddr(public), netip.MustParseAddr(address)}, nil
			},
			Dial: func(context.Context, string, string) (net.Conn, error) {
				dialled = true
				return nil, io.EOF
			},
		}))
		_, err := d.dialPublic(t.Context(), "app.example:443")
		if dialled != allowed || errors.Is(err, errNotPublic) == allowed {
			t.Errorf("%s: dialled is %t: %v", address, dialled, err)
		}
	}
}
