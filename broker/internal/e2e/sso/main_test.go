// Package sso tests single sign-on against an independent provider on loopback.
package sso

import (
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"testing"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestMain(m *testing.M) {
	testbed.CheapenPasswords()
	testbed.Main(m)
}

// site is a broker with its provider.
type site struct {
	*testbed.Broker
	provider *idp.Provider
}

func newSite(t *testing.T, changes ...func(*broker.Config)) site {
	t.Parallel()
	provider := idp.New(t)
	changes = slices.Insert(changes, 0, func(c *broker.Config) { c.OIDC = provider.Settings() })
	return site{testbed.NewBroker(t, changes...), provider}
}

// visit presses the provider's button and signs in there. It returns the callback, which it has not opened yet.
func (s site) visit(web *testbed.WebClient, person idp.Person, fields ...string) string {
	s.T.Helper()
	return s.visitFrom(web, "/console/sso", person, fields...)
}

func (s site) visitFrom(web *testbed.WebClient, button string, person idp.Person, fields ...string) string {
	s.T.Helper()
	resp := web.PostForm(button, testbed.Form(fields...))
	check.Equal(s.T, "the button: "+resp.Body, resp.Status, http.StatusSeeOther)
	return s.provider.Visit(resp.Header.Get("Location"), person).RequestURI()
}

// signIn must succeed.
func (s site) signIn(person idp.Person, fields ...string) *testbed.User {
	s.T.Helper()
	web := s.NewWebClient()
	resp := web.Get(s.visit(web, person, fields...))
	check.Equal(s.T, "the callback: "+resp.Body, resp.Status, http.StatusSeeOther)
	web.CSRF = field(web.Get("/console/account").Body, "csrf_token")
	var me user.Info
	web.Manage(http.MethodGet, "/v1/me", nil, &me)
	return &testbed.User{WebClient: web, ID: me.ID, Name: me.Name}
}

func field(page, name string) string {
	return regexp.MustCompile(`name="` + name + `" value="(\w+)"`).FindStringSubmatch(page)[1]
}

func signedIn(web *testbed.WebClient) bool {
	return web.Get("/console/account").Status == http.StatusOK
}

// refuses opens a callback, which must show these words, sign nobody in, and be audited with this outcome.
func (s site) refuses(web *testbed.WebClient, callback, outcome, words string) {
	s.T.Helper()
	refusals := func() int {
		return len(slices.DeleteFunc(s.AuditRecords("limit=1000"), func(r audit.Record) bool {
			return r.Action != "owner.sign_in" || r.Outcome != outcome
		}))
	}
	before := refusals()
	resp := web.Get(callback)
	check.Contains(s.T, resp.Body, "Single sign-on did not work", words)
	check.Equal(s.T, "an error status", resp.Status >= http.StatusBadRequest, true)
	check.Lacks(s.T, fmt.Sprint(resp.Header["Set-Cookie"]), "nexusd_sign_in")
	check.Eventually(s.T, "a record of "+outcome, func() bool { return refusals() == before+1 })
}

func (s site) refusesPerson(person idp.Person, outcome, words string, fields ...string) {
	s.T.Helper()
	web := s.NewWebClient()
	s.refuses(web, s.visit(web, person, fields...), outcome, words)
}

func (s site) user(name string) (info user.Info) {
	s.T.Helper()
	s.Manage(http.MethodGet, "/v1/users/"+name, nil, &info)
	return info
}

func (s site) awaitUser(name, roleAndStatus string) {
	s.T.Helper()
	s.AwaitEverywhere(name+" as "+roleAndStatus, func() bool {
		info := s.user(name)
		return string(info.Role)+" "+info.Status == roleAndStatus
	})
}

func (s site) auditLog() string { return must.Encode(s.AuditRecords("limit=1000")) }

func secretOf(invitation admin.Invitation) string {
	return must.Get(url.Parse(invitation.URL)).Query().Get("token")
}

// variables configure a real nexusd for the provider.
func variables(provider *idp.Provider) []string {
	return []string{
		"NEXUS_OIDC_ISSUER=" + provider.Issuer(), "NEXUS_OIDC_CLIENT_ID=" + provider.ClientID,
		"NEXUS_OIDC_CLIENT_SECRET=" + provider.ClientSecret, "NEXUS_OIDC_ADMIN_GROUPS=ops,admins",
		"NEXUS_OIDC_MEMBER_GROUPS=members", "NEXUS_OIDC_AUDITOR_GROUPS=auditors", "NEXUS_LOG_LEVEL=debug",
	}
}
