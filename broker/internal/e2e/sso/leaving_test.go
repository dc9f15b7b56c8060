package sso

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/oauth2-proxy/mockoidc"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
)

const briefAge = 4 * time.Second

func briefly(c *broker.Config) { c.OIDC.MaxAge = briefAge }

func TestSomeoneRemovedAtTheProviderLosesTheirAccess(t *testing.T) {
	s := newSite(t, briefly, func(c *broker.Config) { c.OIDC.Scopes = []string{"profile"} })
	linked := s.NewUser("linked", authz.Member)
	linked.Follow(linked.Get(s.link(linked, idp.Named("linked"))))
	s.signIn(idp.Named("stays", "members"))
	ana, bob := idp.Named("ana", "members"), idp.Named("bob")
	tokens := []string{
		s.signIn(ana).NewToken(admin.TokenRequest{Name: "a"}).Token,
		s.signIn(bob, "invitation", secretOf(s.Invite("bob", authz.Member))).Grant(s.NewOAuthClient("app")).Access,
	}
	for _, person := range []idp.Person{ana, bob, idp.Named("linked")} {
		s.provider.Remove(person)
	}
	s.awaitUser("ana", "member suspended")
	s.awaitUser("bob", "member suspended")
	check.Equal(t, "a credential works", s.Accepts(tokens[0]) || s.Accepts(tokens[1]), false)
	s.awaitUser("stays", "member active") // who signed in before them, and not since
	check.Equal(t, "the user with a password", signedIn(linked.WebClient), true)
	check.Contains(t, s.auditLog(), "not confirmed within --oidc-max-age")

	s.signIn(ana)
	s.signIn(bob)
	check.Equal(t, "both work again", s.Accepts(tokens[0]) && s.Accepts(tokens[1]), true)
	check.Equal(t, "files with a token of the provider", len(testbed.FilesContaining(s.Config.DataDir, "eyJhbGci")), 0)
	check.Lacks(t, s.Log.String(), "eyJ", s.provider.ClientSecret)
}

func TestGroupsAreReadWithoutASignIn(t *testing.T) {
	s := newSite(t, briefly)
	s.signIn(idp.Named("ana", "admins"))
	s.provider.Set(idp.Named("ana", "auditors"))
	s.awaitUser("ana", "auditor active")
	s.provider.Set(idp.Named("ana"))
	s.awaitUser("ana", "auditor suspended")
	s.provider.Set(idp.Named("ana", "members"))
	s.awaitUser("ana", "member active")
}

func TestAShortOutageCutsNobodyOff(t *testing.T) {
	s := newSite(t)
	ana, bob := s.signIn(idp.Named("ana", "admins")), s.NewUser("bob", authz.Member)
	token := ana.NewToken(admin.TokenRequest{Name: "t"})

	web := s.NewWebClient()
	undo := s.provider.Replace(mockoidc.UserinfoEndpoint, http.NotFound)
	s.refuses(web, s.visit(web, idp.Named("ana")), "PROVIDER_UNAVAILABLE", "userinfo") // where her groups may be
	undo()
	undo = s.provider.Break()
	s.Restart()
	web.PostForm("/console/sso", nil).Contains(t, http.StatusServiceUnavailable, "is not available", "recover --user")
	check.Equal(t, "her sign-in and token", signedIn(ana.WebClient) && s.Accepts(token.Token), true)
	check.Equal(t, "a password", web.SignInAs(bob.Name, testbed.UserPassword).Status, http.StatusSeeOther)
	undo()
	s.signIn(idp.Named("ana", "admins"))
}

func TestALongOutageIsUndoneByRecoveryOrByItsEnd(t *testing.T) {
	s := newSite(t, briefly)
	s.signIn(idp.Named("ana", "admins"))
	token := s.signIn(idp.Named("bob", "members")).NewToken(admin.TokenRequest{Name: "t"})
	undo := s.provider.Break()
	s.awaitUser("ana", "admin suspended")
	s.awaitUser("bob", "member suspended")
	check.Equal(t, "failed requests are logged", strings.Contains(s.Log.String(), "did not confirm"), true)

	s.Manage(http.MethodPut, "/v1/owner", user.Reset{Recover: true, Account: "ana", Password: "a new password"}, nil)
	check.Equal(t, "the password", s.NewWebClient().SignInAs("ana", "a new password").Status, http.StatusSeeOther)
	s.awaitUser("ana", "admin suspended") // a password does not free her from the provider
	s.NewWebClient().SignInAs("ana", "a new password").Contains(t, http.StatusUnauthorized, "through the provider")

	undo()
	s.awaitUser("bob", "member active")
	check.Equal(t, "his token", s.Accepts(token.Token), true)
}

func TestTakingTheProviderAwayDoesNotFreeItsUsers(t *testing.T) {
	s := newSite(t, briefly)
	s.signIn(idp.Named("ana", "members"))
	s.signIn(idp.Named("bob", "members"))
	s.Config.OIDC = broker.OIDC{MaxAge: briefAge}
	s.Restart()
	s.Manage(http.MethodPut, "/v1/owner", user.Reset{Recover: true, Account: "ana", Password: "a new password"}, nil)
	s.EditUser("ana", admin.UserChange{Role: authz.Auditor})
	s.awaitUser("bob", "member suspended")
	s.Config.OIDC.MaxAge = time.Second
	s.Restart()
	s.awaitUser("ana", "auditor active")
}

func TestTakingTheProviderAwayLiftsNoSuspension(t *testing.T) {
	s := newSite(t)
	token := s.signIn(idp.Named("ana", "members")).NewToken(admin.TokenRequest{Name: "t"})
	s.refusesPerson(idp.Named("ana"), "NO_GROUP", "in no group")
	s.Config.OIDC = broker.DefaultConfig().OIDC
	s.Restart()
	check.Equal(t, "her token", s.Accepts(token.Token), false)
}

func TestTheLastAdminStaysUntilThereIsAnother(t *testing.T) {
	s := newSite(t, briefly)
	ana := s.signIn(idp.Named("ana", "admins"))
	ana.Manage(http.MethodPatch, "/v1/users/"+authz.FirstUser, admin.UserChange{Role: authz.Member}, nil)
	for _, groups := range [][]string{{"members"}, nil} {
		s.refusesPerson(idp.Named("ana", groups...), "NO_GROUP", "has no other")
		s.awaitUser("ana", "admin active")
	}
	s.signIn(idp.Named("bob", "admins"))
	s.awaitUser("ana", "admin suspended")
	err := s.TryManage(http.MethodDelete, "/v1/users/bob", nil, nil)
	check.Contains(t, err.Error(), "last admin")
}
