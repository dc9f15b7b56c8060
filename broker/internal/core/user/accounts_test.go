package user

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/pquerna/otp/totp"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/platform/store"
	"github.com/nexusd/nexusd/broker/internal/platform/store/storetest"
	"github.com/nexusd/nexusd/broker/internal/platform/throttle"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
)

const testPassword = "a long password"

// fixture has accounts whose passwords are cheap to check.
type fixture struct {
	*Accounts
	t    *testing.T
	host *authn.Principal
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	db := storetest.New(t)
	log := must.Get(audit.Open(db, audit.Retention{Age: time.Hour, Bytes: 1 << 30, ManagementBytes: 1 << 30},
		zerolog.Nop()))
	t.Cleanup(log.Close)
	f := &fixture{t: t, Accounts: &Accounts{opts: Options{
		Store: db, Audit: log, PublicURL: "http://broker.test", LinkTTL: time.Hour,
	}}}
	f.restart()
	return f
}

func (f *fixture) restart() {
	opts := f.opts
	opts.Credentials = must.Get(authn.Open(opts.Store, opts.Audit, ""))
	f.Accounts, f.host = must.Get(Open(opts)), opts.Credentials.Local()
}

func withRole(role authz.Role) Edit {
	return func(u *authz.User) error {
		u.Role = role
		return nil
	}
}

func setDisabled(disabled bool) Edit {
	return func(u *authz.User) error {
		u.Disabled = disabled
		return nil
	}
}

func secretOf(link Link) string { return must.Get(url.Parse(link.URL)).Query().Get("token") }

// invite returns the user's id and the secret of their link.
func (f *fixture) invite(name string, role authz.Role) (id, secret string) {
	info, link, err := f.Invite(f.host, name, withRole(role))
	must.Do(err)
	return info.ID, secretOf(link)
}

// join adds a user who has testPassword.
func (f *fixture) join(name string, role authz.Role) string {
	id, _ := f.invite(name, role)
	hash := passwordHash{Salt: []byte(id), Time: 1, KiB: 8, Threads: 1}
	hash.Sum = must.Get(f.hasher.sum(f.t.Context(), id, testPassword, hash))
	must.Do(f.change(id, nil, func(r *record) error {
		r.Joined, r.Password = true, hash
		return nil
	}))
	return id
}

func (f *fixture) edit(id string, edit Edit) error {
	_, err := f.Edit(f.host, id, edit)
	return err
}

func (f *fixture) remove(id string) error { return f.Remove(f.host, id, func() error { return nil }) }

func (f *fixture) want(what string, err error, code fault.Code) {
	f.t.Helper()
	if !fault.Is(err, code) {
		f.t.Errorf("%s: got %v, want %s", what, err, code)
	}
}

// testBrowser keeps its cookies. All have the same address.
type testBrowser map[string]*http.Cookie

func (b testBrowser) do(serve func(http.ResponseWriter, *http.Request) error) error {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil)
	for _, cookie := range b {
		r.AddCookie(cookie)
	}
	err := serve(w, r)
	for _, cookie := range w.Result().Cookies() {
		b[cookie.Name] = cookie
	}
	return err
}

func (f *fixture) signIn(b testBrowser, name, password, code string) error {
	return b.do(func(w http.ResponseWriter, r *http.Request) error { return f.SignIn(w, r, name, password, code) })
}

func (f *fixture) current(b testBrowser) (s *SignIn) {
	_ = b.do(func(_ http.ResponseWriter, r *http.Request) (err error) {
		s, err = f.Authenticate(r)
		return err
	})
	return s
}

func (f *fixture) signedIn(name string) *SignIn {
	b := testBrowser{}
	must.Do(f.signIn(b, name, testPassword, ""))
	return f.current(b)
}

func (f *fixture) setUp(secret, name string) error {
	return testBrowser{}.do(func(w http.ResponseWriter, r *http.Request) error {
		return f.SetUp(w, r, secret, name, testPassword)
	})
}

func TestNamesAreUniqueAsAddresses(t *testing.T) {
	f := newFixture(t)
	f.join("Ada Lovelace", authz.Member)
	bob := f.join("bob", authz.Member)
	for name, code := range map[string]fault.Code{
		"ADA LOVELACE": fault.Conflict, "ada-lovelace": fault.Conflict, "ada @ lovelace": fault.Conflict,
		"ａｄｍｉｎ": fault.Conflict, " Admin ": fault.Conflict, "admin!": fault.Conflict, "admin™": fault.Conflict,
		"": fault.InvalidArgument, "@!": fault.InvalidArgument, "a/b": fault.InvalidArgument,
		"a\nb": fault.InvalidArgument, "User_First": fault.InvalidArgument, bob: fault.InvalidArgument,
		strings.Repeat("a", authn.MaxName+1): fault.InvalidArgument,
	} {
		_, _, err := f.Invite(f.host, name, withRole(authz.Member))
		f.want("inviting "+name, err, code)
		f.want("renaming to "+name, f.edit(bob, func(u *authz.User) error {
			u.Name = name
			return nil
		}), code)
	}
	check.Equal(t, "users", f.Len(), 3)
}

func TestANameFromBeforeTheRulesSurvives(t *testing.T) {
	f := newFixture(t)
	old := f.get(authz.FirstUser)
	old.Name, old.Joined = "★", true
	must.Do(store.Detached(f.opts.Store)(func(tx store.Tx) error { return store.SetJSON(tx, old.key(), old) }))
	f.restart()
	must.Do(f.setUp(secretOf(must.Get(f.Reset(t.Context(), f.host, Reset{Recover: true}))), "★"))
	check.Equal(t, "the name", f.signedIn("★").Name, "★")
}

func TestTheNumberOfUsersIsBounded(t *testing.T) {
	f := newFixture(t)
	for i := f.Len(); i < MaxUsers; i++ {
		f.apply(newRecord(fmt.Sprint("u", i)))
	}
	_, _, err := f.Invite(f.host, "one more", withRole(authz.Member))
	f.want("one more", err, fault.Conflict)
	f.invite("u1", authz.Member) // a new link adds nobody
}

func TestAnInvitationWorksOnceAndOnlyForItsName(t *testing.T) {
	f := newFixture(t)
	id, replaced := f.invite("ada", authz.Member)
	again, secret := f.invite("ADA", authz.Auditor)
	check.Equal(t, "the id", again, id)
	check.Equal(t, "days left", time.Until(f.get(id).info().InvitedUntil).Round(time.Hour), InvitationTTL)
	f.want("the replaced link", f.setUp(replaced, "ada"), fault.Unauthorized)
	must.Do(f.edit(id, setDisabled(true)))
	f.want("while disabled", f.setUp(secret, "ada"), fault.Unauthorized)
	must.Do(f.edit(id, setDisabled(false)))

	must.Do(f.setUp(secret, "the boss"))
	joined := f.get(id).info()
	check.Equal(t, "the user", fmt.Sprintf("%s %s %s", joined.Name, joined.Role, joined.Status), "ada auditor active")
	f.want("a second use", f.setUp(secret, "ada"), fault.Unauthorized)
	for _, name := range []string{"ada", firstName} { // the first user has not joined, but may have private data
		_, _, err := f.Invite(f.host, name, withRole(authz.Admin))
		f.want("taking over "+name, err, fault.Conflict)
	}
}

func TestAnInvitationEndsWithItsTimeOrAnotherWayIn(t *testing.T) {
	f := newFixture(t)
	late, expired := f.invite("late", authz.Member)
	must.Do(f.change(late, nil, func(r *record) error {
		r.Links[0].Expires = time.Now()
		return nil
	}))
	f.want("an expired link", f.setUp(expired, ""), fault.Unauthorized)
	ada, unused := f.invite("ada", authz.Member)
	must.Do(testBrowser{}.do(func(w http.ResponseWriter, r *http.Request) error { return f.Begin(w, r, ada) }))
	f.want("after a sign-in without a password", f.setUp(unused, ""), fault.Unauthorized)
}

func TestAnAdminsInvitationsEndWithTheirRights(t *testing.T) {
	f := newFixture(t)
	for name, end := range map[string]func(id string) error{
		"removed":  f.remove,
		"disabled": func(id string) error { return f.edit(id, setDisabled(true)) },
		"demoted":  func(id string) error { return f.edit(id, withRole(authz.Member)) },
	} {
		id := f.join(name, authz.Admin)
		_, link, err := f.Invite(f.signedIn(name).Principal, "friend of "+name, withRole(authz.Admin))
		must.Do(err)
		must.Get(f.LinkInfo(secretOf(link)))
		must.Do(end(id))
		f.want("the link of an admin who is "+name, f.setUp(secretOf(link), ""), fault.Unauthorized)
	}
	_, fromHost := f.invite("guest", authz.Member)
	f.join("heir", authz.Admin)
	must.Do(f.remove(authz.FirstUser))
	must.Get(f.LinkInfo(fromHost))
}

func TestAnAdminAlwaysRemains(t *testing.T) {
	f := newFixture(t)
	f.invite("only invited", authz.Admin)
	f.want("removing", f.remove(authz.FirstUser), fault.Conflict)
	f.want("disabling", f.edit(authz.FirstUser, setDisabled(true)), fault.Conflict)
	f.want("demoting", f.edit(authz.FirstUser, withRole(authz.Auditor)), fault.Conflict)

	random, ids := rand.New(rand.NewPCG(22, 1)), []string{authz.FirstUser}
	for round := range 15 {
		for i := range 3 {
			ids = append(ids, f.join(fmt.Sprint(round, "-", i), authz.Admin))
		}
		var all sync.WaitGroup
		for _, id := range ids {
			end := []func() error{
				func() error { return f.remove(id) },
				func() error { return f.edit(id, setDisabled(true)) },
				func() error { return f.edit(id, withRole(authz.Member)) },
			}[random.IntN(3)]
			all.Go(func() { _ = end() })
		}
		all.Wait()
		if round%5 == 0 {
			f.restart()
		}
		admins := f.where(record.administers)
		check.Equal(t, "admins after all were ended at once", len(admins), 1)
		check.Equal(t, "the host administers", f.host.Actor().Allows(authz.Administer, ""), true)
		ids = []string{admins[0].ID}
	}
}

func TestARemovalIsOfferedUntilItIsFinished(t *testing.T) {
	f := newFixture(t)
	heir := f.join("heir", authz.Admin)
	_, token, err := f.opts.Credentials.Create(f.host, "t", authz.ScopeSpec{}, time.Time{})
	must.Do(errors.Join(err, f.remove(authz.FirstUser)))
	failure := errors.New("no room")
	fail := func(Removal) error { return failure }
	check.Equal(t, "a failure", errors.Is(f.FinishRemovals(t.Context(), fail), failure), true)

	f.restart()
	_, known := f.opts.Credentials.User(authz.FirstUser)
	check.Equal(t, "the first user is known", known, false)
	_, err = f.opts.Credentials.AuthenticateMCP(token)
	f.want("their token", err, fault.Unauthorized)
	_, err = f.Reset(t.Context(), f.host, Reset{})
	f.want("setting them up again", err, fault.Conflict)
	var offered []Removal
	for range 2 {
		must.Do(f.FinishRemovals(t.Context(), func(removal Removal) error {
			offered = append(offered, removal)
			return nil
		}))
	}
	check.Equal(t, "what is offered", fmt.Sprint(offered), fmt.Sprint([]Removal{{authz.FirstUser, heir}}))
}

func TestRecoveryFindsOnlyTheUserWhoIsNamed(t *testing.T) {
	f := newFixture(t)
	recovered := func(reset Reset) string {
		reset.Recover = true
		link, err := f.Reset(t.Context(), f.host, reset)
		if err != nil {
			return string(fault.CodeOf(err))
		}
		info := must.Get(f.LinkInfo(secretOf(link)))
		return f.get(info.ID).Name + " as " + info.Name
	}
	check.Equal(t, "alone, with a new name", recovered(Reset{User: "grace"}), "admin as grace")
	check.Equal(t, "alone, with a typo", recovered(Reset{Account: "grace"}), "NOT_FOUND")
	ada := f.join("ada", authz.Member)
	for reset, want := range map[Reset]string{
		{}: "admin as admin", {User: "ADA"}: "ada as ada", {Account: ada}: "ada as ada",
		{User: "adda"}: "NOT_FOUND", {Account: "adda"}: "NOT_FOUND", {User: "x", Account: "ada"}: "INVALID_ARGUMENT",
	} {
		check.Equal(t, fmt.Sprint(reset), recovered(reset), want)
	}
	must.Do(f.edit(ada, setDisabled(true)))
	check.Equal(t, "disabled", recovered(Reset{Account: "ada"}), "CONFLICT")
	f.join("bob", authz.Admin)
	must.Do(f.remove(authz.FirstUser))
	check.Equal(t, "the only admin", recovered(Reset{}), "bob as bob")
	f.join("eve", authz.Admin)
	check.Equal(t, "two later admins", recovered(Reset{}), "INVALID_ARGUMENT")
}

func TestAWrongNameIsAWrongPassword(t *testing.T) {
	f := newFixture(t)
	must.Do(f.edit(f.join("off", authz.Member), setDisabled(true)))
	f.join("ada", authz.Member)
	f.invite("invited", authz.Member)
	for _, name := range []string{"ada", "off", "invited", "nobody", firstName, ""} {
		check.Equal(t, "the refusal of "+name, f.signIn(testBrowser{}, name, "", ""), error(errWrong))
	}
	// Each needs a turn at the hasher, so it does the same work.
	for range cap(f.hasher.slots) {
		f.hasher.slots <- struct{}{}
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for _, name := range []string{"ada", "invited", "nobody"} {
		err := testBrowser{}.do(func(w http.ResponseWriter, r *http.Request) error {
			return f.SignIn(w, r.WithContext(ended), name, "", "")
		})
		check.Equal(t, "the wait of "+name, err, context.Canceled)
	}
}

func TestOneUsersSignInsBuyNoGuessesAtAnother(t *testing.T) {
	f := newFixture(t)
	f.guesses = throttle.NewSet(nil).Get("slow", 10, time.Hour)
	for _, name := range []string{"ada", "bob", "eve"} {
		f.join(name, authz.Member)
	}
	shared, eves := testBrowser{}, testBrowser{}
	must.Do(errors.Join(f.signIn(shared, "ada", testPassword, ""), f.signIn(shared, "bob", testPassword, "")))
	must.Do(f.signIn(eves, "eve", testPassword, ""))
	for range 10 {
		must.Do(errors.Join(f.signIn(testBrowser{}, "eve", testPassword, ""), f.signIn(eves, "eve", testPassword, "")))
		f.want("a guess", f.signIn(eves, "ada", "guess", ""), fault.Unauthorized)
	}
	f.want("one more", f.signIn(eves, "ada", "guess", ""), fault.RateLimited)
	// Both people who use that browser still get in from the same address.
	must.Do(errors.Join(f.signIn(shared, "ada", testPassword, ""), f.signIn(shared, "bob", testPassword, "")))
}

func TestWrongCodesPauseOnlyTheirAccount(t *testing.T) {
	f := newFixture(t)
	secrets := map[string]string{}
	code := func(name string, ahead time.Duration) string {
		return must.Get(totp.GenerateCode(secrets[name], time.Now().Add(ahead)))
	}
	for _, name := range []string{"ada", "bob"} {
		f.join(name, authz.Member)
		s := f.signedIn(name)
		secrets[name] = must.Get(f.NewSecondFactor(s)).Secret()
		must.Do(f.EnableSecondFactor(t.Context(), s, testPassword, secrets[name], code(name, 0)))
	}
	for range codesBeforePause {
		f.want("a wrong code", f.signIn(testBrowser{}, "ada", testPassword, "none"), fault.Unauthorized)
	}
	const next = stepSeconds * time.Second
	f.want("in the pause", f.signIn(testBrowser{}, "ada", testPassword, code("ada", next)), fault.Unauthorized)
	must.Do(f.signIn(testBrowser{}, "bob", testPassword, code("bob", next)))
}

func TestEachUserHasTheirOwnShareOfSignIns(t *testing.T) {
	f := newFixture(t)
	f.join("ada", authz.Member)
	bob := f.join("bob", authz.Member)
	adas, bobsFirst, browser := f.signedIn("ada"), f.signedIn("bob"), testBrowser{}
	for range maxSignIns {
		must.Do(f.signIn(browser, "bob", testPassword, ""))
	}
	check.Equal(t, "ada's, bob's first, and how many",
		fmt.Sprint(adas.Valid(), bobsFirst.Valid(), len(f.Summary(bob).SignIns), len(f.live)), "true false 50 51")
}

func TestWhoMayEndASignIn(t *testing.T) {
	f := newFixture(t)
	roles := []authz.Role{authz.Admin, authz.Member, authz.Auditor}
	f.join("ada", authz.Member)
	for _, role := range roles {
		f.join("the "+string(role), role)
		actor, adas := f.signedIn("the "+string(role)), f.signedIn("ada")
		err := f.End(actor.Principal, adas.ID)
		if code := []fault.Code{"", fault.NotFound, fault.Forbidden}[slices.Index(roles, role)]; code != "" {
			f.want("another's", err, code)
		}
		check.Equal(t, "ada's after the "+string(role), adas.Valid(), role != authz.Admin)
		must.Do(f.End(actor.Principal, actor.ID))
		check.Equal(t, "their own", actor.Valid(), false)
	}
}

func TestARenameKeepsASignInAndDisablingEndsIt(t *testing.T) {
	f := newFixture(t)
	id, browser := f.join("ada", authz.Member), testBrowser{}
	must.Do(f.signIn(browser, " ADA ", testPassword, ""))
	before := f.current(browser)
	must.Do(f.edit(id, func(u *authz.User) error {
		u.Name, u.Role = " grace ", authz.Auditor
		return nil
	}))
	after := f.current(browser)
	check.Equal(t, "the sign-in", fmt.Sprint(after.Name, after.User().Role, before.Valid()), "graceauditortrue")
	must.Do(f.edit(id, setDisabled(true)))
	check.Equal(t, "with the right password", f.signIn(browser, "grace", testPassword, ""), error(errShutOut))
	must.Do(f.edit(id, setDisabled(false)))
	check.Equal(t, "afterwards",
		fmt.Sprint(before.Valid(), after.Valid(), f.current(browser) != nil), "false false false")
}
