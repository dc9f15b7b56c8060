//go:build cluster

package cluster

import (
	"fmt"
	"html"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/oauth2-proxy/mockoidc"
	"github.com/pquerna/otp/totp"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/idp"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
)

func TestOAuthWorksAcrossBrokersAndUsesEachCodeOnce(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3, cheapPasswords)
	site := inTurn(brokers)
	ada, app := site.Accept(brokers[1].Invite("ada", authz.Member)), site.NewOAuthClient("app")

	code := ada.Consent(app.AuthorizeURL())
	outcomes := together(6, func(int) string { return app.Exchange(code).Error })
	check.Equal(t, "the exchanges",
		fmt.Sprint(occurrences(outcomes, ""), occurrences(outcomes, "invalid_grant")), "1 5")
	check.Equal(t, "the grants after a replay", len(brokers[2].Grants()), 0)

	first := ada.Grant(app)
	next := slices.Compact(together(6, func(int) string {
		renewed := app.Refresh(first.Refresh)
		check.Equal(t, "an access token from within the grace works", site.Accepts(renewed.Access), true)
		return renewed.Refresh
	}))
	check.Equal(t, "the successors of one refresh token", len(next), 1)
	must.Do(brokers[2].TryManage(http.MethodDelete, "/v1/grants/"+brokers[1].Grants()[0].ID, nil, nil))
	check.Equal(t, "a refresh after the revocation", app.Refresh(next[0]).Error, "invalid_grant")
}

func TestACodeOutlastsTheBrokerThatIssuedIt(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 2, cheapPasswords)
	site := inTurn(brokers)
	ada, app := site.Accept(brokers[1].Invite("ada", authz.Member)), site.NewOAuthClient("app")
	unused, used := ada.Consent(app.AuthorizeURL()), ada.Consent(app.AuthorizeURL())
	first := app.Exchange(used)
	for _, b := range brokers {
		b.Restart()
	}
	second := app.Exchange(unused)
	check.Equal(t, "the exchange", second.Error, "")
	check.Equal(t, "a second use", app.Exchange(used).Error, "invalid_grant")
	for _, b := range brokers {
		check.Equal(t, "the grants that work",
			fmt.Sprint(b.Accepts(first.Access), b.Accepts(second.Access)), "false true")
	}
}

func TestARefreshTokenWithoutAGraceIsUsedOnce(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3, cheapPasswords, func(c *broker.Config) {
		c.Timing.RefreshGrace = time.Microsecond
	})
	site := inTurn(brokers)
	app := site.NewOAuthClient("app")
	first := site.Accept(brokers[0].Invite("ada", authz.Member)).Grant(app)
	outcomes := together(6, func(int) string { return app.Refresh(first.Refresh).Error })
	check.Equal(t, "the refreshes",
		fmt.Sprint(occurrences(outcomes, ""), occurrences(outcomes, "invalid_grant")), "1 5")
	check.Equal(t, "the grants after a replay", len(brokers[2].Grants()), 0)
}

func TestEachBrokersSetUpLinkWorksUntilOneIsUsed(t *testing.T) {
	t.Parallel()
	links := make(chan user.Link, 3)
	site := inTurn(testbed.NewCluster(t, 3, cheapPasswords, func(c *broker.Config) {
		c.ShowSetUpLink = func(link user.Link) { links <- link }
	}))
	var pages []string
	for range 3 {
		pages = append(pages, must.Get(url.Parse(check.Receive(t, links).URL)).RequestURI())
	}
	for i := range 9 {
		site.NewWebClient().Get(pages[i/3]).Contains(t, http.StatusOK)
	}
	statuses := together(6, func(i int) string {
		password := fmt.Sprint(testbed.OwnerPassword, i)
		return fmt.Sprint(site.NewWebClient().
			Submit(pages[i%3], "user", "admin", "new_password", password, "repeated", password).Status)
	})
	check.Equal(t, "the set-ups among "+fmt.Sprint(statuses), occurrences(statuses, "303"), 1)
}

func TestASecondFactorAndALoginAreUsedOnceInTheCluster(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3, cheapPasswords)
	site := inTurn(brokers)
	ada := site.Accept(brokers[0].Invite("ada", authz.Member))

	const page = "/console/account/second-factor"
	keys := slices.Compact(together(3, func(int) string {
		field := regexp.MustCompile(`name="key" value="([^"]+)"`).FindStringSubmatch(ada.Get(page).Body)
		return html.UnescapeString(field[1])
	}))
	check.Equal(t, "the keys that the brokers offer", len(keys), 1)
	secret := must.Get(url.Parse(keys[0])).Query().Get("secret")
	code := func(ahead time.Duration) string { return must.Get(totp.GenerateCode(secret, time.Now().Add(ahead))) }
	ada.Submit(page, "do", "enable", "key", keys[0], "password", testbed.UserPassword, "code", code(0)).
		Contains(t, http.StatusSeeOther)
	next := code(30 * time.Second)
	statuses := together(6, func(int) string {
		return fmt.Sprint(site.NewWebClient().SignInAs("ada", testbed.UserPassword, "code", next).Status)
	})
	check.Equal(t, "the sign-ins with one code", strings.Join(statuses, " "), "303 401 401 401 401 401")

	started := site.PostForm(oauth.LoginStartPath, testbed.Form("client_id", oauth.LoginClient))
	offer := must.Decode[map[string]any](started.Body)
	ada.Submit(must.Get(url.Parse(fmt.Sprint(offer["verification_uri"]))).RequestURI(),
		"do", "allow", "code", fmt.Sprint(offer["user_code"])).Contains(t, http.StatusSeeOther)
	form := testbed.Form("client_id", oauth.LoginClient, "device_code", fmt.Sprint(offer["device_code"]),
		"grant_type", "urn:ietf:params:oauth:grant-type:device_code")
	logins := together(6, func(int) string {
		return must.Decode[testbed.Tokens](site.PostForm(oauth.LoginTokenPath, form).Body).Access
	})
	check.Equal(t, "the device codes that were refused", occurrences(logins, ""), 5)
	for _, b := range brokers {
		b.WithToken(logins[5]).Get("/v1/me").Contains(t, http.StatusOK, "ada")
	}

	cookies := ada.Cookies()
	ada.Submit("/console/sign-out").Contains(t, http.StatusSeeOther)
	for _, b := range brokers {
		b.WithToken("").Get("/v1/me", "Cookie", cookies).Contains(t, http.StatusUnauthorized)
	}
}

func TestWrongCodesAtAnyBrokersAddUpToOnePause(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3, cheapPasswords)
	site := inTurn(brokers)
	ada := site.Accept(brokers[0].Invite("ada", authz.Member))
	key := must.Get(totp.Generate(totp.GenerateOpts{Issuer: "Nexusd", AccountName: "ada"}))
	code := func(ahead time.Duration) string {
		return must.Get(totp.GenerateCode(key.Secret(), time.Now().Add(ahead)))
	}
	ada.Submit("/console/account/second-factor",
		"do", "enable", "key", key.String(), "password", testbed.UserPassword, "code", code(0)).
		Contains(t, http.StatusSeeOther)
	signIn := func(code string) string {
		return fmt.Sprint(site.NewWebClient().SignInAs("ada", testbed.UserPassword, "code", code).Status)
	}
	together(5, func(int) string { return signIn("wrong") })
	check.Equal(t, "the right code at each broker",
		fmt.Sprint(together(3, func(int) string { return signIn(code(30 * time.Second)) })), "[401 401 401]")
}

func TestThrottlesCountForTheCluster(t *testing.T) {
	t.Parallel()
	brokers := testbed.NewCluster(t, 3, cheapPasswords)
	brokers[0].Manage(http.MethodPut, "/v1/owner", user.Reset{Password: testbed.OwnerPassword}, nil)
	site := inTurn(brokers).WithToken("")
	for name, c := range map[string]struct {
		burst int
		try   func() testbed.Response
	}{
		"passwords": {10, func() testbed.Response { return site.NewWebClient().SignIn("a wrong password") }},
		"pairings": {10, func() testbed.Response {
			return site.Do(http.MethodPost, "/v1/nodes/pair", testbed.PairRequest("wrong", "n"))
		}},
		"registrations": {30, func() testbed.Response { return site.Do(http.MethodPost, "/oauth/register", "{}") }},
	} {
		began, tries := time.Now(), 0
		for c.try().Status != http.StatusTooManyRequests && tries < 3*c.burst {
			tries++
		}
		if regained := int(time.Since(began) / (6 * time.Second)); tries < c.burst || tries > c.burst+regained {
			t.Errorf("%d %s were allowed, not %d", tries, name, c.burst)
		}
	}
}

func TestOneBrokerAtATimeAsksTheProvider(t *testing.T) {
	t.Parallel()
	provider := idp.New(t)
	const maxAge = 2 * time.Second
	brokers := testbed.NewCluster(t, 3, func(c *broker.Config) {
		c.OIDC = provider.Settings()
		c.OIDC.MaxAge = maxAge
	})
	web := inTurn(brokers).NewWebClient()
	page := web.PostForm("/console/sso", nil).Header.Get("Location")
	web.Get(provider.Visit(page, idp.Named("ana", "members")).RequestURI()).Contains(t, http.StatusSeeOther)

	asked := make(chan struct{}, 100)
	undo := provider.Replace(mockoidc.TokenEndpoint, func(_ http.ResponseWriter, r *http.Request) {
		_ = r.ParseForm() // only then does the server notice that a client has gone
		asked <- struct{}{}
		<-r.Context().Done()
	})
	check.Receive(t, asked)
	time.Sleep(maxAge / 2) // four rounds, in which any other would ask too
	check.Equal(t, "further uses of the refresh token", len(asked), 0)
	undo()
	var before, after user.Info
	brokers[2].Manage(http.MethodGet, "/v1/users/ana", nil, &before)
	brokers[0].Stop() // it had the lease before the others started
	check.Eventually(t, "a confirmation through another broker", func() bool {
		brokers[2].Manage(http.MethodGet, "/v1/users/ana", nil, &after)
		return after.SSO.ConfirmedAt.After(before.SSO.ConfirmedAt) && after.Status == user.Active
	})
}
