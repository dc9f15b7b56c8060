// Package idp runs oauth2-proxy/mockoidc, an OpenID Connect provider that shares no code with the broker, on loopback.
package idp

import (
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"testing"

	"github.com/golang-jwt/jwt/v5"
	"github.com/oauth2-proxy/mockoidc"

	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// Its refresh tokens outlast any session, but it does not list the scope that says so.
func init() { mockoidc.ScopesSupported = append(mockoidc.ScopesSupported, "offline_access") }

// Claims are what the provider says about someone.
type Claims = map[string]any

// Person is an account at the provider.
type Person struct {
	Subject string
	// Token is added to the ID token, in which it may replace any claim. UserInfo is added to the userinfo.
	Token, UserInfo Claims
}

// Named returns a person whose ID token has a name, an email address and these groups.
func Named(name string, groups ...string) Person {
	token := Claims{"preferred_username": name, "email": name + "@example.com", "email_verified": true}
	if len(groups) > 0 {
		token["groups"] = groups
	}
	return Person{Subject: "subject-of-" + name, Token: token}
}

// Provider is a running provider.
type Provider struct {
	*mockoidc.MockOIDC
	t *testing.T

	mu       sync.Mutex // held across each request, since mockoidc does not guard its sessions
	people   map[string]Person
	visitor  string
	replaced map[string]http.HandlerFunc
}

// New starts a provider, which stops when the test ends. To a browser it is another site than a broker on 127.0.0.1.
func New(t *testing.T) *Provider { return Serve(t, must.Get(net.Listen("tcp", "127.0.0.1:0"))) }

// Serve is New on a given listener, which decides the issuer.
func Serve(t *testing.T, listener net.Listener) *Provider {
	p := &Provider{
		MockOIDC: must.Get(mockoidc.NewServer(nil)), t: t,
		people: map[string]Person{}, replaced: map[string]http.HandlerFunc{},
	}
	must.Do(p.AddMiddleware(p.intercept))
	must.Do(p.Start(namedListener{listener}, nil))
	t.Cleanup(func() { must.Do(p.Server.Close()) })
	return p
}

// namedListener makes mockoidc call itself localhost.
type namedListener struct{ net.Listener }

func (l namedListener) Addr() net.Addr {
	return &net.UnixAddr{Net: "tcp", Name: strings.Replace(l.Listener.Addr().String(), "127.0.0.1", "localhost", 1)}
}

func (p *Provider) intercept(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		p.mu.Lock()
		for prefix, handler := range p.replaced {
			if strings.HasPrefix(r.URL.Path, prefix) {
				p.mu.Unlock()
				handler(w, r)
				return
			}
		}
		defer p.mu.Unlock()
		switch {
		case r.URL.Path == mockoidc.AuthorizationEndpoint && r.Method == http.MethodGet:
			// As at a real provider, the way back starts with a click on its own site.
			w.Header().Set("Content-Type", "text/html")
			fmt.Fprint(w, `<!doctype html><main><form method="post"><button>Continue</button></form></main>`)
			return
		case r.URL.Path == mockoidc.AuthorizationEndpoint:
			p.QueueUser(account{p, p.visitor})
		case r.FormValue("grant_type") == "refresh_token" && p.isRemoved(r.FormValue("refresh_token")):
			p.QueueError(&mockoidc.ServerError{Code: http.StatusBadRequest, Error: mockoidc.InvalidGrant})
		}
		next.ServeHTTP(w, r)
	})
}

func (p *Provider) isRemoved(refreshToken string) bool {
	subject := must.Get(must.Get(p.Keypair.VerifyJWT(refreshToken, p.Now)).Claims.GetSubject())
	_, known := p.people[subject]
	return !known
}

// Settings are those of a broker that uses this provider, with the groups admins, members and auditors.
func (p *Provider) Settings() sso.Config {
	config := sso.DefaultConfig()
	config.Issuer, config.ClientID, config.ClientSecret = p.Issuer(), p.ClientID, p.ClientSecret
	config.AdminGroups, config.MemberGroups = []string{"admins"}, []string{"members"}
	config.AuditorGroups = []string{"auditors"}
	return config
}

// Set adds or changes an account, and makes it the one that browsers are signed in to.
func (p *Provider) Set(person Person) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.people[person.Subject], p.visitor = person, person.Subject
}

// Remove deletes an account, whose refresh tokens then fail.
func (p *Provider) Remove(person Person) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.people, person.Subject)
}

// Replace has handler answer for the paths with this prefix, until undo is called.
func (p *Provider) Replace(prefix string, handler http.HandlerFunc) (undo func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.replaced[prefix] = handler
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.replaced, prefix)
	}
}

// Break drops the connection of each request, until undo is called.
func (p *Provider) Break() (undo func()) {
	return p.Replace("/", func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
}

// Visit signs in at the provider's page as person, and returns the URL that it sends the browser back to.
func (p *Provider) Visit(page string, person Person) *url.URL {
	p.t.Helper()
	p.Set(person)
	request := must.Get(http.NewRequestWithContext(p.t.Context(), http.MethodPost, page, nil))
	check.Equal(p.t, "the host of "+page, request.URL.Host, p.Server.Addr)
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	must.Do(err)
	defer response.Body.Close()
	check.Equal(p.t, "the provider's status", response.StatusCode, http.StatusFound)
	return must.Get(response.Location())
}

// account gives mockoidc a person's present claims. Its methods run within a request.
type account struct {
	provider *Provider
	subject  string
}

func (a account) ID() string { return a.subject }

func (a account) Userinfo([]string) ([]byte, error) {
	claims := Claims{"sub": a.subject}
	maps.Copy(claims, a.provider.people[a.subject].UserInfo)
	return json.Marshal(claims)
}

func (a account) Claims(_ []string, standard *mockoidc.IDTokenClaims) (jwt.Claims, error) {
	claims := must.Decode[jwt.MapClaims](must.Encode(standard))
	maps.Copy(claims, a.provider.people[a.subject].Token)
	return claims, nil
}
