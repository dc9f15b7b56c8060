package user

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/termtext"
)

func sealedOf(offer LoginOffer) string { return strings.Split(offer.Link, "=")[1] }

func TestLoginsAndTheirRequestsExpire(t *testing.T) {
	f := newFixture(t)
	id, r := f.join("ada", authz.Member), httptest.NewRequest(http.MethodPost, "/", nil)
	ada, offer := f.signedIn("ada"), f.StartLogin(r, "laptop")
	request := must.Get(f.PendingLogin(sealedOf(offer)))
	request.expires = time.Now()
	late := f.offerLogin(request)
	f.want("allowing too late", f.AllowLogin(ada, sealedOf(late), late.UserCode), fault.NotFound)
	must.Do(f.AllowLogin(ada, sealedOf(offer), offer.UserCode))
	_, _, err := f.FinishLogin(r, late.DeviceCode)
	f.want("finishing too late", err, fault.NotFound)

	secret, expires, err := f.FinishLogin(r, offer.DeviceCode)
	must.Do(err)
	check.Equal(t, "the expiry", f.LoginExpiry(must.Get(f.AuthenticateLogin(secret))), expires)
	must.Do(f.change(id, nil, func(r *record) error {
		r.SignIns[1].CreatedAt = time.Now().Add(-signInTTL)
		r.Logins[0].Expires = time.Now()
		return nil
	}))
	_, err = f.AuthenticateLogin(secret)
	f.want("an expired login", err, fault.Unauthorized)
	must.Do(f.change(id, nil, func(*record) error { return nil }))
	check.Equal(t, "decisions that are kept", len(f.get(id).Logins), 0)
}

func TestALoginRequestOpensOnlyAsItWasSealed(t *testing.T) {
	f, r := newFixture(t), httptest.NewRequest(http.MethodPost, "/", nil)
	rapid.Check(t, func(t *rapid.T) {
		sealed := sealedOf(f.StartLogin(r, rapid.String().Draw(t, "machine")))
		request, err := f.PendingLogin(sealed)
		if err != nil || request.Address != "192.0.2.1" || termtext.OneLine(request.Machine) != request.Machine {
			t.Fatalf("it opens as %+v, %v", request, err)
		}
		at := rapid.IntRange(0, len(sealed)-1).Draw(t, "at")
		if _, err := f.PendingLogin(sealed[:at] + sealed[at+1:]); err == nil {
			t.Fatal("a damaged request opens")
		}
	})
}
