package auth

import (
	"fmt"
	"html"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/pquerna/otp/totp"

	"github.com/nexusd/nexusd/broker"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/mock"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
)

func setUp(web *testbed.WebClient, link, password string) testbed.Response {
	return web.Submit(link, "user", "admin", "new_password", password, "repeated", password)
}

func TestASetUpLinkWorksOnceAndExpires(t *testing.T) {
	t.Parallel()
	links := make(chan string, 9)
	b := testbed.NewBroker(t, func(c *broker.Config) {
		c.ShowSetUpLink = func(link broker.SetUpLink) { links <- link.URL }
	})
	lastLink := func() (link string) {
		for range testbed.BrokerCount() { // each shows one
			link = check.Receive(t, links)
		}
		return link
	}
	link := lastLink()
	web := b.NewWebClient()
	for _, guess := range []string{"", "admin", "password"} {
		check.Contains(t, web.SignIn(guess).Body, "no owner yet")
	}
	check.Contains(t, setUp(web, link+"0", testbed.OwnerPassword).Body, "unknown, used or expired")
	check.Contains(t, setUp(web, link, "short").Body, "10 to 1024 characters")
	check.Contains(t,
		web.Submit(link, "user", "admin", "new_password", testbed.OwnerPassword, "repeated", "another").Body, "differ")

	b.Stop()
	b.Config.Timing.SetUpLinkTTL = time.Millisecond
	b.Start()
	brief := lastLink()
	check.Eventually(t, "expiry", func() bool { return web.Get(brief).Status == 401 })

	racers := []<-chan testbed.Response{testbed.Async(func() testbed.Response {
		return setUp(b.NewWebClient(), link, testbed.OwnerPassword)
	}), testbed.Async(func() testbed.Response { return setUp(b.NewWebClient(), link, testbed.OwnerPassword) })}
	check.Equal(t, "one of two wins", check.Receive(t, racers[0]).Status+check.Receive(t, racers[1]).Status, 303+401)
	check.Contains(t, fmt.Sprint(b.TryManage(http.MethodPut, "/v1/owner", user.Reset{}, nil)),
		"CONFLICT", "admin recover")
	cookie := web.SignIn(testbed.OwnerPassword).Header.Get("Set-Cookie")
	check.Contains(t, cookie, "__Host-", "HttpOnly", "Secure", "SameSite=Lax")

	b.Restart()
	check.Equal(t, "signed in after a restart", signedIn(web), true)
	check.Equal(t, "links once there is an owner", len(links), 0)
}

func TestAdminCommandsWorkWithAndWithoutARunningBroker(t *testing.T) {
	t.Parallel()
	m := testbed.NewMachine(t)
	check.Contains(t, m.ShFails("nexusd admin recover"), "no broker has used")
	check.Contains(t, m.ShFails("nexusd admin init --password-stdin </dev/null"), "one line")
	check.Contains(t, m.Sh("nexusd admin init"), "http://127.0.0.1:18777/console/setup?token=")
	m.Sh(`printf '\357\273\277cafe\314\201 au lait \r\n' | nexusd admin init --password-stdin`)
	listen := fmt.Sprint("--self-signed --listen 127.0.0.1:", testbed.FreePort())
	running, address := m.Serve(listen)
	check.Lacks(t, running.Output.String(), "setup")
	web := m.NewClient(address, "").NewWebClient()
	check.Equal(t, "the same letters, typed otherwise", web.SignIn("caf\u00e9 au lait ").Status, 303)
	check.Contains(t, m.ShFails("nexusd admin init"), "already has its owner")

	m.Sh("nexusd admin sign-out " + regexp.MustCompile(`signin_\w+`).FindString(m.Sh("nexusd admin sign-ins")))
	check.Equal(t, "signed out from the host", signedIn(web), false)
	web.SignIn("caf\u00e9 au lait ")

	running.Stop(syscall.SIGTERM)
	link := must.Decode[user.Link](m.Sh("nexusd admin recover --json")).URL
	m.Serve(listen)
	check.Equal(t, "a link alone ends nothing", signedIn(web), true)
	other := m.NewClient(address, "").NewWebClient()
	check.Equal(t, "recovery", setUp(other, link, testbed.OwnerPassword).Status, 303)
	check.Equal(t, "who is signed in", fmt.Sprint(signedIn(web), signedIn(other)), "false true")
	m.Sh(`printf '\377\376f\0r\0o\0m\0 \0P\0o\0w\0e\0r\0S\0h\0e\0l\0l\0\r\0\n\0' | ` +
		`nexusd admin recover --password-stdin`)
	check.Equal(t, "a password that was saved as UTF-16", other.SignIn("from PowerShell").Status, 303)
	check.Contains(t, m.Sh("nexusd audit --action owner"),
		"owner.init", "owner.sign_in", "owner.sign_out", "owner.recover")
}

func TestAPasswordChangeEndsTheOtherSignIns(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	g := mock.NewGate()
	b.NewNode("n", testbed.WithTools(g.Tool()))
	here := b.SignInOwner()
	there := b.NewWebClient()
	there.SignIn(testbed.OwnerPassword)
	call := testbed.Async(func() testbed.Response {
		return there.Do(http.MethodPost, "/v1/tools/wait/call", `{"node_id":"n"}`, user.CSRFHeader, there.CSRF)
	})
	check.Receive(t, g.Started)
	change := func(old string) testbed.Response {
		return here.Submit("/console/account", "do", "password", "password", old, "new_password", "a new password",
			"repeated", "a new password")
	}
	check.Contains(t, change("wrong").Body, "current password is wrong")
	check.Equal(t, "listed", len(must.Decode[user.Summary](here.Get("/v1/owner").Body).SignIns), 2)
	check.Equal(t, "change", change(testbed.OwnerPassword).Status, 303)
	check.Equal(t, "its open call", check.Receive(t, call).Status, 401)
	check.Equal(t, "who is signed in", fmt.Sprint(signedIn(here), signedIn(there)), "true false")
	check.Equal(t, "old and new",
		fmt.Sprint(there.SignIn(testbed.OwnerPassword).Status, there.SignIn("a new password").Status), "401 303")

	stolen := there.Cookies()
	there.Submit("/console/sign-out")
	check.Equal(t, "a cookie after its sign-out", b.WithToken("").Get("/v1/nodes", "Cookie", stolen).Status, 401)
}

func TestAnotherSiteCannotUseTheOwnersCookie(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web := b.SignInOwner()
	other := b.NewWebClient()
	other.SignIn(testbed.OwnerPassword)
	request := b.NewOAuthClient("app").AuthorizeURL()
	for name, headers := range map[string][]string{
		"no token": nil, "another sign-in's": {user.CSRFHeader, other.CSRF},
		"another site":             {user.CSRFHeader, web.CSRF, "Origin", "https://other.example"},
		"another port on loopback": {user.CSRFHeader, web.CSRF, "Origin", "https://127.0.0.1:1"},
		"a sibling domain":         {user.CSRFHeader, web.CSRF, "Sec-Fetch-Site", "same-site"},
	} {
		for _, path := range []string{"/v1/pairing-codes", "/console/sign-out", request} {
			check.Equal(t, name+" on "+path,
				web.PostForm(path, testbed.Form("decision", "allow", "reach", "all"), headers...).Status, 403)
		}
	}
	check.Equal(t, "a forged sign-in", b.PostForm("/console/sign-in",
		testbed.Form("user", "admin", "password", testbed.OwnerPassword), "Sec-Fetch-Site", "cross-site").Status, 403)
	check.Equal(t, "its own page",
		web.Do(http.MethodPost, "/v1/pairing-codes", "", user.CSRFHeader, web.CSRF).Status, 201)
	check.Contains(t, web.Get(request).Header.Get("Content-Security-Policy"),
		"frame-ancestors 'none'", "default-src 'none'")

	for next, want := range map[string]string{
		"https://other.example": "/console", "//other.example": "/console", `/console/../\other.example`: "/console",
		"/console/..//other.example": "/console", "https://other.example/console/account": "/console/account",
		"/console/sign-in": "/console", request: request,
	} {
		check.Equal(t, next, web.Get("/console/sign-in?next="+url.QueryEscape(next)).Header.Get("Location"), want)
	}
}

func TestASecondFactorTakesEachCodeOnce(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web := b.SignInOwner()
	page := web.Get("/console/account/second-factor").Body
	key := html.UnescapeString(regexp.MustCompile(`name="key" value="([^"]+)"`).FindStringSubmatch(page)[1])
	secret := must.Get(url.Parse(key)).Query().Get("secret")
	code := func(ahead time.Duration) string { return must.Get(totp.GenerateCode(secret, time.Now().Add(ahead))) }
	enable := func(password, code string) testbed.Response {
		return web.Submit("/console/account/second-factor",
			"do", "enable", "key", key, "password", password, "code", code)
	}
	check.Contains(t, enable(testbed.OwnerPassword, code(time.Hour)).Body, "present code", secret)
	check.Equal(t, "without the password", enable("wrong", code(0)).Status, 400)
	first := code(0)
	check.Equal(t, "on", enable(testbed.OwnerPassword, first).Status, 303)

	next := code(30 * time.Second)
	for i, try := range []struct {
		password, code string
		status         int
	}{
		{testbed.OwnerPassword, "", 401}, {testbed.OwnerPassword, first, 401}, {"wrong", next, 401},
		{testbed.OwnerPassword, next[:3] + " " + next[3:], 303}, {testbed.OwnerPassword, next, 401},
	} {
		check.Equal(t, fmt.Sprint("try ", i),
			b.NewWebClient().SignIn(try.password, "code", try.code).Status, try.status)
	}
	check.Equal(t, "audited apart from a wrong password", len(b.AuditRecords("outcome=WRONG_CODE")), 3)
	b.Stop()
	check.Lacks(t, b.Log.String(), secret)
	check.Equal(t, "the key on disk", fmt.Sprint(testbed.FilesContaining(b.Config.DataDir, secret)), "[]")
	b.Start()
	b.Manage(http.MethodPut, "/v1/owner", user.Reset{Password: testbed.OwnerPassword, Recover: true}, nil)
	check.Equal(t, "after a recovery", web.SignIn(testbed.OwnerPassword).Status, 303)

	check.Equal(t, "on again", enable(testbed.OwnerPassword, code(0)).Status, 303)
	for range 5 {
		b.NewWebClient().SignIn(testbed.OwnerPassword, "code", code(time.Hour))
	}
	check.Equal(t, "a right code after five wrong ones",
		web.SignIn(testbed.OwnerPassword, "code", code(30*time.Second)).Status, 401)
}

func TestGuessingIsThrottledWithoutLockingTheOwnerOut(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web := b.SignInOwner()
	web.Submit("/console/sign-out")
	var guesses []<-chan testbed.Response
	for range 14 {
		guesses = append(guesses,
			testbed.Async(func() testbed.Response { return b.NewWebClient().SignIn("planted-guess") }))
	}
	statuses := map[int]int{}
	for _, guess := range guesses {
		statuses[check.Receive(t, guess).Status]++
	}
	check.Equal(t, fmt.Sprint(statuses), statuses[401] >= 10 && statuses[429] > 0 && len(statuses) == 2, true)
	check.Equal(t, "the owner's browser, at the same address", web.SignIn(testbed.OwnerPassword).Status, 303)
	failed := b.AuditRecords("action=owner.sign_in&outcome=failed")
	check.Equal(t, "audited", len(failed), statuses[401])
	check.Equal(t, "what was typed", strings.Contains(must.Encode(failed), "planted"), false)
}

func signedIn(web *testbed.WebClient) bool {
	return web.Get("/console/account").Status == http.StatusOK
}
