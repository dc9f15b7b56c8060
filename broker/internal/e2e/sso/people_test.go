package sso

import (
	"html"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/pquerna/otp/totp"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func TestAnAccountAtTheProviderIsNotEnough(t *testing.T) {
	s := newSite(t)
	s.refusesPerson(idp.Named("planted-name"), "NO_GROUP", "in no group")
	s.refusesPerson(idp.Named("planted-name", "planted-group"), "NO_GROUP", "in no group")
	check.Lacks(t, s.auditLog(), "planted", "user.join")
}

func TestWithoutGroupsOnlyAnInvitationLetsSomeoneIn(t *testing.T) {
	s := newSite(t, func(c *broker.Config) {
		c.OIDC.AdminGroups, c.OIDC.MemberGroups, c.OIDC.AuditorGroups = nil, nil, nil
	})
	bob, secret, web := idp.Named("bob", "admins"), secretOf(s.Invite("bob", authz.Member)), s.NewWebClient()
	page := web.Get(s.visit(web, bob))
	page.Contains(t, http.StatusForbidden, "belongs to no user", "invitation, open its link")
	check.Lacks(t, page.Body, "no group", "admin recover")
	s.signIn(bob, "invitation", secret)
	s.signIn(bob)
	s.awaitUser("bob", "member active")
	// Without the flag, that command would reset the first admin.
	web.Get("/console/sign-in").Contains(t, http.StatusOK, "nexusd admin recover --user NAME")
}

func TestAPersonIsTheirIssuerAndSubject(t *testing.T) {
	s := newSite(t)
	s.SignInOwner()
	s.Invite("bob", authz.Admin)
	ana := s.signIn(idp.Named("ana", "admins"))
	namesake := idp.Named("ana") // with the same verified address
	namesake.Subject = "another"
	s.refusesPerson(namesake, "NO_GROUP", "in no group")
	namesake.Token["groups"] = "members"
	check.Equal(t, "the namesake", s.signIn(namesake).Name, "ana-2")
	for suggested, want := range map[string]string{
		"Admin": "admin-2", "bob": "bob-2", "user_first": "user", "<>": "user-2", "Éva N.\n<b>": "éva-n.-b",
		strings.Repeat("x", 500): strings.Repeat("x", 40),
	} {
		person := idp.Named(suggested, "members")
		person.Subject = want
		name := s.signIn(person).Name
		check.Equal(t, name+" for "+want, name == want || name[:4] == "user" && want[:4] == "user", true)
		s.awaitUser(name, "member active")
	}
	renamed := idp.Named("bob", "admins")
	renamed.Subject = idp.Named("ana").Subject
	check.Equal(t, "after a new name and address", s.signIn(renamed).ID, ana.ID)
	s.awaitUser("bob", "admin invited")

	s.provider = idp.New(t)
	s.Config.OIDC = s.provider.Settings()
	s.Restart()
	check.Equal(t, "the same subject of another issuer", s.signIn(idp.Named("ana", "members")).Name, "ana-3")
}

func TestARoleFollowsTheGroups(t *testing.T) {
	s := newSite(t)
	ana := s.signIn(idp.Named("ana", "auditors", "admins", "members"))
	s.awaitUser("ana", "admin active")
	token, app := ana.NewToken(admin.TokenRequest{Name: "t"}), s.NewOAuthClient("app")
	grant := ana.Grant(app)
	page := ana.Get("/console/account").Body
	check.Contains(t, page, "You sign in with localhost", "Your role follows your groups")
	check.Lacks(t, page, "Current password", "Set it up")
	ana.Submit("/console/account", "do", "password", "new_password", "a long password", "repeated", "a long password").
		Contains(t, http.StatusConflict, "has no password")
	err := s.TryManage(http.MethodPatch, "/v1/users/ana", admin.UserChange{Role: authz.Member}, nil)
	check.Contains(t, err.Error(), "follows their groups")

	s.signIn(idp.Named("ana", "auditors", "members"))
	check.Equal(t, "the earlier sign-in's rights",
		ana.API(http.MethodPost, "/v1/users", admin.InviteRequest{Name: "x", Role: authz.Admin}).Status, 403)
	s.refusesPerson(idp.Named("ana"), "NO_GROUP", "your user here is suspended")
	s.EditUser("ana", admin.UserChange{Disabled: new(false)}) // which is no way around the provider
	for range 2 {
		s.awaitUser("ana", "member suspended")
		check.Equal(t, "anything works",
			signedIn(ana.WebClient) || s.Accepts(token.Token) || s.Accepts(grant.Access), false)
		check.Equal(t, "a refresh", app.Refresh(grant.Refresh).Error, "invalid_grant")
		s.Restart()
	}
	s.signIn(idp.Named("ana", "members"))
	check.Equal(t, "both work again", s.Accepts(token.Token) && s.Accepts(grant.Access), true)
	check.Contains(t, s.auditLog(), "user.join", "from admin to member", "user.suspend", "user.resume")
}

func TestAnAdminsDecisionOutlastsTheNextSignIn(t *testing.T) {
	s := newSite(t)
	person := idp.Named("ana", "admins")
	token := s.signIn(person).NewToken(admin.TokenRequest{Name: "t"})
	s.EditUser("ana", admin.UserChange{Disabled: new(true)})
	s.refusesPerson(person, "USER_DISABLED", "is disabled")
	s.refusesPerson(person, "CONFLICT", "already belongs", "invitation", secretOf(s.Invite("again", authz.Member)))
	check.Equal(t, "the token", s.Accepts(token.Token), false)
	s.EditUser("ana", admin.UserChange{Disabled: new(false)})
	s.signIn(person)

	s.Manage(http.MethodDelete, "/v1/users/ana", nil, nil)
	s.Restart()
	s.refusesPerson(person, "USER_REMOVED", "new invitation")
	s.signIn(person, "invitation", secretOf(s.Invite("ana", authz.Auditor)))
	s.signIn(person)
	s.awaitUser("ana", "auditor active")
}

func TestAnInvitationIsAcceptedThroughTheProviderOnce(t *testing.T) {
	s := newSite(t)
	secret := secretOf(s.Invite("bob", authz.Member))
	s.NewWebClient().Get("/console/setup?token="+secret).Contains(t, http.StatusOK, "Accept with localhost")
	late := s.NewWebClient()
	callback := s.visit(late, idp.Named("eve"), "invitation", secret)
	check.Equal(t, "the name", s.signIn(idp.Named("robert"), "invitation", secret).Name, "bob")
	s.refuses(late, callback, "UNAUTHORIZED", "used or expired")
	late.Get("/console/setup?token="+secret).Contains(t, http.StatusUnauthorized, "used or expired")

	s.EditUser("bob", admin.UserChange{Role: authz.Auditor})
	s.signIn(idp.Named("robert", "admins"))
	s.awaitUser("bob", "auditor active")

	var recovery user.Link
	s.Manage(http.MethodPut, "/v1/owner", user.Reset{Recover: true, Account: "bob"}, &recovery)
	late.PostForm("/console/sso", testbed.Form("invitation", strings.Split(recovery.URL, "=")[1])).
		Contains(t, http.StatusUnauthorized, "used or expired")
}

// link returns the callback of a visit that links the provider.
func (s site) link(u *testbed.User, person idp.Person) string {
	s.T.Helper()
	page := u.Follow(u.Submit("/console/account", "do", "sso-link", "password", testbed.UserPassword))
	away := regexp.MustCompile(`href="(http://localhost[^"]+)"`).FindStringSubmatch(page)[1]
	return s.provider.Visit(html.UnescapeString(away), person).RequestURI()
}

func TestAUserLinksTheProviderWithTheirPassword(t *testing.T) {
	s := newSite(t)
	bob, robert := s.NewUser("bob", authz.Member), idp.Named("robert", "admins")
	bob.Submit("/console/account", "do", "sso-link", "password", "wrong").Contains(t, 400, "password is wrong")
	s.signIn(idp.Named("ana", "members"))
	s.refuses(bob.WebClient, s.link(bob, idp.Named("ana")), "CONFLICT", "already belongs")
	callback := s.link(bob, robert)
	bob.Submit("/console/sign-out")
	bob.SignInAs("bob", testbed.UserPassword)
	s.refuses(bob.WebClient, callback, "WRONG_STATE", "Start it again")

	check.Contains(t, bob.Follow(bob.Get(s.link(bob, robert))), "You can now sign in with localhost", "Unlink")
	elsewhere := s.signIn(robert)
	check.Equal(t, "the user", elsewhere.ID, bob.ID)
	s.signIn(idp.Named("robert"))
	s.awaitUser("bob", "member active")

	bob.Follow(bob.Submit("/console/account", "do", "sso-unlink", "password", testbed.UserPassword))
	check.Equal(t, "the other browser", signedIn(elsewhere.WebClient), false)
	s.refusesPerson(idp.Named("robert"), "NO_GROUP", "in no group")

	bob.Follow(bob.Get(s.link(bob, robert)))
	s.Manage(http.MethodPut, "/v1/owner", user.Reset{Recover: true, Account: "bob", Password: "a new password"}, nil)
	s.refusesPerson(idp.Named("robert"), "NO_GROUP", "in no group")
}

func TestTheProviderDoesNotReplaceASecondFactor(t *testing.T) {
	s := newSite(t)
	bob, robert := s.NewUser("bob", authz.Member), idp.Named("robert")
	bob.Follow(bob.Get(s.link(bob, robert)))
	key := must.Get(totp.Generate(totp.GenerateOpts{Issuer: "Nexusd", AccountName: "bob"}))
	code := func(after time.Duration) string {
		return must.Get(totp.GenerateCode(key.Secret(), time.Now().Add(after)))
	}
	used := code(0)
	bob.Follow(bob.Submit("/console/account/second-factor",
		"do", "enable", "key", key.URL(), "code", used, "password", testbed.UserPassword))

	web := s.NewWebClient()
	state := field(web.Get(s.visitFrom(web, "/console/sso?next=/console/access", robert)).Body, "state")
	give := func(web *testbed.WebClient, state, code string) testbed.Response {
		return web.PostForm("/console/sso/code", testbed.Form("state", state, "code", code))
	}
	s.refuses(web, "/console/sso/callback?code=x&state="+state, "WRONG_STATE", "Start it again")
	for _, wrong := range []string{"", used} {
		give(web, state, wrong).Contains(t, http.StatusUnauthorized, "The code is wrong")
	}
	next, other := code(30*time.Second), s.NewWebClient()
	give(other, state, next).Contains(t, http.StatusUnauthorized, "another browser")
	unfinished := other.PostForm("/console/sso", nil).RedirectQuery().Get("state")
	give(other, unfinished, next).Contains(t, http.StatusUnauthorized, "another browser")
	check.Equal(t, "signed in without a code", signedIn(web) || signedIn(other), false)
	check.Equal(t, "with the code", give(web, state, next).Header.Get("Location"), "/console/access")
	check.Equal(t, "signed in", signedIn(web), true)
	check.Eventually(t, "a record", func() bool { return strings.Contains(s.auditLog(), "WRONG_CODE") })
}
