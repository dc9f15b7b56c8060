package sso

import (
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/oauth2-proxy/mockoidc"

	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAFaultyIDTokenIsRefused(t *testing.T) {
	s := newSite(t)
	for _, c := range []struct {
		claim string
		value any
		words string
	}{
		{"nonce", "planted-claim", "nonce"},
		{"nonce", nil, "nonce"},
		{"aud", "planted-claim", "audience"},
		{"azp", "planted-claim", "another client"},
		{"iss", s.provider.Issuer() + "/planted-claim", "issuer"},
		{"exp", time.Now().Add(-time.Minute).Unix(), "has expired"},
		{"exp", nil, "malformed"},
		{"nbf", time.Now().Add(time.Hour).Unix(), "not valid yet"},
		{"sub", "", "no subject"},
	} {
		person := idp.Named("planted-name", "admins")
		person.Token[c.claim] = c.value
		s.refusesPerson(person, "INVALID_TOKEN", c.words)
	}
	s.refusesPerson(idp.Person{Subject: "planted-subject", UserInfo: idp.Claims{"sub": "other", "groups": "admins"}},
		"INVALID_TOKEN", "someone else")

	other := must.Get(must.Get(mockoidc.RandomKeypair(2048)).JWKS())
	s.provider.Replace(mockoidc.JWKSEndpoint, func(w http.ResponseWriter, _ *http.Request) { must.Get(w.Write(other)) })
	s.refusesPerson(idp.Named("planted-name", "admins"), "INVALID_TOKEN", "signature")
	check.Lacks(t, s.auditLog()+s.Log.String(), "planted", "eyJ", "user.join", s.provider.ClientSecret)
}

func withParameter(callback, name, value string) string {
	changed := must.Get(url.Parse(callback))
	query := changed.Query()
	query.Set(name, value)
	return changed.Path + "?" + query.Encode()
}

func TestACallbackWorksOnceAndOnlyInItsBrowser(t *testing.T) {
	s := newSite(t)
	ana, web, other := idp.Named("ana", "members"), s.NewWebClient(), s.NewWebClient()
	callback := s.visit(web, ana)
	const words = "started in another browser"
	s.refuses(web, withParameter(callback, "state", "another"), "WRONG_STATE", words)
	s.refuses(web, withParameter(callback, "state", ""), "WRONG_STATE", words)
	s.refuses(other, callback, "WRONG_STATE", words)
	code := must.Get(url.Parse(s.visit(s.NewWebClient(), ana))).Query().Get("code")
	s.refuses(other, withParameter(s.visit(other, ana), "code", code), "PROVIDER_REFUSED", "invalid_grant") // by PKCE
	s.refuses(other, withParameter(s.visit(other, ana), "iss", s.URL), "INVALID_TOKEN", "another issuer")
	s.refuses(other, withParameter(s.visit(other, ana), "error", "access_denied"), "PROVIDER_REFUSED", "cancelled")
	check.Lacks(t, other.Get(withParameter(s.visit(other, ana), "error", "planted-words")).Body, "planted")

	cookies := web.Cookies()
	s.Restart() // the broker keeps nothing of a visit
	check.Equal(t, "the callback", web.Get(callback).Status, http.StatusSeeOther)
	check.Equal(t, "signed in", signedIn(web), true)
	s.refuses(web, callback, "WRONG_STATE", words)
	s.NewWebClient().Get(callback, "Cookie", cookies).Contains(t, http.StatusUnauthorized, "invalid_grant")
	s.NewWebClient().Get(callback, "Cookie", strings.Replace(cookies, "=", "=AAAA", 1)).
		Contains(t, http.StatusUnauthorized, words)
	check.Lacks(t, s.auditLog()+s.Log.String(), code)
}

func TestTheBrowserReturnsOnlyToOurOwnPages(t *testing.T) {
	s := newSite(t)
	ana, app := idp.Named("ana", "members"), s.NewOAuthClient("app")
	for next, want := range map[string]string{
		"/console/access?q=a": "/console/access?q=a", app.AuthorizeURL(): app.AuthorizeURL(), "": "/console",
		"https://other.example/x": "/console", "//other.example": "/console", `/\other.example`: "/console",
		"/console/../mcp": "/console", "https://other.example/console/access": "/console/access",
	} {
		web := s.NewWebClient()
		callback := s.visitFrom(web, "/console/sso?next="+url.QueryEscape(next), ana)
		check.Equal(t, "after "+next, web.Get(callback+"&next=/console/nodes").Header.Get("Location"), want)
	}
	s.NewWebClient().PostForm("/console/sso?next=/console?"+strings.Repeat("x", 4000), nil).
		Contains(t, http.StatusBadRequest, "too long")
	check.Equal(t, "from another site",
		s.NewWebClient().PostForm("/console/sso", nil, "Sec-Fetch-Site", "cross-site").Status, http.StatusForbidden)
}

func TestEachTabHasItsOwnVisitAndTheCookiesAreBounded(t *testing.T) {
	s := newSite(t)
	web := s.NewWebClient()
	var callbacks []string
	for range 20 {
		callbacks = append(callbacks, s.visit(web, idp.Named("ana", "members")))
	}
	check.Equal(t, "under 4 KiB of cookies", len(web.Cookies()) < 4096, true)
	s.refuses(web, callbacks[0], "WRONG_STATE", "Start it again")
	for _, callback := range callbacks[17:] {
		check.Equal(t, "a recent tab", web.Get(callback).Status, http.StatusSeeOther)
	}
}

func TestOneAddressCannotFloodTheProviderOrTheAuditLog(t *testing.T) {
	s := newSite(t)
	web := s.NewWebClient()
	check.Eventually(t, "a limit", func() bool {
		return web.Get("/console/sso/callback").Status == http.StatusTooManyRequests
	})
	check.Equal(t, "a password still works", signedIn(s.SignInOwner()), true)
}

func TestWithoutAProviderNothingMentionsOne(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	pages := b.SignInOwner().Get("/console/account").Body + b.NewWebClient().Get("/console/sign-in").Body
	check.Lacks(t, pages, "sign-on", "/console/sso", "Sign in with")
	b.NewWebClient().PostForm("/console/sso", nil).Contains(t, http.StatusNotFound, "no single sign-on")
	b.NewWebClient().Get("/console/sso/callback").Contains(t, http.StatusNotFound, "no single sign-on")
}

func TestTheCommandsNameTheRedirectURIAndNeverTheSecret(t *testing.T) {
	t.Parallel()
	provider := idp.New(t)
	undo := provider.Break()
	m := testbed.NewMachine(t, variables(provider)...)
	printed := m.Sh("nexusd serve --help")
	half := m.ShFails("env NEXUS_OIDC_CLIENT_ID= nexusd serve --listen 127.0.0.1:0")
	check.Contains(t, half, "single sign-on also needs --oidc-client-id")

	process, address := m.Serve("--self-signed --listen 127.0.0.1:0")
	redirect := "https://" + address + "/console/sso/callback"
	down := m.Sh("nexusd doctor --json || true")
	check.Contains(t, down, "through localhost is not available", redirect)
	undo()
	up := m.Sh("nexusd doctor --json")
	check.Contains(t, up, provider.Issuer()+" answers", "openid profile email groups", redirect)
	check.Lacks(t, printed+half+down+up+process.Output.String(), provider.ClientSecret)
	check.Equal(t, "files with the secret", len(testbed.FilesContaining(m.DataDir, provider.ClientSecret)), 0)
}
