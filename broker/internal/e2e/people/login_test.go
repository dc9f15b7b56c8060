package people

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/testbed"
	"github.com/nexusd/nexusd/broker/internal/testbed/check"
	"github.com/nexusd/nexusd/broker/internal/testbed/must"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
)

const loginEnded = `This login has expired or was ended. Run "nexusd login https://`

func identity(m *testbed.Machine) admin.Identity {
	m.T.Helper()
	return must.Decode[admin.Identity](m.Sh("nexusd whoami --json"))
}

func loginCommand(web *testbed.WebClient) string {
	return must.Decode[admin.Identity](web.Get("/v1/me/credential").Body).LoginCommand
}

func TestALoginIsASignInThatOpensOnlyTheAPI(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web, laptop := b.SignInOwner(), testbed.NewLaptop(t)
	check.Contains(t, laptop.ShFails("nexusd node list"), `"nexusd login URL"`)
	check.Contains(t, laptop.ShFails("nexusd login "+b.URL), "--ca-pin")
	check.Contains(t, laptop.LogIn(web), "Logged in to "+b.URL+" as admin (admin)")
	token := laptop.LoginToken()
	check.Equal(t, "the file's mode", must.Get(os.Stat(laptop.LoginFile())).Mode().Perm(), 0o600)
	check.Equal(t, "the folder's", must.Get(os.Stat(filepath.Dir(laptop.LoginFile()))).Mode().Perm(), 0o700)
	check.Equal(t, "files with the secret", len(testbed.FilesContaining(b.Config.DataDir, token)), 0)
	check.Lacks(t, b.Log.String(), token)

	me := identity(laptop)
	check.Contains(t, laptop.Sh("nexusd whoami"), b.URL, "admin (admin)", me.ID)
	check.Contains(t, laptop.Sh("nexusd admin sign-ins"), me.ID, "nexusd login on ")
	check.Contains(t, web.Get("/console/account").Body, me.ID, me.LoginCommand)
	check.Equal(t, "who made the token", func() string {
		laptop.NewToken("from-afar")
		records := b.AuditRecords("action=token.create")
		return records[len(records)-1].WhoID
	}(), me.ID)

	withToken, cookie := b.WithToken(token), "__Host-nexusd_sign_in="+token
	check.Equal(t, "/v1", withToken.Get("/v1/nodes").Status, http.StatusOK)
	check.Equal(t, "/mcp", b.Accepts(token), false)
	check.Equal(t, "/metrics", withToken.Get("/metrics").Status, http.StatusUnauthorized)
	check.Contains(t, withToken.Get("/console/account", "Cookie", cookie).Header.Get("Location"), "/console/sign-in")
	check.Equal(t, "as a cookie", b.WithToken("").Get("/v1/nodes", "Cookie", cookie).Status, http.StatusUnauthorized)
	withToken.Do(http.MethodPost, "/v1/plugins", "#!/bin/sh").Contains(t, http.StatusForbidden, "host only")
	withToken.Do(http.MethodPut, "/v1/owner", `{"recover":true}`).Contains(t, http.StatusForbidden, "host only")
	web.API(http.MethodDelete, "/v1/me/credential", nil).Contains(t, http.StatusBadRequest, "nexusd login")

	b.Restart()
	laptop.StartLogin("nexusd login " + b.URL).Confirm(web) // the CA is remembered
	check.Equal(t, "the login before", withToken.Get("/v1/nodes").Status, http.StatusUnauthorized)
	withToken = b.WithToken(laptop.LoginToken())
	b.Stop()
	check.Contains(t, laptop.ShFails("nexusd logout"), "still logged in", "--force")
	cause := "the request to " + b.URL + " failed"
	if testbed.Balanced() {
		cause = "the proxy at " + b.URL + " cannot reach the broker"
	}
	check.Contains(t, laptop.ShFails("nexusd doctor"), cause)
	b.Start()
	check.Contains(t, laptop.Sh("nexusd logout"), "Logged out of "+b.URL)
	withToken.Get("/v1/nodes").Contains(t, http.StatusUnauthorized, "nexusd login")
	check.Equal(t, "what is left", laptop.Sh("ls -A .config/nexusd-login"), "")
	check.Contains(t, laptop.Sh("nexusd logout"), "not logged in")

	laptop.LogIn(web)
	b.Stop()
	check.Contains(t, laptop.Sh("nexusd logout --force"), "was not told")
	check.Equal(t, "what is left", laptop.Sh("ls -A .config/nexusd-login"), "")
}

func TestALoginEndsWithItsUsersSignIns(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	for name, end := range map[string]func(u *testbed.User, id string){
		"ended": func(u *testbed.User, id string) { u.Submit("/console/account", "do", "end", "id", id) },
		"changed": func(u *testbed.User, _ string) {
			u.Submit("/console/account", "do", "password", "password", testbed.UserPassword,
				"new_password", "another password", "repeated", "another password")
		},
		"recovered": func(u *testbed.User, _ string) {
			reset := user.Reset{User: u.Name, Password: "a new password", Recover: true}
			b.Manage(http.MethodPut, "/v1/owner", reset, nil)
		},
		"enabled-again": func(u *testbed.User, _ string) {
			b.Manage(http.MethodPatch, "/v1/users/"+u.Name, map[string]bool{"disabled": true}, nil)
			b.Manage(http.MethodPatch, "/v1/users/"+u.Name, map[string]bool{"disabled": false}, nil)
		},
		"removed": func(u *testbed.User, _ string) { b.Manage(http.MethodDelete, "/v1/users/"+u.Name, nil, nil) },
	} {
		u, laptop := b.NewUser(name, authz.Member), testbed.NewLaptop(t)
		laptop.LogIn(u.WebClient)
		end(u, identity(laptop).ID)
		check.Contains(t, laptop.ShFails("nexusd token list"), loginEnded)
		check.Contains(t, laptop.Sh("nexusd logout"), "Logged out")
	}
}

// deviceFlow is the command line's end of a login, without the command.
type deviceFlow struct {
	testbed.Client
	DeviceCode string `json:"device_code"`
	UserCode   string `json:"user_code"`
	Link       string `json:"verification_uri"`
}

func startFlow(c testbed.Client, machine string) deviceFlow {
	c = c.WithToken("")
	flow := must.Decode[deviceFlow](
		c.PostForm(oauth.LoginStartPath, testbed.Form("client_id", "nexusd", "machine", machine)).Body)
	flow.Client = c
	return flow
}

func (f deviceFlow) page() string { return must.Get(url.Parse(f.Link)).RequestURI() }

func (f deviceFlow) poll(deviceCode string) testbed.Response {
	return f.PostForm(oauth.LoginTokenPath, testbed.Form(
		"client_id", "nexusd", "grant_type", "urn:ietf:params:oauth:grant-type:device_code", "device_code", deviceCode))
}

func TestALoginNeedsItsCodeAndWorksOnce(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	ada, bob := b.NewUser("ada", authz.Member), b.NewUser("bob", authz.Member)
	flow, other := startFlow(b.Client, "<b>box</b>\x1b"), startFlow(b.Client, "")
	pending := func() { flow.poll(flow.DeviceCode).Contains(t, http.StatusBadRequest, "authorization_pending") }

	afar := b.NewHTTPClient()
	afar.Transport.(*http.Transport).DialContext = (&net.Dialer{
		LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)},
	}).DialContext
	sent := startFlow(testbed.Client{T: t, HTTP: afar, URL: b.URL}, "")
	check.Contains(t, ada.Get(sent.page()).Body, "127.0.0.2", "Not this browser's address")
	check.Contains(t, flow.Get(flow.page()).Header.Get("Location"), "/console/sign-in?next=")
	page := ada.Get(flow.page()).Body
	check.Contains(t, page, "&lt;b&gt;box", "127.0.0.1", "If someone sent you this link")
	check.Lacks(t, page+flow.Link, flow.UserCode, strings.ReplaceAll(flow.UserCode, "-", ""), flow.DeviceCode, "\x1b")
	for _, wrong := range []string{"", other.UserCode} {
		ada.Submit(flow.page(), "do", "allow", "code", wrong).Contains(t, http.StatusBadRequest, "not this request")
	}
	forged := ada.PostForm(flow.page(), testbed.Form("do", "allow", "code", flow.UserCode))
	check.Equal(t, "without the CSRF token", forged.Status, http.StatusForbidden)
	ada.Get(flow.page()+"x").Contains(t, http.StatusNotFound, "used or has expired")
	pending()

	typed := " " + strings.ToLower(strings.ReplaceAll(flow.UserCode, "-", " "))
	ada.Submit(flow.page(), "do", "allow", "code", typed).Contains(t, http.StatusSeeOther)
	bob.Submit(flow.page(), "do", "allow", "code", typed).Contains(t, http.StatusNotFound, "used or has expired")
	sealed, _, _ := strings.Cut(flow.DeviceCode, ".")
	_, otherSignature, _ := strings.Cut(other.DeviceCode, ".")
	for _, fromTheLink := range []string{sealed, sealed + ".", sealed + "." + otherSignature} {
		flow.poll(fromTheLink).Contains(t, http.StatusBadRequest, "expired_token")
	}
	b.Restart()
	var polls sync.WaitGroup
	var granted atomic.Int32
	for range 8 {
		polls.Go(func() {
			if resp := flow.poll(flow.DeviceCode); resp.Status == http.StatusOK {
				granted.Add(1)
				withToken := b.WithToken(must.Decode[map[string]any](resp.Body)["access_token"].(string))
				withToken.Do(http.MethodDelete, "/v1/me/credential", "").Contains(t, http.StatusOK, `"user":"ada"`)
			}
		})
	}
	polls.Wait()
	check.Equal(t, "credentials from one code", granted.Load(), 1)
	flow.poll(flow.DeviceCode).Contains(t, http.StatusBadRequest, "expired_token")
	ada.Submit(flow.page(), "do", "allow", "code", typed).Contains(t, http.StatusNotFound, "used or has expired")

	// A decision does not outlive the browser's sign-in.
	bob.Submit(other.page(), "do", "allow", "code", other.UserCode).Contains(t, http.StatusSeeOther)
	bob.Submit("/console/sign-out")
	other.poll(other.DeviceCode).Contains(t, http.StatusBadRequest, "expired_token")
}

func TestNobodyUsesUpAnothersLogins(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	ada, bob, laptop := b.NewUser("ada", authz.Member), b.NewUser("bob", authz.Member), testbed.NewLaptop(t)
	waiting, records := laptop.StartLogin(loginCommand(ada.WebClient)), len(b.AuditRecords(""))
	for range 300 {
		flow := startFlow(b.Client, "stranger")
		flow.poll(flow.DeviceCode).Contains(t, http.StatusBadRequest, "authorization_pending")
	}
	check.Equal(t, "audit records", len(b.AuditRecords("")), records)
	untilRefused := func(page func() string, fields ...string) {
		for tries := 0; bob.Submit(page(), fields...).Status != http.StatusTooManyRequests; tries++ {
			if tries > 100 {
				t.Fatalf("%v has no limit", fields)
			}
		}
	}
	untilRefused(func() string { return waiting.Page }, "do", "allow", "code", "BBBB-BBBB")
	untilRefused(func() string { return startFlow(b.Client, "").page() }, "do", "deny")
	b.Restart()
	check.Contains(t, waiting.Confirm(ada.WebClient), "as ada (member)")

	denied := laptop.StartLogin("nexusd login " + b.URL)
	ada.Submit(denied.Page, "do", "deny").Contains(t, http.StatusSeeOther)
	check.Equal(t, "the status after a denial", denied.ExitStatus(), 1)
	check.Contains(t, denied.Output.String(), "denied in the browser")
	interrupted := laptop.StartLogin("nexusd login " + b.URL)
	check.Equal(t, "after Ctrl-C", interrupted.Stop(syscall.SIGINT), 1)
	check.Equal(t, "the login that stays", identity(laptop).User, "ada")
}

func TestALoginOpensTheChosenBrowser(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web, laptop := b.SignInOwner(), testbed.NewLaptop(t, "BROWSER=sh browser --new-tab")
	laptop.WriteFile("browser", `echo "$@" >> opened`)
	laptop.StartLogin(loginCommand(web) + " --no-browser").Confirm(web)
	login := laptop.StartLogin(loginCommand(web) + " --json > me.json")
	check.Eventually(t, "the browser", func() bool {
		return laptop.Sh("cat opened || true") == "--new-tab "+login.Link+"\n"
	})
	login.Confirm(web)
	check.Equal(t, "the JSON", must.Decode[admin.Identity](laptop.Sh("cat me.json")).User, "admin")
}

func TestALoginGoesOnlyToItsBroker(t *testing.T) {
	t.Parallel()
	laptop := testbed.NewLaptop(t, "BROWSER=touch")
	var reached atomic.Int32
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached.Add(1) }))
	defer elsewhere.Close()
	redirecting := httptest.NewServer(http.RedirectHandler(elsewhere.URL+"/v1/nodes", http.StatusTemporaryRedirect))
	defer redirecting.Close()
	odd := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `{"device_code":"d","user_code":"u","verification_uri":"file:///etc/hostname","expires_in":60}`)
	}))
	defer odd.Close()
	missing := httptest.NewServer(http.NotFoundHandler())
	defer missing.Close()
	b := testbed.NewBroker(t)
	for arguments, want := range map[string]string{
		"http://nexus.invalid": "would expose the login", b.URL + "/nexus": "use " + b.URL,
		b.URL + " --ca-pin sha256:" + strings.Repeat("0", 64): "does not match the CA pin",
		b.URL + " --ca-pin 12":                                "64 hex digits", redirecting.URL: "does not follow",
		odd.URL: "no link to a console", missing.URL: "offers no login",
		missing.Listener.Addr().String(): `run "nexusd login ` + missing.URL + `"`,
	} {
		check.Contains(t, laptop.ShFails("nexusd login "+arguments), want)
	}
	const file = ".config/nexusd-login/login.json"
	laptop.WriteFile(file, `{"url":"`+redirecting.URL+`","token":"nxl_planted"}`)
	for _, command := range []string{"node list", "call echo", "recall export out", "logout"} {
		check.Contains(t, laptop.ShFails("nexusd "+command), "does not follow")
	}
	check.Contains(t, laptop.ShFails("nexusd node list --broker "+elsewhere.URL), "logged in to "+redirecting.URL)
	check.Equal(t, "requests that went elsewhere", reached.Load(), 0)

	laptop.WriteFile(file, `{"url":"`+elsewhere.URL+`","token":"nxl_planted"}`)
	laptop.Sh("nexusd completion bash && nexusd --version && nexusd recall --help && nexusd __complete node re")
	check.Equal(t, "requests of commands that need no broker", reached.Load(), 0)

	for _, damaged := range []string{"{", `{"url":"http://nexus.invalid","token":"nxl_planted"}`} {
		laptop.WriteFile(file, damaged)
		check.Contains(t, laptop.ShFails("nexusd node list"), "is damaged", "nexusd login URL")
		check.Contains(t, laptop.ShFails("nexusd logout"), "is damaged", "--force")
		check.Contains(t, laptop.Sh("nexusd openapi && nexusd logout --force && test ! -e "+file), "was not told")
	}
}

func TestAMachinesOwnBrokerOutranksALogin(t *testing.T) {
	t.Parallel()
	far := testbed.NewBroker(t)
	web, host := far.SignInOwner(), testbed.NewLaptop(t)
	host.LogIn(web)
	for _, command := range []string{
		"backup b", "restore b", "plugin install b", "plugin install --dry-run b", "admin init", "admin recover",
	} {
		check.Contains(t, host.ShFails("nexusd "+command), "works only on the broker's host", far.URL, "--data-dir")
	}
	check.Equal(t, "what the refusals made", host.Sh("ls -A . .config"), ".:\n.config\n\n.config:\nnexusd-login\n")
	for _, named := range []string{"nexusd --data-dir missing", "env NEXUS_DATA_DIR=missing nexusd"} {
		check.Contains(t, host.ShFails(named+" node list"), "no broker is running on missing")
	}

	own, address := host.Serve("--listen 127.0.0.1:0")
	near, dir := "http://"+address, filepath.Join(host.Home(), ".config", "nexusd")
	for script, want := range map[string]string{
		"nexusd whoami": near,
		"nexusd whoami --broker " + far.URL + "/":                      far.URL,
		"NEXUS_BROKER=" + far.URL + " nexusd whoami":                   far.URL,
		"NEXUS_BROKER=" + far.URL + " nexusd whoami --data-dir " + dir: near,
		"NEXUS_DATA_DIR=" + dir + " nexusd whoami --broker " + far.URL: far.URL,
	} {
		check.Equal(t, script, must.Decode[admin.Identity](host.Sh(script+" --json")).URL, want)
	}
	check.Contains(t, host.ShFails("nexusd whoami --data-dir "+dir+" --broker "+far.URL), "two brokers")
	check.Contains(t, host.Sh("nexusd token create near 2>&1"), "this machine's broker", "--broker "+far.URL)
	check.Lacks(t, host.Sh("nexusd token list --broker "+far.URL+" 2>&1"), "near", "Using")
	check.Contains(t, host.ShFails("nexusd backup b --broker "+far.URL), "works only on the broker's host")
	check.Contains(t, host.LogIn(web), "Commands still go to this machine's own broker", "or set NEXUS_BROKER")
	check.Contains(t, host.StartLogin("env NEXUS_DATA_DIR=elsewhere nexusd login "+far.URL).Confirm(web),
		"in elsewhere", "unset NEXUS_DATA_DIR and set NEXUS_BROKER")
	check.Contains(t, host.ShFails("nexusd far-command"), "unknown command", "--broker "+far.URL)
	check.Equal(t, "the notice to a script that names its directory",
		host.Sh("NEXUS_DATA_DIR="+dir+" nexusd token list 2>&1 >/dev/null"), "")

	own.Stop(syscall.SIGTERM)
	check.Contains(t, host.ShFails("nexusd token create lost"), "no broker is running", "--broker "+far.URL)
	host.WriteFile(".config/nexusd-login/login.json", "{")
	host.Sh("NEXUS_BACKUP_PASSPHRASE=a-long-passphrase nexusd backup b")
}

func TestALoginOutlastsAnEditorAndACopy(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web, laptop := b.SignInOwner(), testbed.NewLaptop(t)
	pasted := strings.ToUpper(b.URL) + "/console/nodes"
	laptop.StartLogin(strings.Replace(loginCommand(web), b.URL, pasted, 1)).Confirm(web)
	const file = ".config/nexusd-login/login.json"
	saved := laptop.Sh("cat " + file)
	edited := strings.NewReplacer(`",`, "\",\r\n  ", "\n", "\r\n", b.URL, strings.ToUpper(b.URL)+"/").Replace(saved)
	wide := must.Get(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(edited))
	for _, content := range []string{edited, "\ufeff" + edited, wide} {
		laptop.WriteFile(file, content)
		laptop.Sh("chmod 644 " + file + " && nexusd node list --broker " + b.URL)
		check.Equal(t, "the file's mode", must.Get(os.Stat(laptop.LoginFile())).Mode().Perm(), 0o600)
	}

	other := testbed.NewBroker(t)
	laptop.WriteFile(file, strings.Replace(saved, b.URL, other.URL, 1))
	check.Contains(t, laptop.ShFails("nexusd node list"), "the CA that your login pinned", "logout --force")
	laptop.WriteFile(file, "")
	check.Contains(t, laptop.LogIn(web), "could not be read, so it was not ended")

	// A script that names its broker ends no login to another.
	check.Contains(t, laptop.ShFails("env NEXUS_BROKER="+other.URL+" nexusd logout --force"), "logged in to "+b.URL)
	logOut := "NEXUS_BROKER=" + b.URL + " nexusd logout"
	check.Contains(t, laptop.Sh(logOut), "Logged out")
	check.Contains(t, laptop.Sh(logOut), "not logged in")
}

func TestALoginWaitsOutABusyProxy(t *testing.T) {
	t.Parallel()
	b := testbed.NewBroker(t)
	web, laptop := b.SignInOwner(), testbed.NewLaptop(t)
	forward := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(must.Get(url.Parse(b.URL))) }, Transport: b.HTTP.Transport,
	}
	refusals := []int{http.StatusTooManyRequests, http.StatusServiceUnavailable}
	var polls atomic.Int32
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if n := int(polls.Load()); r.URL.Path != oauth.LoginTokenPath || n == len(refusals) {
			forward.ServeHTTP(w, r)
		} else {
			polls.Add(1)
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(refusals[n])
		}
	}))
	defer proxy.Close()
	check.Contains(t, laptop.StartLogin("nexusd login "+proxy.URL).Confirm(web), "Logged in to "+proxy.URL)
}
