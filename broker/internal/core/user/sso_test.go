package user

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/oauth2-proxy/mockoidc"
	"github.com/rs/zerolog"

	"github.com/nexusd/nexusd/broker/internal/core/sso"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

// ssoFixture has a provider, and ana, who is a member by her groups and is signed in.
type ssoFixture struct {
	*fixture
	provider *idp.Provider
	id       string
}

var ana = idp.Named("ana", "members")

func newSSOFixture(t *testing.T, scopes ...string) *ssoFixture {
	f := &ssoFixture{fixture: newFixture(t), provider: idp.New(t)}
	config := f.provider.Settings()
	config.Scopes = scopes
	f.opts.Provider, f.opts.SSOMaxAge = sso.New(config, f.opts.PublicURL), config.MaxAge
	f.visit()
	return f
}

func (f *ssoFixture) visit() {
	attempt, page, err := f.opts.Provider.Start(f.t.Context())
	must.Do(err)
	who := must.Get(f.opts.Provider.Finish(f.t.Context(), attempt, f.provider.Visit(page, ana).Query()))
	f.id = must.Get(f.admit(f.t.Context(), who, ""))
	must.Do(f.Begin(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil), f.id))
}

// after lets time pass, asks the provider as KeepConfirmed does, and describes ana.
func (f *ssoFixture) after(passed time.Duration) string {
	must.Do(f.change(f.id, nil, func(r *record) error {
		r.SSO.ConfirmedAt = r.SSO.ConfirmedAt.Add(-passed)
		if !r.SSO.RevokedAt.IsZero() {
			r.SSO.RevokedAt = r.SSO.RevokedAt.Add(-passed)
		}
		return nil
	}))
	f.restart()
	if r := f.get(f.id); r.SSO.RefreshToken != nil {
		_ = f.refresh(f.t.Context(), r) // its effect is what counts
	}
	f.Settle(zerolog.Nop())
	info := f.get(f.id).info()
	return fmt.Sprint(info.Status, ", signed in: ", len(info.SignIns) > 0)
}

func TestARefusedOfflineTokenSignsOutAndSuspendsAfterADay(t *testing.T) {
	f := newSSOFixture(t)
	check.Equal(t, "confirmed", f.after(time.Hour), "active, signed in: true")
	f.provider.Remove(ana)
	check.Equal(t, "refused, after a long stop", f.after(72*time.Hour), "active, signed in: false")
	check.Equal(t, "within the day", f.after(23*time.Hour), "active, signed in: false")
	f.visit()
	check.Equal(t, "a sign-in undoes it", f.after(48*time.Hour), "active, signed in: true")
	f.provider.Remove(ana)
	f.after(time.Hour)
	check.Equal(t, "after the day", f.after(25*time.Hour), "suspended, signed in: false")
	f.visit()
	check.Equal(t, "back", f.after(time.Hour), "active, signed in: true")
}

func TestARecoveryOutlastsARefusedOfflineToken(t *testing.T) {
	f := newSSOFixture(t)
	f.provider.Remove(ana)
	f.after(time.Hour)
	must.Do(f.change(f.id, nil, func(r *record) error {
		r.recoverSSO()
		return nil
	}))
	must.Do(f.Begin(httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/", nil), f.id))
	check.Equal(t, "an hour later", f.after(time.Hour), "active, signed in: true")
	check.Equal(t, "a day later", f.after(25*time.Hour), "active, signed in: true")
}

func TestASessionThatEndsAtTheProviderCostsNothingWithinTheMaxAge(t *testing.T) {
	f := newSSOFixture(t, "profile")
	f.provider.Remove(ana)
	for day := 1; day < 7; day++ {
		check.Equal(t, fmt.Sprint("day ", day), f.after(24*time.Hour), "active, signed in: true")
	}
	check.Equal(t, "after a week", f.after(25*time.Hour), "suspended, signed in: false")
}

func TestAWrongClientSecretCostsNoRefreshToken(t *testing.T) {
	f := newSSOFixture(t)
	undo := f.provider.Replace(mockoidc.TokenEndpoint, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusUnauthorized)
		fmt.Fprint(w, `{"error":"invalid_client"}`)
	})
	check.Equal(t, "at first", f.after(time.Hour), "active, signed in: true")
	check.Equal(t, "after a week", f.after(7*24*time.Hour), "suspended, signed in: false")
	undo()
	check.Equal(t, "with the right secret", f.after(time.Hour), "active, signed in: false")
}

func TestAVisitToTheProviderLastsTenMinutes(t *testing.T) {
	f, browser := newSSOFixture(t), testBrowser{}
	synctest.Test(t, func(t *testing.T) {
		must.Do(browser.do(func(w http.ResponseWriter, r *http.Request) error {
			return f.keepVisit(w, r, visit{Attempt: sso.Attempt{State: "state"}})
		}))
		check.Equal(t, "the cookie's life", browser[visitCookie+"state"].MaxAge, 600)
		comeBack := func(_ http.ResponseWriter, r *http.Request) error { // this browser never drops a cookie
			_, err := f.visitOf(r, "state")
			return err
		}
		time.Sleep(10*time.Minute - time.Second)
		must.Do(browser.do(comeBack))
		time.Sleep(2 * time.Second)
		check.Equal[error](t, "too late", browser.do(comeBack), sso.ErrWrongState)
	})
}
