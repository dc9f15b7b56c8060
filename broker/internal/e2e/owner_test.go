package e2e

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
	"github.com/nexusd/nexusd/broker/internal/core/owner"
)

func (v *visitor) setUp(link, password string) response {
	return v.submit(link, "user", "admin", "new_password", password, "repeated", password)
}

func TestASetUpLinkWorksOnceAndExpires(t *testing.T) {
	t.Parallel()
	links := make(chan string, 9)
	w := newWorld(t, func(c *broker.Config) { c.ShowSetUpLink = func(link broker.SetUpLink) { links <- link.URL } })
	link, v := receive(t, links), w.newVisitor()
	for _, guess := range []string{"", "admin", "password"} {
		contains(t, v.signIn(guess).body, "no owner yet")
	}
	contains(t, v.setUp(link+"0", ownerPassword).body, "unknown, used or expired")
	contains(t, v.setUp(link, "short").body, "10 to 1024 characters")
	contains(t, v.submit(link, "user", "admin", "new_password", ownerPassword, "repeated", "another").body, "differ")

	w.stop()
	w.config.Timing.SetUpLinkTTL = time.Millisecond
	w.start()
	brief := receive(t, links)
	eventually(t, "expiry", func() bool { return v.get(brief).status == 401 })

	racers := []<-chan response{async(func() response {
		return w.newVisitor().setUp(link, ownerPassword)
	}), async(func() response { return w.newVisitor().setUp(link, ownerPassword) })}
	equal(t, "one of two wins", receive(t, racers[0]).status+receive(t, racers[1]).status, 303+401)
	contains(t, fmt.Sprint(w.tryManage(http.MethodPut, "/v1/owner", owner.Reset{}, nil)), "CONFLICT", "admin recover")
	cookie := v.signIn(ownerPassword).header.Get("Set-Cookie")
	contains(t, cookie, "__Host-", "HttpOnly", "Secure", "SameSite=Lax")

	w.stop()
	w.start()
	equal(t, "signed in after a restart", v.signedIn(), true)
	equal(t, "links once there is an owner", len(links), 0)
}

func TestAdminCommandsWorkWithAndWithoutARunningBroker(t *testing.T) {
	t.Parallel()
	m := newMachine(t)
	contains(t, m.refused("nexusd admin recover"), "no broker has used")
	contains(t, m.refused("nexusd admin init --password-stdin </dev/null"), "one line")
	contains(t, m.sh("nexusd admin init"), "http://127.0.0.1:18777/console/setup?token=")
	m.sh(`printf '\357\273\277cafe\314\201 au lait \r\n' | nexusd admin init --password-stdin`)
	listen := fmt.Sprint("--self-signed --listen 127.0.0.1:", freePort())
	running, address := m.serve(listen)
	lacks(t, running.output.String(), "setup")
	v := m.client(address, "").newVisitor()
	equal(t, "the same letters, typed otherwise", v.signIn("caf\u00e9 au lait ").status, 303)
	contains(t, m.refused("nexusd admin init"), "already has its owner")

	m.sh("nexusd admin sign-out " + regexp.MustCompile(`signin_\w+`).FindString(m.sh("nexusd admin sign-ins")))
	equal(t, "signed out from the host", v.signedIn(), false)
	v.signIn("caf\u00e9 au lait ")

	running.end(syscall.SIGTERM)
	link := decode[owner.Link](m.sh("nexusd admin recover --json")).URL
	m.serve(listen)
	equal(t, "a link alone ends nothing", v.signedIn(), true)
	other := m.client(address, "").newVisitor()
	equal(t, "recovery", other.setUp(link, ownerPassword).status, 303)
	equal(t, "who is signed in", fmt.Sprint(v.signedIn(), other.signedIn()), "false true")
	m.sh(`printf '\377\376f\0r\0o\0m\0 \0P\0o\0w\0e\0r\0S\0h\0e\0l\0l\0\r\0\n\0' | nexusd admin recover --password-stdin`)
	equal(t, "a password that was saved as UTF-16", other.signIn("from PowerShell").status, 303)
	contains(t, m.sh("nexusd audit --action owner"), "owner.init", "owner.sign_in", "owner.sign_out", "owner.recover")
}

func TestAPasswordChangeEndsTheOtherSignIns(t *testing.T) {
	t.Parallel()
	w, g := newWorld(t), newGate()
	w.newNode("n", serving(g.tool()))
	here, there := w.newOwner(), w.newVisitor()
	there.signIn(ownerPassword)
	call := async(func() response {
		return there.do(http.MethodPost, "/v1/tools/wait/call", `{"node_id":"n"}`, owner.CSRFHeader, there.csrf)
	})
	receive(t, g.started)
	change := func(old string) response {
		return here.submit("/console/account", "do", "password", "password", old, "new_password", "a new password",
			"repeated", "a new password")
	}
	contains(t, change("wrong").body, "current password is wrong")
	equal(t, "listed", len(decode[owner.Summary](here.get("/v1/owner").body).SignIns), 2)
	equal(t, "change", change(ownerPassword).status, 303)
	equal(t, "its open call", receive(t, call).status, 401)
	equal(t, "who is signed in", fmt.Sprint(here.signedIn(), there.signedIn()), "true false")
	equal(t, "old and new", fmt.Sprint(there.signIn(ownerPassword).status, there.signIn("a new password").status),
		"401 303")

	stolen := there.cookies()
	there.submit("/console/sign-out")
	equal(t, "a cookie after its sign-out", w.as("").get("/v1/nodes", "Cookie", stolen).status, 401)
}

func TestAnotherSiteCannotUseTheOwnersCookie(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	v, other := w.newOwner(), w.newVisitor()
	other.signIn(ownerPassword)
	request := w.newApp("app").request()
	for name, headers := range map[string][]string{
		"no token": nil, "another sign-in's": {owner.CSRFHeader, other.csrf},
		"another site":             {owner.CSRFHeader, v.csrf, "Origin", "https://other.example"},
		"another port on loopback": {owner.CSRFHeader, v.csrf, "Origin", "https://127.0.0.1:1"},
		"a sibling domain":         {owner.CSRFHeader, v.csrf, "Sec-Fetch-Site", "same-site"},
	} {
		for _, path := range []string{"/v1/pairing-codes", "/console/sign-out", request} {
			equal(t, name+" on "+path, v.postForm(path, form("decision", "allow", "reach", "all"), headers...).status,
				403)
		}
	}
	equal(t, "a forged sign-in", w.postForm("/console/sign-in", form("user", "admin", "password", ownerPassword),
		"Sec-Fetch-Site", "cross-site").status, 403)
	equal(t, "its own page", v.do(http.MethodPost, "/v1/pairing-codes", "", owner.CSRFHeader, v.csrf).status, 201)
	contains(t, v.get(request).header.Get("Content-Security-Policy"), "frame-ancestors 'none'", "default-src 'none'")

	for next, want := range map[string]string{
		"https://other.example": "/console", "//other.example": "/console", `/console/../\other.example`: "/console",
		"/console/..//other.example": "/console", "https://other.example/console/account": "/console/account",
		"/console/sign-in": "/console", request: request,
	} {
		equal(t, next, v.get("/console/sign-in?next="+url.QueryEscape(next)).header.Get("Location"), want)
	}
}

func TestASecondFactorTakesEachCodeOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	v := w.newOwner()
	page := v.get("/console/account/second-factor").body
	key := html.UnescapeString(regexp.MustCompile(`name="key" value="([^"]+)"`).FindStringSubmatch(page)[1])
	secret := value(url.Parse(key)).Query().Get("secret")
	code := func(ahead time.Duration) string { return value(totp.GenerateCode(secret, time.Now().Add(ahead))) }
	enable := func(password, code string) response {
		return v.submit("/console/account/second-factor", "do", "enable", "key", key, "password", password, "code",
			code)
	}
	contains(t, enable(ownerPassword, code(time.Hour)).body, "present code", secret)
	equal(t, "without the password", enable("wrong", code(0)).status, 400)
	first := code(0)
	equal(t, "on", enable(ownerPassword, first).status, 303)

	next := code(30 * time.Second)
	for i, try := range []struct {
		password, code string
		status         int
	}{
		{ownerPassword, "", 401}, {ownerPassword, first, 401}, {"wrong", next, 401},
		{ownerPassword, next[:3] + " " + next[3:], 303}, {ownerPassword, next, 401},
	} {
		equal(t, fmt.Sprint("try ", i), w.newVisitor().signIn(try.password, "code", try.code).status, try.status)
	}
	equal(t, "audited apart from a wrong password", len(w.audited("outcome=WRONG_CODE")), 3)
	w.stop()
	lacks(t, w.log.String(), secret)
	equal(t, "the key on disk", fmt.Sprint(filesWith(w.config.DataDir, secret)), "[]")
	w.start()
	w.manage(http.MethodPut, "/v1/owner", owner.Reset{Password: ownerPassword, Recover: true}, nil)
	equal(t, "after a recovery", v.signIn(ownerPassword).status, 303)

	equal(t, "on again", enable(ownerPassword, code(0)).status, 303)
	for range 5 {
		w.newVisitor().signIn(ownerPassword, "code", code(time.Hour))
	}
	equal(t, "a right code after five wrong ones", v.signIn(ownerPassword, "code", code(30*time.Second)).status, 401)
}

func TestGuessingIsThrottledWithoutLockingTheOwnerOut(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	v := w.newOwner()
	v.submit("/console/sign-out")
	var guesses []<-chan response
	for range 14 {
		guesses = append(guesses, async(func() response { return w.newVisitor().signIn("planted-guess") }))
	}
	statuses := map[int]int{}
	for _, guess := range guesses {
		statuses[receive(t, guess).status]++
	}
	equal(t, fmt.Sprint(statuses), statuses[401] >= 10 && statuses[429] > 0 && len(statuses) == 2, true)
	equal(t, "the owner's browser, at the same address", v.signIn(ownerPassword).status, 303)
	failed := w.audited("action=owner.sign_in&outcome=failed")
	equal(t, "audited", len(failed), statuses[401])
	equal(t, "what was typed", strings.Contains(encode(failed), "planted"), false)
}
