package oauth

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"strconv"
	"testing"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
)

var ada = authz.User{ID: "user_ada", Name: "ada", Role: authz.Member}

func (f *fixture) signIn(t *testing.T, user authz.User) {
	f.opts.Credentials.SetUser(user)
	signIn := authn.NewPrincipal(t.Context(), authn.Owner, "signin_"+user.Name, user.Name, authz.FullScope())
	f.by = f.opts.Credentials.Attach(signIn, authn.Holder{UserID: user.ID})
}

func TestEachGrantOfOneClientBelongsToWhoConsented(t *testing.T) {
	f := newFixture(t)
	admins := f.code()
	f.signIn(t, ada)
	adas := f.code()
	tokens := map[string]string{authz.FirstUser: f.exchange(admins).AccessToken, ada.ID: f.exchange(adas).AccessToken}
	for userID, token := range tokens {
		r := httptest.NewRequest(http.MethodPost, "/mcp", nil)
		r.Header.Set("Authorization", "Bearer "+token)
		actor := f.Authenticate(httptest.NewRecorder(), r).Actor()
		check.Equal(t, "the grant's user", actor.User.ID, userID)
		check.Equal(t, "it is delegated", actor.Delegated, false)
	}
	f.exchange(adas)
	check.Equal(t, "the grant whose code was used twice", f.opens("/mcp", tokens[ada.ID]), false)
	check.Equal(t, "the other user's", f.opens("/mcp", tokens[authz.FirstUser]), true)
}

func TestACodeYieldsNothingOnceItsUserHasLostTheRight(t *testing.T) {
	disabled, auditor := ada, ada
	disabled.Disabled, auditor.Role = true, authz.Auditor
	for name, change := range map[string]func(*authn.Registry){
		"disabled":           func(r *authn.Registry) { r.SetUser(disabled) },
		"disabled meanwhile": func(r *authn.Registry) { r.SetUser(disabled); r.SetUser(ada) },
		"made an auditor":    func(r *authn.Registry) { r.SetUser(auditor) },
		"removed":            func(r *authn.Registry) { must.Do(r.RemoveUser(ada.ID, unsaved)) },
	} {
		f := newFixture(t)
		f.signIn(t, ada)
		code := f.code()
		change(f.opts.Credentials)
		check.Equal(t, name, f.exchange(code).Error, "invalid_grant")
		check.Equal(t, name+": grants", len(f.opts.Credentials.Grants()), 0)
	}
}

func TestAnAuditorIsAskedNothing(t *testing.T) {
	f := newFixture(t)
	f.signIn(t, authz.User{ID: "user_eve", Name: "eve", Role: authz.Auditor})
	_, err := f.authorize("response_type", "token") // which would redirect anyone else
	check.Equal(t, "it is forbidden", fault.Is(err, fault.Forbidden), true)
}

func TestAServerOutOfReachIsRefusedLikeOneThatDoesNotExist(t *testing.T) {
	f := newFixture(t)
	refusal := func(path string) string { return must.Get(f.authorize("resource", publicURL+path)).Refusal }
	absent := refusal("/nodes/absent/app/mcp")
	check.Equal(t, "the error", must.Get(url.Parse(absent)).Query().Get("error"), "invalid_target")
	for want, reaches := range map[string][]authz.Reach{
		absent: {{}, {AllNodes: true, ScopeSpec: authz.ScopeSpec{Tools: []string{"other"}}}},
		"":     {{AllNodes: true}, {AllNodes: true, ScopeSpec: authz.ScopeSpec{Tools: []string{"read"}}}},
	} {
		for _, reach := range reaches {
			member := ada
			member.Reach = reach
			f.signIn(t, member)
			check.Equal(t, must.Encode(reach), refusal("/nodes/n/app/mcp"), want)
		}
	}
}

func TestAUsersCodesDisplaceOnlyTheirOwn(t *testing.T) {
	f := newFixture(t)
	admins := f.code()
	f.signIn(t, ada)
	first := f.code()
	for range maxCodes {
		must.Get(f.codes.issue("", authn.Grant{Token: authn.Token{Holder: f.by.HolderFor(ada.ID)}}))
	}
	stored := must.Get(store.ReadAllJSON[codeRecord](t.Context(), f.opts.Store, codeKeyPrefix))
	check.Equal(t, "the codes", [2]int{len(f.codes.byKey), len(stored)}, [2]int{maxCodes + 1, maxCodes + 1})
	check.Equal(t, "her oldest", f.exchange(first).Error, "invalid_grant")
	check.Equal(t, "the admin's", f.exchange(admins).Error, "")
}

func TestASecondUseRevokesEvenIfItWouldFailAnyway(t *testing.T) {
	f := newFixture(t)
	code := f.code()
	elsewhere := []string{"resource", publicURL + "/nodes/n/app/mcp"}
	check.Equal(t, "a wrong resource", f.exchange(code, elsewhere...).Error, "invalid_target")
	token := f.exchange(code).AccessToken
	check.Equal(t, "the code was still new", f.opens("/mcp", token), true)
	check.Equal(t, "the second use", f.exchange(code, elsewhere...).Error, "invalid_grant")
	check.Equal(t, "the grant is left", f.opens("/mcp", token), false)
}

func TestAUsersConsentsDisplaceOnlyTheirOwnUnusedRegistrations(t *testing.T) {
	c := &clients{byKey: map[string]client{}, grants: func() []authn.Grant { return []authn.Grant{{ClientID: "0"}} }}
	start := time.Now().Add(-time.Hour)
	must.Do(c.trySave(client{ID: "admins", Granted: true, GrantedBy: authz.FirstUser, Created: start}, unsaved))
	for i := range maxUnused + 2 {
		created := start.Add(time.Duration(i+1) * time.Second)
		must.Do(c.trySave(client{ID: strconv.Itoa(i), Granted: true, GrantedBy: ada.ID, Created: created}, unsaved))
	}
	for id, want := range map[string]bool{"admins": true, "0": true, "1": false, "2": true} {
		_, kept := c.find(id)
		check.Equal(t, id+" is kept", kept, want)
	}
}

func unsaved(func(store.Tx) error) error { return nil }
