package sso_test

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/oauth2-proxy/mockoidc"
	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

const publicURL = "http://127.0.0.1"

func signIn(t *testing.T, at *idp.Provider, p *sso.Provider, person idp.Person) (sso.Identity, error) {
	t.Helper()
	attempt, page, err := p.Start(t.Context())
	if err != nil {
		return sso.Identity{}, err
	}
	return p.Finish(t.Context(), attempt, at.Visit(page, person).Query())
}

func checkRefusal(t *testing.T, err error, reason, words string) {
	t.Helper()
	refusal, ok := errors.AsType[*sso.Refusal](err)
	check.Equal(t, fmt.Sprint("a refusal: ", err), ok, true)
	check.Equal(t, "the reason of "+err.Error(), refusal.Reason, reason)
	check.Contains(t, err.Error(), words)
}

// amend sets fields in what an endpoint of the provider answers.
func amend(at *idp.Provider, path string, serve http.HandlerFunc, fields idp.Claims) (undo func()) {
	return at.Replace(path, func(w http.ResponseWriter, r *http.Request) {
		recorded := httptest.NewRecorder()
		serve(recorded, r)
		answer := must.Decode[idp.Claims](recorded.Body.String())
		maps.Copy(answer, fields)
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, must.Encode(answer))
	})
}

func TestHalfAConfigurationIsRefused(t *testing.T) {
	whole := sso.DefaultConfig()
	must.Do(whole.Check())
	whole.Issuer, whole.ClientID, whole.ClientSecret = "https://id.example.com/", "nexusd", "planted-secret"
	must.Do(whole.Check())
	for words, change := range map[string]func(*sso.Config){
		"needs --oidc-client-secret":               func(c *sso.Config) { c.ClientSecret = "" },
		"needs --oidc-issuer and --oidc-client-id": func(c *sso.Config) { c.Issuer, c.ClientID = "", "" },
		"needs --oidc-issuer and": func(c *sso.Config) {
			*c = sso.DefaultConfig()
			c.AdminGroups = []string{"admins"}
		},
		"http is for loopback": func(c *sso.Config) { c.Issuer = "http://id.example.com" },
		"must be an https URL": func(c *sso.Config) { c.Issuer = "id.example.com" },
		"no password":          func(c *sso.Config) { c.Issuer = "https://a:planted-secret@id.example.com" },
		"before /.well-known/": func(c *sso.Config) { c.Issuer += ".well-known/openid-configuration" },
		"an empty name":        func(c *sso.Config) { c.MemberGroups = []string{"staff", " "} },
		"--oidc-groups-claim":  func(c *sso.Config) { c.GroupsClaim = "" },
		"--oidc-max-age":       func(c *sso.Config) { c.MaxAge = 0 },
	} {
		config := whole
		change(&config)
		check.Contains(t, fmt.Sprint(config.Check()), words)
		check.Lacks(t, fmt.Sprint(config.Check()), "planted-secret")
	}
}

func TestGroupsAreFoundWhereProvidersPutThem(t *testing.T) {
	at := idp.New(t)
	for name, c := range map[string]struct {
		claim           string
		token, userInfo idp.Claims
		role            authz.Role
		unknown         bool
	}{
		"a list":          {token: idp.Claims{"groups": []any{7, "x", "members"}}, role: authz.Member},
		"one string":      {token: idp.Claims{"groups": "admins"}, role: authz.Admin},
		"never split":     {token: idp.Claims{"groups": "former admins,members"}},
		"in another case": {token: idp.Claims{"groups": "Admins"}},
		"no claim":        {},
		"userinfo only":   {userInfo: idp.Claims{"groups": []string{"auditors"}}, role: authz.Auditor},
		"the token first": {token: idp.Claims{"groups": []string{}}, userInfo: idp.Claims{"groups": "admins"}},
		"a path": {
			claim: "realm_access.roles", role: authz.Member,
			token: idp.Claims{"realm_access": idp.Claims{"roles": []string{"members"}}, "groups": "admins"},
		},
		"a URL": {
			claim: "https://example.com/groups", role: authz.Admin,
			token: idp.Claims{"https://example.com/groups": "admins"},
		},
		"a reference": {unknown: true, token: idp.Claims{
			"_claim_names": idp.Claims{"groups": "s"}, "_claim_sources": idp.Claims{"s": idp.Claims{}},
		}},
	} {
		config := at.Settings()
		if c.claim != "" {
			config.GroupsClaim = c.claim
		}
		person := idp.Person{Subject: "s", Token: c.token, UserInfo: c.userInfo}
		who := must.Get(signIn(t, at, sso.New(config, publicURL), person))
		check.Equal(t, name+": the role", who.Role, c.role)
		check.Equal(t, name+": known", who.GroupsKnown, !c.unknown)
	}
}

func TestTheHighestRoleWinsInAnyOrder(t *testing.T) {
	config := sso.Config{
		AdminGroups:   []string{"a"},
		MemberGroups:  []string{"m", " n"},
		AuditorGroups: []string{"u", "a"},
	}
	rapid.Check(t, func(t *rapid.T) {
		groups := rapid.SliceOf(rapid.SampledFrom([]string{"a", "m", "n", "u", "x", "A", ""})).Draw(t, "groups")
		var want authz.Role
		for _, ascending := range [][2]string{{"u", "auditor"}, {"n", "member"}, {"m", "member"}, {"a", "admin"}} {
			if slices.Contains(groups, ascending[0]) {
				want = authz.Role(ascending[1])
			}
		}
		if got := config.RoleOf(groups); got != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	})
}

func TestScopesAreThoseThatTheProviderLists(t *testing.T) {
	at := idp.New(t)
	config := at.Settings()
	asked := func() url.Values {
		_, page, err := sso.New(config, publicURL).Start(t.Context())
		must.Do(err)
		return must.Get(url.Parse(page)).Query()
	}
	check.Equal(t, "the scopes", asked().Get("scope"), "openid profile email groups offline_access")
	undo := amend(at, mockoidc.DiscoveryEndpoint, at.Discovery, idp.Claims{"scopes_supported": []string{"email", "x"}})
	check.Equal(t, "where fewer are listed", asked().Get("scope"), "openid email")
	undo()
	check.Equal(t, "PKCE", asked().Get("code_challenge_method"), "S256")
	check.Equal(t, "a prompt", asked().Has("prompt"), false)
	config.Scopes, config.Prompt = []string{"roles email", "openid"}, "consent"
	check.Equal(t, "the given prompt", asked().Get("prompt"), "consent")
	check.Equal(t, "the given scopes", asked().Get("scope"), "openid roles email")
}

func TestACodeNeedsTheVerifierOfItsAttempt(t *testing.T) {
	at := idp.New(t)
	p := sso.New(at.Settings(), publicURL)
	attempt, page, err := p.Start(t.Context())
	must.Do(err)
	attempt.Verifier = strings.Repeat("x", 43)
	_, err = p.Finish(t.Context(), attempt, at.Visit(page, idp.Named("ana")).Query())
	checkRefusal(t, err, sso.ProviderRefused, "invalid_grant")
}

func TestAWrongSecretIsNamedButNotQuoted(t *testing.T) {
	at := idp.New(t)
	config := at.Settings()
	config.ClientSecret = "planted-secret" // which mockoidc repeats in its error
	_, err := signIn(t, at, sso.New(config, publicURL), idp.Named("ana"))
	checkRefusal(t, err, sso.ProviderRefused, "--oidc-client-secret")
	check.Lacks(t, err.Error(), "planted-secret")
}

func TestAFaultyProviderIsAnOutage(t *testing.T) {
	at := idp.New(t)
	answer := func(status int, body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", at.Issuer()+"/elsewhere")
			w.WriteHeader(status)
			fmt.Fprint(w, body)
		}
	}
	faults := map[string]http.HandlerFunc{
		"an error":   answer(http.StatusInternalServerError, "planted-words"),
		"a redirect": answer(http.StatusTemporaryRedirect, "planted-words"),
		"not JSON":   answer(http.StatusOK, "planted-words"),
		"endless": func(w http.ResponseWriter, _ *http.Request) {
			for err := error(nil); err == nil; {
				_, err = fmt.Fprint(w, strings.Repeat(" ", 1<<16))
			}
		},
		"silent": func(_ http.ResponseWriter, r *http.Request) {
			_ = r.ParseForm() // the server notices a closed connection only after the body
			<-r.Context().Done()
		},
	}
	for _, path := range []string{
		mockoidc.DiscoveryEndpoint, mockoidc.TokenEndpoint, mockoidc.JWKSEndpoint, mockoidc.UserinfoEndpoint,
	} {
		for name, fault := range faults {
			t.Run(path+" "+name, func(t *testing.T) {
				p := sso.New(at.Settings(), publicURL)
				attempt, page, err := p.Start(t.Context())
				must.Do(err)
				if name == "silent" {
					p.SetTimeout(300 * time.Millisecond)
				}
				defer at.Replace(path, fault)()
				_, err = p.Finish(t.Context(), attempt, at.Visit(page, idp.Named("ana")).Query())
				checkRefusal(t, err, sso.ProviderDown, "is not available")
				check.Lacks(t, err.Error(), "planted-words")
			})
		}
	}
}

func TestTheDescriptionIsChecked(t *testing.T) {
	at := idp.New(t)
	config := at.Settings()
	config.Issuer += "/"
	_, err := sso.New(config, publicURL).Probe(t.Context())
	checkRefusal(t, err, sso.ProviderDown, fmt.Sprintf("calls itself %q", at.Issuer()))

	at.Replace(mockoidc.DiscoveryEndpoint, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, must.Encode(idp.Claims{
			"issuer": at.Issuer(), "authorization_endpoint": "javascript:void(0)",
			"token_endpoint": at.TokenEndpoint(), "jwks_uri": at.JWKSEndpoint(),
		}))
	})
	_, _, err = sso.New(at.Settings(), publicURL).Start(t.Context())
	checkRefusal(t, err, sso.ProviderDown, "not https")
}

func TestARefreshReadsTheGroupsAgain(t *testing.T) {
	at := idp.New(t)
	p := sso.New(at.Settings(), publicURL)
	who := must.Get(signIn(t, at, p, idp.Named("ana", "admins")))
	at.Set(idp.Named("ana", "auditors"))
	check.Equal(t, "the role", must.Get(p.Refresh(t.Context(), who.Subject, who.RefreshToken)).Role, authz.Auditor)

	kept, err := p.Refresh(t.Context(), "someone else", who.RefreshToken)
	checkRefusal(t, err, sso.InvalidToken, "subject")
	check.Equal(t, "the token to keep", kept.RefreshToken, who.RefreshToken)
	at.Remove(idp.Named("ana"))
	_, err = p.Refresh(t.Context(), who.Subject, who.RefreshToken)
	checkRefusal(t, err, sso.ProviderRefused, "invalid_grant")
}

func TestATokenIsOfflineOnlyIfTheProviderGaveThatScope(t *testing.T) {
	at := idp.New(t)
	p := sso.New(at.Settings(), publicURL)
	offline := func() bool { return must.Get(signIn(t, at, p, idp.Named("ana"))).Offline }
	check.Equal(t, "with the scopes as asked for", offline(), true)
	for named, want := range map[string]bool{"openid offline_access": true, "openid groups": false} {
		amend(at, mockoidc.TokenEndpoint, at.Token, idp.Claims{"scope": named})
		check.Equal(t, "with the scopes "+named, offline(), want)
	}
}
